"""The hindsight buffer and the storage for TorchRL, each beside the class that it stands in for."""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, RandomSampler, SliceSampler, TensorDictReplayBuffer

from compressed_replay import CompressedHerReplayBuffer, CompressedReplayBuffer
from compressed_replay.arrays import Array
from compressed_replay.torchrl import CompressedStorage
from experiments import results
from experiments.tables import Lines, Results

from . import timing
from .streams import Recording, recorded

_BATCH, _SLICE, _ROLLOUT, _GOAL_EPISODE = 256, 8, 500, 50
_STOCK_BYTES = 2 << 30  # The stock classes get no more steps than fit in this.


def interfaces(
    sources: tuple[str, ...] = ("Pong", "MsPacman", "walker"), steps: int = 30_000, out: Path = results.FOLDER
) -> None:
    """Fill each of our classes and its stock twin from one recording, then sample from both in turns."""
    timing.prepare()
    jobs = {
        f"{job.__name__} {source}": partial(job, source, steps) for job in (torchrl, hindsight) for source in sources
    }
    results.measure("interfaces", out, {"steps": steps}, jobs)


def rollouts(recording: Recording, n_steps: int) -> Iterator[TensorDict]:
    """The recording with the keys that a collector gives for an env with a ``StepCounter``."""
    stream, (_, action_space) = recording.transitions(n_steps), recording.spaces
    episodes = np.cumsum(recording.dones) - recording.dones
    counts = np.arange(len(episodes)) - np.searchsorted(episodes, episodes)
    for start in range(0, n_steps, _ROLLOUT):
        columns = list(zip(*itertools.islice(stream, _ROLLOUT), strict=True))[:5]
        obs, next_obs, actions, rewards, dones = (torch.from_numpy(np.concatenate(each)) for each in columns)
        if isinstance(action_space, spaces.Discrete):
            actions = torch.nn.functional.one_hot(actions, int(action_space.n))
        count, never = torch.from_numpy(counts[start : start + len(obs), None]), torch.zeros_like(dones[:, None])
        flags = ("done", "terminated", "truncated")
        following = {"pixels": next_obs.contiguous(), "reward": rewards[:, None], "step_count": count + 1}
        step: dict[Any, Any] = {"pixels": obs.contiguous(), "action": actions, "step_count": count}
        step["collector"] = {"traj_ids": torch.from_numpy(episodes[start : start + len(obs)])}
        step["next"] = following | dict(zip(flags, (dones[:, None], dones[:, None], never), strict=True))
        yield TensorDict(step | dict.fromkeys(flags, never), [len(obs)])


def torchrl(source: str, n_steps: int) -> dict[str, Any]:
    recording = recorded(source, n_steps)
    n_steps = min(n_steps, _STOCK_BYTES // (2 * recording.depth * recording.frames[0].nbytes))
    ours, stock = CompressedStorage(n_steps, threads=1), LazyTensorStorage(n_steps)
    buffers = {"ours": TensorDictReplayBuffer(storage=ours), "stock": TensorDictReplayBuffer(storage=stock)}
    add_us = _timed_fill({name: buffer.extend for name, buffer in buffers.items()}, zip(rollouts(recording, n_steps)))
    sb3 = CompressedReplayBuffer(n_steps, *recording.spaces, "cpu")
    for transition in recording.transitions(n_steps):
        sb3.add(*transition)
    nbytes = {"ours": ours.nbytes, "stock": stock[:].bytes(), "sb3": sb3.nbytes}
    times = {}
    for kind, sampler in ("sample_us", RandomSampler), ("slices_us", partial(SliceSampler, slice_len=_SLICE)):
        for buffer in buffers.values():
            buffer.set_sampler(sampler())
        times[kind] = _timed_samples(buffers)
    return {"steps": n_steps, "nbytes": nbytes | {"with_slices": ours.nbytes}, "add_us": add_us, **times}


class _GoalEnv:
    """All that a hindsight buffer uses of an env."""

    def env_method(self, name: str, achieved: Array, desired: Array, infos: Any, indices: Any) -> list[Array]:
        return [(achieved == desired).all(axis=(1, 2, 3)) - 1.0]


def _with_goals(recording: Recording, n_steps: int) -> Iterator[tuple[Any, ...]]:
    """Short episodes whose achieved goal is the observation, and whose desired goal is an earlier one."""
    for step, (obs, next_obs, action, reward, done, infos) in enumerate(recording.transitions(n_steps)):
        if step % _GOAL_EPISODE == 0:
            goal = obs
        both = [{"observation": each, "achieved_goal": each, "desired_goal": goal} for each in (obs, next_obs)]
        yield *both, action, reward, np.full_like(done, (step + 1) % _GOAL_EPISODE == 0), infos


def hindsight(source: str, n_steps: int) -> dict[str, Any]:
    recording = recorded(source, n_steps)
    image, actions = recording.spaces
    n_steps = min(n_steps, _STOCK_BYTES // (6 * recording.depth * recording.frames[0].nbytes))
    space = spaces.Dict(dict.fromkeys(("observation", "achieved_goal", "desired_goal"), image))
    env: Any = _GoalEnv()
    ours = CompressedHerReplayBuffer(n_steps, space, actions, env, "cpu", threads=1)
    stock = HerReplayBuffer(n_steps, space, actions, env, "cpu")
    add_us = _timed_fill({"ours": ours.add, "stock": stock.add}, _with_goals(recording, n_steps))
    sb3 = CompressedReplayBuffer(n_steps, image, actions, "cpu")
    for transition in recording.transitions(n_steps):
        sb3.add(*transition)
    stock_bytes = ours.stats()["stock_nbytes"] + stock.ep_start.nbytes + stock.ep_length.nbytes
    return {
        "steps": n_steps,
        "nbytes": {"ours": ours.nbytes, "stock": stock_bytes, "sb3": sb3.nbytes},
        "add_us": add_us,
        "sample_us": _timed_samples({"ours": ours, "stock": stock}),
    }


def _timed_fill(adds: dict[str, Callable[..., Any]], stream: Iterator[tuple[Any, ...]]) -> dict[str, float]:
    """The median microseconds of a call."""
    times: dict[str, list[float]] = {name: [] for name in adds}
    for arguments in stream:
        for name, add in adds.items():
            start = time.process_time()
            add(*arguments)
            times[name].append(time.process_time() - start)
    return {name: round(float(np.median(each)) * 1e6, 1) for name, each in times.items()}


def _timed_samples(buffers: dict[str, Any]) -> dict[str, float]:
    calls = {name: partial(buffer.sample, _BATCH) for name, buffer in buffers.items()}
    return timing.in_turns(calls, n_calls=10, clock=time.process_time)


def table(data: Results) -> Lines:
    lines = [
        ["Class", "Source", "Steps", "Bytes a step", "Stock's", "Over our SB3 buffer's", "Add", "Sample", "Slices"]
    ]
    for key, row in data["results"].items():
        nbytes, (kind, source) = row["nbytes"], key.split()
        over_sb3 = " / ".join(
            f"{nbytes[name] / nbytes['sb3']:.2f}x" for name in ("ours", "with_slices") if name in nbytes
        )
        sizes = [f"{nbytes[name] / row['steps']:,.0f}" for name in ("ours", "stock")]
        times = [
            f"{row[name]['ours'] / row[name]['stock']:.2f}x" if name in row else ""
            for name in ("add_us", "sample_us", "slices_us")
        ]
        lines.append([kind, source, f"{row['steps']:,}", *sizes, over_sb3, *times])
    return lines


TABLES = {"interfaces": (table, "interfaces")}
