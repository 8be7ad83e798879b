"""How nested observations, actions and infos become flat fields, such as ``obs['arm'][0]``, and back."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from ..arrays import Array, State, as_numpy
from ..sb3.spaces import Space, space_state

_PLAIN_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Text


def spaces_metadata(observation_space: Space, action_space: Space) -> State:
    return {"observation_space": space_state(observation_space), "action_space": space_state(action_space)}


def _children(space: Space) -> Iterator[tuple[Any, Space]]:
    if isinstance(space, spaces.Dict):
        return iter(space.spaces.items())
    if isinstance(space, spaces.Tuple):
        return enumerate(space.spaces)
    raise TypeError(f"A {type(space).__name__} space has no fixed shape, so a replay cannot keep it.")


def flattened(name: str, space: Space, value: Any) -> dict[str, Array]:
    """New arrays of one value or a batch of them. They have the space's dtypes, unless those could lose something."""
    if not isinstance(space, _PLAIN_SPACES):
        parts = [flattened(f"{name}[{key!r}]", child, value[key]) for key, child in _children(space)]
        return {leaf: array for part in parts for leaf, array in part.items()}
    array = as_numpy(value)
    if isinstance(space, spaces.Text):
        if np.strings.str_len(array := array.astype(str)).max(initial=0) > space.max_length:
            raise ValueError(f"{name} is longer than the {space.max_length} characters that its space allows.")
        return {name: array.astype(f"U{space.max_length}")}
    fits = not isinstance(space, spaces.Box) or np.can_cast(array.dtype, np.dtype(space.dtype))
    return {name: array.astype(space.dtype if fits else array.dtype)}


def nested(name: str, space: Space, leaf: Callable[[str, Space], Any]) -> Any:
    """Dicts and tuples in the form of the space, around what ``leaf`` gives for each field's name and space."""
    if isinstance(space, _PLAIN_SPACES):
        return leaf(name, space)
    parts = {key: nested(f"{name}[{key!r}]", child, leaf) for key, child in _children(space)}
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def leaves(name: str, space: Space) -> dict[str, Space]:
    found: dict[str, Space] = {}
    nested(name, space, found.__setitem__)
    return found
