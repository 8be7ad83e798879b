"""A clip's actions, rewards, dones and links as bytes, and the checks that keep bad ones out of a buffer."""

import math

import numpy as np
from gymnasium import spaces

from ..arrays import Array
from ..checks import require
from ..sb3.spaces import Space
from ..storage.schema import Schema
from .protocol import MAX_CLIP_STEPS


def pack(records: Array) -> bytes:
    """Byte by byte rather than record by record, since most bytes never change."""
    return records.T.tobytes()


def unpack(schema: Schema, data: bytes) -> Array:
    """Records whose last is marked as cut off, since the next in a buffer will be from elsewhere."""
    n_steps, rest = divmod(len(data), schema.record.itemsize)
    require(0 < n_steps <= MAX_CLIP_STEPS and not rest, "a clip's records have an impossible size")
    records = np.frombuffer(data, np.uint8).reshape(-1, n_steps).T.copy()
    last = schema.structured(records)[-1]
    if last["dones"] == 0:
        last["timeouts"] = 1
    return records


def check_links(schema: Schema, records: Array, field: int, depth: int, n_frames: int) -> None:
    firsts = schema.structured(records)[schema.link_names[field]] + np.arange(len(records))[:, None]
    sound = firsts.min() >= 0 and firsts.max() + depth <= n_frames <= 2 * depth * len(records)
    require(sound, "a clip's steps do not fit its frames")


def fault_of(schema: Schema, records: Array, action_space: Space) -> str | None:
    """What would break or poison training, if anything."""
    columns = schema.structured(records)  # As lists below: for an actor's one step, numpy's calls cost too much.
    actions = columns["actions"].ravel().tolist()
    if isinstance(action_space, spaces.Discrete):
        first = int(action_space.start)
        if not first <= min(actions) <= max(actions) < first + int(action_space.n):
            return f"an action is outside {action_space}"
    if not math.isfinite(sum(actions) + sum(columns["rewards"].tolist())):
        return "an action or a reward is not a finite number"
    if not {*columns["dones"].tolist(), *columns["timeouts"].tolist()} <= {0, 1}:
        return "a done or a timeout is neither 0 nor 1"
    return None
