"""The exact buffer beside SB3's and other libraries' buffers."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer

from compressed_replay import CompressedReplayBuffer
from compressed_replay.atari import make_vec_env
from experiments import results, rivals

from . import timing
from .streams import Recording, recorded

GAMES = (
    *("Pong", "Breakout", "Qbert", "Pitfall", "SpaceInvaders"),
    *("MsPacman", "Seaquest", "Riverraid", "BeamRider", "Enduro"),
)
# The rivals' costs do not change as they fill, so a share of the stream shows them; their sizes are scaled up.
_RIVALS_SHARE = 10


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
    timing.prepare()
    recording = recorded(game, steps)
    warm_up(recording)
    ours, share = CompressedReplayBuffer(steps, *recording.spaces, "cpu"), steps // _RIVALS_SHARE
    buffers: dict[str, Any] = {"ours": ours, "stock": rivals.stock(steps, *recording.spaces)}
    others = {name: make(share, *recording.spaces) for name, make in rivals.RIVALS.items()}
    adds = timing.adds_in_turns(
        {name: (buffer, recording.transitions(steps), steps) for name, buffer in buffers.items()}
        | {name: (buffer, recording.transitions(share), share) for name, buffer in others.items()}
    )
    nbytes = {name: rivals.bytes_of(buffer) * _RIVALS_SHARE for name, buffer in others.items()}
    calls = {name: partial(buffer.sample, 32) for name, buffer in (buffers | others).items()}
    alone = {"one_thread": timing.with_one_thread(ours)}
    return {
        "nbytes": {"ours": ours.nbytes, "stock": ours.stats()["stock_nbytes"], **nbytes},
        "add_us": {name: round(float(np.mean(times)) * 1e6, 1) for name, times in adds.items()},
        "longest_add_ms": round(max(adds["ours"]) * 1e3, 1),
        "sample_us": timing.in_turns(calls, n_calls=40),
        "sample_256_us": timing.in_turns(
            {name: partial(each.sample, 256) for name, each in (buffers | alone).items()}, n_calls=8
        ),
        "dqn_step_us": dqn_step_times(game, buffers),
    }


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
