"""Reading and filling SB3's own buffers."""

from collections.abc import Iterator
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.her import HerReplayBuffer

from ..arrays import Array

COLUMNS = ("actions", "rewards", "dones", "timeouts")
_BATCH_TRANSITIONS = 1024


def settings_of(buffer: ReplayBuffer) -> dict[str, Any]:
    """The arguments that build a buffer like this one."""
    if not isinstance(buffer, ReplayBuffer) or isinstance(buffer, HerReplayBuffer):
        raise TypeError(f"Expected a ReplayBuffer, DictReplayBuffer or NStepReplayBuffer, not {type(buffer).__name__}.")
    names = ["observation_space", "action_space", "device", "handle_timeout_termination"]
    names += ["n_steps", "gamma"] if getattr(buffer, "n_steps", 1) > 1 else []
    n_rows, n_envs = buffer.dones.shape  # Under a budget, our views have one column of what is kept.
    return {"buffer_size": n_rows * n_envs, "n_envs": n_envs, **{name: getattr(buffer, name) for name in names}}


def valid_steps(buffer: ReplayBuffer) -> range:
    """Step numbers for its transitions, oldest first; a step's row is its number modulo the rows."""
    return range(buffer.pos, buffer.pos + buffer.buffer_size) if buffer.full else range(buffer.pos)


def transitions(buffer: ReplayBuffer, steps: range) -> Iterator[tuple[Any, Any, dict[str, Array]]]:
    """Each step's observations, next observations and other columns."""
    shared = not hasattr(buffer, "next_observations")
    for step in steps:
        # With optimize_memory_usage the oldest row has lost its observation, and SB3 never samples
        # it. A copy of the row after it takes its place.
        row = (step + (shared and buffer.full and step == steps.start)) % buffer.buffer_size
        following = (buffer.observations, (row + 1) % buffer.buffer_size) if shared else (buffer.next_observations, row)
        yield _row(buffer.observations, row), _row(*following), {name: getattr(buffer, name)[row] for name in COLUMNS}


def _row(observations: Any, row: int) -> Any:
    return (
        {key: array[row] for key, array in observations.items()}
        if isinstance(observations, dict)
        else observations[row]
    )


def copy_of(buffer: ReplayBuffer) -> ReplayBuffer:
    """A stock buffer with the same rows."""
    settings, is_dict = settings_of(buffer), isinstance(buffer.observation_space, spaces.Dict)
    if is_dict and "n_steps" in settings:
        raise ValueError("SB3 has no buffer with both Dict observations and n_steps. Set n_steps to 1 first.")
    copy = (DictReplayBuffer if is_dict else NStepReplayBuffer if "n_steps" in settings else ReplayBuffer)(**settings)
    copy.pos, copy.full = buffer.pos % copy.buffer_size, buffer.size() == copy.buffer_size
    batch = max(_BATCH_TRANSITIONS // buffer.n_envs, 1)
    for name in ("observations", "next_observations", *COLUMNS):
        source, target = getattr(buffer, name), getattr(copy, name)
        for old, new in (
            [(source[key], target[key]) for key in target] if isinstance(target, dict) else [(source, target)]
        ):
            for start in range(0, buffer.size(), batch):
                new[start : start + batch] = old[start : start + batch]
    return copy
