"""Reading and filling SB3's own buffers."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.her import HerReplayBuffer

from ..arrays import Array
from ..wrapper import ReplayWrapper

_COLUMNS = ("actions", "rewards", "dones", "timeouts")
_BATCH_TRANSITIONS = 256


def _has_gaps(buffer: ReplayBuffer) -> bool:
    return isinstance(buffer, ReplayWrapper) and not buffer.replay.settings.keeps_a_window


def can_share_next(buffer: ReplayBuffer) -> bool:
    """Whether SB3 has such a buffer with ``optimize_memory_usage``, where a next observation is the next row's."""
    if buffer.handle_timeout_termination or isinstance(buffer.observation_space, spaces.Dict):
        return False
    return getattr(buffer, "n_steps", 1) == 1 and not _has_gaps(buffer)


def settings_of(buffer: ReplayBuffer) -> dict[str, Any]:
    """The arguments that build a buffer like this one."""
    if not isinstance(buffer, ReplayBuffer) or isinstance(buffer, HerReplayBuffer):
        raise TypeError(f"Expected a ReplayBuffer, DictReplayBuffer or NStepReplayBuffer, not {type(buffer).__name__}.")
    names = ["observation_space", "action_space", "device", "handle_timeout_termination", "optimize_memory_usage"]
    if getattr(buffer, "n_steps", 1) > 1:
        if _has_gaps(buffer):
            raise ValueError(
                "In a copy, n-step returns would cross the gaps that eviction leaves. Set n_steps to 1 first."
            )
        names += ["n_steps", "gamma"]
    n_rows, n_envs = buffer.dones.shape  # Under a budget, our views have one column of what is kept.
    return {"buffer_size": n_rows * n_envs, "n_envs": n_envs, **{name: getattr(buffer, name) for name in names}}


def valid_steps(buffer: ReplayBuffer) -> range:
    """Step numbers for its transitions, oldest first; a step's row is its number modulo the rows."""
    if buffer.full and not _has_gaps(buffer):
        return range(buffer.pos, buffer.pos + buffer.buffer_size)
    return range(buffer.size())


def transitions(buffer: ReplayBuffer, steps: range) -> Iterator[tuple[Any, ...]]:
    """Each step's observations, next observations, actions, rewards, dones and timeouts."""
    is_shared, batch = not hasattr(buffer, "next_observations"), max(_BATCH_TRANSITIONS // buffer.n_envs, 1)
    for start in steps[::batch]:
        numbers = np.arange(start, min(start + batch, steps.stop))
        if is_shared and buffer.full:
            # The oldest row has lost its observation, and SB3 never samples it. A copy of the next takes its place.
            numbers = np.maximum(numbers, steps.start + 1)
        rows = numbers % buffer.buffer_size
        following = (
            (buffer.observations, (rows + 1) % buffer.buffer_size) if is_shared else (buffer.next_observations, rows)
        )
        columns = [getattr(buffer, name)[rows] for name in _COLUMNS]
        if _has_gaps(buffer):  # Mark where the next row is not the next step, in case the copy gets n-step returns.
            ids = buffer.replay.ids(np.append(rows, min(rows[-1] + 1, steps.stop - 1)))  # type: ignore[attr-defined]
            columns[3][(np.diff(ids) != buffer.n_envs) & (columns[2][:, 0] == 0)] = 1
        yield from zip(_rows(buffer.observations, rows), _rows(*following), *columns, strict=True)


def _rows(observations: Any, rows: Array) -> Any:
    if not isinstance(observations, dict):
        return observations[rows]
    by_key = [array[rows] for array in observations.values()]
    return [dict(zip(observations, values, strict=True)) for values in zip(*by_key, strict=True)]


def copy_of(buffer: ReplayBuffer) -> ReplayBuffer:
    """A stock buffer with the same rows."""
    settings, is_dict = settings_of(buffer), isinstance(buffer.observation_space, spaces.Dict)
    if is_dict and "n_steps" in settings:
        raise ValueError("SB3 has no buffer with both Dict observations and n_steps. Set n_steps to 1 first.")
    settings["optimize_memory_usage"] &= can_share_next(buffer)
    copy = (DictReplayBuffer if is_dict else NStepReplayBuffer if "n_steps" in settings else ReplayBuffer)(**settings)
    copy.pos, copy.full = valid_steps(buffer).stop % copy.buffer_size, buffer.size() == copy.buffer_size
    batch = max(_BATCH_TRANSITIONS // buffer.n_envs, 1)
    for name in ("observations", *([] if copy.optimize_memory_usage else ["next_observations"]), *_COLUMNS):
        source, target = getattr(buffer, name), getattr(copy, name)
        for old, new in (
            [(source[key], target[key]) for key in target] if isinstance(target, dict) else [(source, target)]
        ):
            for start in range(0, buffer.size(), batch):
                new[start : start + batch] = old[start : start + batch]
    if copy.optimize_memory_usage and buffer.size():
        copy.observations[copy.pos] = buffer.next_observations[copy.pos - 1]
    return copy
