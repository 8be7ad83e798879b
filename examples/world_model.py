"""Train a small recurrent model to predict Pong's next frame, from sequences of a ``Replay``."""

from functools import partial

import gymnasium
import numpy as np
import torch
import tyro
from gymnasium import wrappers
from torch import nn

from compressed_replay import Replay
from compressed_replay.atari import make_env

N_ENVS, SIDE, STATE_SIZE, LENGTH = 4, 32, 64, 16


class WorldModel(nn.Module):
    def __init__(self, n_actions: int) -> None:
        super().__init__()
        self.see, self.act = nn.Linear(SIDE * SIDE, STATE_SIZE), nn.Embedding(n_actions, STATE_SIZE)
        self.remember = nn.GRU(STATE_SIZE, STATE_SIZE, batch_first=True)
        self.draw = nn.Linear(STATE_SIZE, SIDE * SIDE)

    def forward(self, frames: torch.Tensor, actions: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The frame that it expects after each step, and its state then."""
        states, _ = self.remember(self.see(frames.flatten(2)) + self.act(actions), state[None].contiguous())
        return self.draw(states).view_as(frames), states


def small_pong(time_limit: int) -> gymnasium.Env[np.ndarray, int]:
    env = wrappers.GrayscaleObservation(make_env("Pong", frameskip=4))
    return wrappers.TimeLimit(wrappers.ResizeObservation(env, (SIDE, SIDE)), time_limit)


def main(steps: int = 2000, time_limit: int = 1000) -> tuple[Replay, list[float]]:
    envs = gymnasium.vector.SyncVectorEnv([partial(small_pong, time_limit)] * N_ENVS)
    envs.action_space.seed(0)
    torch.manual_seed(0)
    model = WorldModel(int(envs.single_action_space.n))  # type: ignore[attr-defined]
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    replay, losses = Replay(1_000_000, N_ENVS, device="cpu"), []

    frames, _ = envs.reset(seed=0)
    playing = np.ones(N_ENVS, bool)
    for step in range(steps):
        actions = envs.action_space.sample()
        next_frames, _, terminated, truncated, _ = envs.step(actions)
        ends = terminated | truncated
        states = np.zeros((N_ENVS, STATE_SIZE), np.float32)
        fields = {"frame": frames, "next_frame": next_frames, "action": actions, "state": states}
        replay.add({name: values[playing] for name, values in fields.items()}, ends[playing], streams=playing)
        frames, playing = next_frames, ~ends  # An env spends the step after its episode's end on a reset.

        if step >= LENGTH:
            batch = replay.sample(8, length=LENGTH)
            expected, new_states = model(batch["frame"] / 255, batch["action"], batch["state"][:, 0])
            loss = nn.functional.mse_loss(expected, batch["next_frame"] / 255)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            # As in R2D2 and Dreamer, a later sequence starts from the state that the model last had there.
            replay.update(batch["id"][:, 1:], state=new_states[:, :-1].detach())

    print(f"Loss fell from {losses[0]:.4f} to {losses[-1]:.4f}. {len(replay):,} steps take {replay.nbytes:,} bytes.")
    return replay, losses


if __name__ == "__main__":
    tyro.cli(main)
