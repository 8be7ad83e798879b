"""Record a scripted player of Pong into a file, then clone it from that file through a DataLoader."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from gymnasium import wrappers
from torch import nn
from torch.utils.data import DataLoader

from compressed_replay import Recorder, Replay
from compressed_replay.atari import make_env

STAY, UP, DOWN = 0, 2, 3
PADDLE_Y, BALL_Y = 51, 54  # Addresses in the console's memory.
SIDE = 42


def record(file: Path, steps: int) -> None:
    game: Any = make_env("Pong", frameskip=4)
    env = Recorder(wrappers.ResizeObservation(wrappers.GrayscaleObservation(game), (SIDE, SIDE)))
    env.reset(seed=0)
    for _ in range(steps):
        memory = game.unwrapped.ale.getRAM().astype(int)
        distance = memory[BALL_Y] - memory[PADDLE_Y] - 6
        _, _, terminated, truncated, _ = env.step(STAY if abs(distance) < 8 else UP if distance < 0 else DOWN)
        if terminated or truncated:
            env.reset()
    env.close()
    env.replay.flush()
    env.replay.save(file)
    print(f"Recorded {len(env.replay):,} steps in {file.stat().st_size:,} bytes.")


def main(
    file: Path = Path("runs/pong_demos.replay"), steps: int = 20_000, epochs: int = 10, workers: int = 2
) -> tuple[float, float]:
    """Return the share of the recorded actions that it takes, before and after training."""
    if not file.exists():
        record(file, steps)
    replay = Replay.load(file, device="cpu", mmap=True)  # The workers share its pages.
    ids: Any = replay.ids()
    torch.manual_seed(0)
    loader = DataLoader(
        ids, 64, shuffle=True, collate_fn=replay.get, num_workers=workers, persistent_workers=workers > 0
    )
    network = nn.Sequential(nn.Flatten(), nn.Linear(SIDE * SIDE, 128), nn.ReLU(), nn.Linear(128, DOWN + 1))
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    background = replay.get(ids[:: max(len(ids) // 256, 1)])["obs"].median(dim=0).values.float()

    def scores(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return network((batch["obs"] - background) / 64)

    @torch.no_grad()
    def agreement() -> float:
        return float(np.concatenate([scores(batch).argmax(1) == batch["action"] for batch in loader]).mean())

    before = agreement()
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores(batch), batch["action"]).backward()
            optimizer.step()
    after = agreement()
    print(f"It takes {after:.0%} of the recorded actions, up from {before:.0%}.")
    return before, after


if __name__ == "__main__":
    tyro.cli(main)
