"""A TorchRL loop: collect Pong, and train a recurrent model to predict the next frame from slices of episodes."""

from functools import partial

import torch
import tyro
from gymnasium import wrappers
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import SliceSampler, TensorDictReplayBuffer
from torchrl.envs import EnvBase, GymWrapper, SerialEnv, StepCounter, TransformedEnv

from compressed_replay.atari import make_env
from compressed_replay.torchrl import CompressedStorage

N_ENVS, SIDE, STATE_SIZE, N_SLICES, LENGTH, UPDATES = 2, 32, 64, 8, 8, 8


class WorldModel(nn.Module):
    def __init__(self, n_actions: int) -> None:
        super().__init__()
        self.remember = nn.GRU(SIDE * SIDE + n_actions, STATE_SIZE, batch_first=True)
        self.draw = nn.Linear(STATE_SIZE, SIDE * SIDE)

    def forward(self, frames: torch.Tensor, actions: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The frame that it expects after each step, and its state then."""
        states, _ = self.remember(torch.cat([frames.flatten(2), actions], dim=2), state[None].contiguous())
        return self.draw(states).view_as(frames), states


def small_pong(time_limit: int) -> EnvBase:
    """Its pixels stay uint8. Convert them after sampling, since floats take more room and time."""
    game = wrappers.ResizeObservation(make_env("Pong", frameskip=4), (SIDE, SIDE))
    return TransformedEnv(GymWrapper(wrappers.GrayscaleObservation(game)), StepCounter(time_limit))


def main(steps: int = 10_000, time_limit: int = 1000) -> tuple[TensorDictReplayBuffer, list[float]]:
    torch.manual_seed(0)
    envs = SerialEnv(N_ENVS, partial(small_pong, time_limit))
    envs.set_seed(0)
    model, losses = WorldModel(envs.action_spec.shape[-1]), []
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    storage = CompressedStorage(1_000_000, ndim=2)  # In the place of LazyTensorStorage(1_000_000, ndim=2).
    sampler = SliceSampler(slice_len=LENGTH, output_layout="batch_time")
    buffer = TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=N_SLICES * LENGTH)

    collector = Collector(envs, policy=None, frames_per_batch=40, total_frames=steps)  # It acts at random.
    for rollout in collector:
        buffer.extend(rollout.clone().set("state", torch.zeros(*rollout.shape, STATE_SIZE)))
        for _ in range(UPDATES):
            batch = buffer.sample()
            expected, states = model(batch["observation"] / 255, batch["action"], batch["state"][:, 0])
            loss = nn.functional.mse_loss(expected, batch["next", "observation"] / 255)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            # As in R2D2 and Dreamer, a later slice starts from the state that the model last had there.
            later = batch[:, 1:]
            storage[later["index"].unbind(-1)] = later.empty().set("state", states[:, :-1].detach())
    collector.shutdown()

    print(f"Loss fell from {losses[0]:.4f} to {losses[-1]:.4f}. {len(buffer):,} steps take {storage.nbytes:,} bytes.")
    return buffer, losses


if __name__ == "__main__":
    tyro.cli(main)
