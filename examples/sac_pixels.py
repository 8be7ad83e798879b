"""SAC on a pendulum that it sees through a camera and a speed sensor, as a ``Dict`` observation."""

from typing import Any

import gymnasium
import numpy as np
import tyro
from gymnasium import spaces
from PIL import Image
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from compressed_replay import BufferStatsCallback, CompressedReplayBuffer

SIDE = 48


class Sensors(gymnasium.ObservationWrapper[Any, Any, Any]):
    def __init__(self) -> None:
        super().__init__(gymnasium.make("Pendulum-v1", render_mode="rgb_array"))
        camera = spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
        self.observation_space = spaces.Dict(camera=camera, speed=spaces.Box(-8, 8, (1,), np.float32))

    def observation(self, observation: Any) -> dict[str, Any]:
        picture = Image.fromarray(np.asarray(self.render())[120:380, 120:380])  # Without the empty margin.
        return {"camera": np.asarray(picture.resize((SIDE, SIDE), Image.Resampling.BOX)), "speed": observation[2:]}


def main(steps: int = 50_000, max_error: int = 0, seed: int = 0) -> SAC:
    """Train, and print the buffer's statistics.

    Args:
        max_error: How far a pixel of the camera may be off. The speed always stays exact.
    """
    model = SAC(
        "MultiInputPolicy",
        VecFrameStack(make_vec_env(Sensors, seed=seed), 3),
        batch_size=32,
        train_freq=2,
        replay_buffer_class=CompressedReplayBuffer,  # The one class serves Dict spaces too.
        replay_buffer_kwargs={"max_error": {"camera": max_error}},
        seed=seed,
        verbose=1,
    )
    model.learn(steps, callback=BufferStatsCallback())
    assert isinstance(model.replay_buffer, CompressedReplayBuffer)
    print(model.replay_buffer.stats())
    return model


if __name__ == "__main__":
    tyro.cli(main)
