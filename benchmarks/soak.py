"""Ten million adds through several games, with sampled batches checked against the recordings."""

import itertools
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from compressed_replay import CompressedReplayBuffer
from compressed_replay.arrays import Array
from experiments import results

from . import timing
from .peers import GAMES
from .streams import Recording, recorded

_N_ENVS = 16
_TURN_STEPS = 125
_BATCH = 32


def soak(
    games: tuple[str, ...] = GAMES, size: int = 1_000_000, max_error: int = 32, out: Path = results.FOLDER
) -> None:
    """Play each game for a buffer's length: into an exact buffer, a lossy one, and one that keeps everything.

    It holds two games' recordings in memory, which is 14 GB by default.
    """
    settings = {"games": games, "size": size, "max_error": max_error, "n_envs": _N_ENVS}
    results.measure("soak", out, settings, {"games": partial(timing.isolated, _soak, games, size, max_error)})


class _Played:
    """What ``Recording.transitions`` gave, found again by index."""

    def __init__(self, recording: Recording) -> None:
        self._recording, self._part = recording, len(recording.dones) // _N_ENVS
        steps = np.arange(len(recording.dones))
        starts = (steps % self._part == 0) | np.roll(recording.dones, 1)
        self._ages, self._frames = steps - np.maximum.accumulate(steps * starts), recording.frame_before
        self.nbytes = sum(array.nbytes for array in (*vars(recording).values(), self._ages, self._frames))

    def error_of(self, step: int, env: int, sampled: list[Array]) -> int:
        """The largest error of a pixel. It raises if anything else differs."""
        recording, at = self._recording, env * self._part + step
        obs, action, next_obs, done, reward = sampled
        if (action, done, reward) != (recording.actions[at], recording.dones[at], recording.rewards[at]):
            raise AssertionError(f"Step {step} of env {env} came back with another action, done or reward.")
        offsets = np.arange(-3, 2)
        frames = recording.frames[self._frames[at] + offsets] * (-offsets <= self._ages[at])[:, None, None]
        return int(np.abs(np.stack([obs, next_obs]).astype(np.int16) - [frames[:4], frames[1:]]).max())


def _check(buffer: CompressedReplayBuffer, played: dict[int, _Played], n_steps: int, visit: int) -> list[int]:
    """The errors of a batch's transitions, of those games whose recordings are at hand."""
    np.random.seed(n_steps)
    rows, envs = np.random.randint(0, buffer.size(), _BATCH), np.random.randint(0, _N_ENVS, _BATCH)
    np.random.seed(n_steps)
    batch = list(map(np.asarray, buffer.sample(_BATCH)[:5]))
    games, steps = np.divmod(n_steps - 1 - (n_steps - 1 - rows) % buffer.buffer_size, visit)
    return [
        played[game].error_of(step, env, [part[i] for part in batch])
        for i, (game, step, env) in enumerate(zip(games, steps, envs, strict=True))
        if game in played
    ]


def _soak(games: tuple[str, ...], size: int, max_error: int) -> dict[str, Any]:
    both_spaces = spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(18)
    cases = {"exact": (size, 0), "lossy": (size, max_error), "whole": (size * len(games), 0)}
    buffers = {
        name: CompressedReplayBuffer(capacity, *both_spaces, "cpu", _N_ENVS, max_error=bound)
        for name, (capacity, bound) in cases.items()
    }
    played: dict[int, _Played] = {}
    visit, n_steps, rows = size // _N_ENVS, 0, {}
    for number, game in enumerate(games):
        played.pop(number - 2, None)
        recording = recorded(game, size)
        played[number], stream = _Played(recording), recording.transitions(visit, _N_ENVS)
        row: dict[str, Any] = {name: dict.fromkeys(("peak", "checked", "error", "seconds"), 0) for name in buffers}
        while turn := list(itertools.islice(stream, _TURN_STEPS)):
            n_steps += len(turn)
            for name, buffer in buffers.items():
                own, start = row[name], time.process_time()
                for transition in turn:
                    buffer.add(*transition)
                own["seconds"] += time.process_time() - start
                errors = _check(buffer, played, n_steps, visit)
                own.update(peak=max(own["peak"], buffer.nbytes), nbytes=buffer.nbytes)
                own.update(checked=own["checked"] + len(errors), error=max([own["error"], *errors]))
                if own["error"] > cases[name][1]:
                    raise AssertionError(f"The {name} buffer gave a pixel off by {own['error']} after {n_steps} steps.")
        held = sum(each.nbytes for each in (*played.values(), *buffers.values()))  # type: ignore[attr-defined]
        samples = {name: partial(buffer.sample, _BATCH) for name, buffer in buffers.items()}
        rows[game] = row | {
            "other_bytes": timing.private_bytes() - held,
            "sample_us": timing.in_turns(samples, clock=time.process_time),
        }
        print(game, rows[game], flush=True)
    return rows
