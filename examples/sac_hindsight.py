"""SAC with hindsight replay, on a task in which both the observation and the goal are pictures."""

from typing import Any

import gymnasium
import numpy as np
import tyro
from gymnasium import spaces
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env

from compressed_replay import BufferStatsCallback, CompressedHerReplayBuffer

CELLS, CELL_PIXELS, EPISODE_STEPS = 6, 8, 20


class MoveTheSquare(gymnasium.Env[Any, np.ndarray]):
    """Move a square over a grid until the picture equals the goal's. Every other step costs 1."""

    def __init__(self) -> None:
        picture = spaces.Box(0, 255, (1, CELLS * CELL_PIXELS, CELLS * CELL_PIXELS), np.uint8)
        self.observation_space = spaces.Dict(observation=picture, achieved_goal=picture, desired_goal=picture)
        self.action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        super().reset(seed=seed)
        self.position, goal = self.np_random.uniform(0, CELLS - 1, (2, 2))
        self.goal, self.n_steps = draw(goal), 0
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[dict[str, np.ndarray], float, bool, bool, dict[str, Any]]:
        self.position = np.clip(self.position + action, 0, CELLS - 1)
        self.n_steps += 1
        observation = self.observe()
        reward = float(self.compute_reward(observation["achieved_goal"], self.goal, {}))
        return observation, reward, False, self.n_steps == EPISODE_STEPS, {"is_success": reward == 0}

    def observe(self) -> dict[str, np.ndarray]:
        picture = draw(self.position)
        return {"observation": picture, "achieved_goal": picture, "desired_goal": self.goal}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        """The buffer calls this with a batch of new goals."""
        return (achieved_goal == desired_goal).all(axis=(-3, -2, -1)) - 1.0


def draw(position: np.ndarray) -> np.ndarray:
    grid = np.zeros((1, CELLS, CELLS), np.uint8)
    grid[0, *position.round().astype(int)] = 255
    return grid.repeat(CELL_PIXELS, axis=1).repeat(CELL_PIXELS, axis=2)


def main(steps: int = 20_000, seed: int = 0) -> SAC:
    """Train, and print the buffer's statistics."""
    model = SAC(
        "MultiInputPolicy",
        make_vec_env(MoveTheSquare, seed=seed),
        batch_size=32,
        train_freq=2,
        gamma=0.9,
        replay_buffer_class=CompressedHerReplayBuffer,
        replay_buffer_kwargs={"n_sampled_goal": 4, "goal_selection_strategy": "future"},
        seed=seed,
        verbose=1,
    )
    model.learn(steps, callback=BufferStatsCallback())
    assert isinstance(model.replay_buffer, CompressedHerReplayBuffer)
    print(model.replay_buffer.stats())
    return model


if __name__ == "__main__":
    tyro.cli(main)
