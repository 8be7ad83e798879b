"""The exact buffer beside SB3's, ``sb3-extra-buffers`` and zstd on chunks of frames."""

import itertools
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer

from compressed_replay import CompressedReplayBuffer
from compressed_replay.atari import make_vec_env
from compressed_replay.codecs.chunks import Chunks
from compressed_replay.coding.memory import Array
from compressed_replay.stock import COLUMNS

from . import results, timing
from .streams import Recording, recorded

GAMES = (
    *("Pong", "Breakout", "Qbert", "Pitfall", "SpaceInvaders"),
    *("MsPacman", "Seaquest", "Riverraid", "BeamRider", "Enduro"),
)
_TURN_STEPS = 2000
_CHUNK_FRAMES = 40
# sb3-extra-buffers codes each stack alone, so a fifth of the stream shows its costs; its size is scaled up.
_EXTRA_SHARE = 5


def peers(games: tuple[str, ...] = GAMES, steps: int = 100_000, out: Path = results.FOLDER) -> None:
    """Memory, add, sample and DQN's speed, beside the stock buffer and other ways to compress."""
    jobs = {game: partial(timing.isolated, _compare, game, steps) for game in games}
    results.measure("peers", out, {"steps": steps}, jobs)


def warm_up(recording: Recording, **options: Any) -> None:
    """Compile or load every kernel."""
    buffer = CompressedReplayBuffer(1000, *recording.spaces, "cpu", **options)
    timing.time_adds(buffer, recording.transitions(2000))
    buffer.sample(32)


def _compare(game: str, steps: int) -> dict[str, Any]:
    import sb3_extra_buffers.compressed as extra  # It prints when imported.

    timing.prepare()
    recording = recorded(game, steps)
    warm_up(recording)
    arguments: Any = (steps, *recording.spaces, "cpu")
    # Of levels -20 to 9, this one adds fastest, and samples within a tenth of the fastest.
    zstd = {"compression_method": "zstd-1", "handle_timeout_termination": False}
    buffers: dict[str, Any] = {
        "ours": CompressedReplayBuffer(*arguments),
        "stock": ReplayBuffer(*arguments),
        "extra": extra.CompressedReplayBuffer(steps // _EXTRA_SHARE, *arguments[1:], **zstd),
        "extra_shared": extra.CompressedReplayBuffer(
            steps // _EXTRA_SHARE, *arguments[1:], optimize_memory_usage=True, **zstd
        ),
    }
    for array in (buffers["stock"].observations, buffers["stock"].next_observations):
        array.fill(0)  # As after its first wrap. Until then it adds several times slower.

    streams = {name: recording.transitions(steps) for name in buffers}
    adds: dict[str, list[float]] = {name: [] for name in buffers}
    for _ in range(0, steps, _TURN_STEPS):
        for name, buffer in buffers.items():
            adds[name] += timing.time_adds(
                buffer, itertools.islice(streams[name], _TURN_STEPS * buffer.buffer_size // steps)
            )

    metadata_bytes = sum(getattr(buffers["stock"], name).nbytes for name in COLUMNS)
    nbytes = {
        name: buffer.nbytes if name == "ours" else array_bytes(buffer) * steps // buffer.buffer_size
        for name, buffer in buffers.items()
    }
    return {
        "nbytes": {**nbytes, "zstd_chunks": zstd_chunk_bytes(recording.frames) + metadata_bytes},
        "add_us": {name: round(float(np.mean(times)) * 1e6, 1) for name, times in adds.items()},
        "longest_add_ms": round(max(adds["ours"]) * 1e3, 1),
        "sample_us": timing.in_turns({name: partial(buffer.sample, 32) for name, buffer in buffers.items()}),
        "dqn_step_us": dqn_step_times(game, {name: buffers[name] for name in ("ours", "stock")}),
    }


def array_bytes(buffer: ReplayBuffer) -> int:
    arrays = [array for array in vars(buffer).values() if isinstance(array, np.ndarray)]
    return sum(array.nbytes + (sum(map(sys.getsizeof, array.flat)) if array.dtype == object else 0) for array in arrays)


def zstd_chunk_bytes(frames: Array) -> int:
    chunks = [frames[start : start + _CHUNK_FRAMES] for start in range(0, len(frames), _CHUNK_FRAMES)]
    codecs = [Chunks(frames[0].nbytes, differenced) for differenced in (False, True)]
    return sum(min(len(codec.compress(chunk)) for codec in codecs) for chunk in chunks)


def dqn_step_times(
    game: str, buffers: dict[str, ReplayBuffer], n_turns: int = 25, turn_steps: int = 16
) -> dict[str, float]:
    """Microseconds an env step of SB3's default DQN on the live game, with each of the buffers."""
    model = DQN("CnnPolicy", make_vec_env(game), buffer_size=1, learning_starts=0, device="cpu")

    def learn(buffer: ReplayBuffer) -> None:
        model.replay_buffer = buffer
        model.learn(turn_steps, reset_num_timesteps=False)

    times = timing.in_turns({name: partial(learn, buffer) for name, buffer in buffers.items()}, n_turns, n_calls=1)
    return {name: round(time / turn_steps, 1) for name, time in times.items()}
