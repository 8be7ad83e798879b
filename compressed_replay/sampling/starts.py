"""Choose where sequences start: uniformly or by priority, among the starts from which a whole one is held."""

from typing import Any

import numpy as np

from ..arrays import Array
from ..storage.store import Store
from .priorities import Priorities


def ids_at(store: Store, positions: Array) -> Array:
    """The ids at positions among the steps that can be read, oldest first."""
    n_gone = max(store.n_held - store.window, 0)
    if n_gone and len(store.contents.progress.arrivals):  # Those that have left the window are then not the first.
        ids = store.reader().ids_at(np.arange(store.n_held))
        return ids[store.reader().follow(ids, 1, across_episodes=True) > 0][positions]
    return store.reader().ids_at(positions + n_gone if n_gone else positions)


def runs(store: Store, across_episodes: bool) -> tuple[Array, Array]:
    """The ids of all steps, stream by stream, and where each unbroken run of them starts."""
    ids = ids_at(store, np.arange(len(store)))
    ids = ids[np.argsort(ids % store.n_streams, kind="stable")]
    is_last = store.reader().follow(ids, 2, across_episodes) < 2
    return ids, np.append(0, np.flatnonzero(is_last) + 1)[:-1]


def draw_starts(
    store: Store, priorities: Priorities | None, rng: Any, count: int, length: int, across_episodes: bool
) -> tuple[Array, Array]:
    """The ids and masses of starts. Those that do not fit are drawn again, which usually costs next to nothing."""
    ids, masses = _candidates(store, priorities, rng, count, stratified=True)
    if length == 1 and (priorities or not len(store.contents.progress.arrivals)):
        return ids, masses
    reader, n_drawn = store.reader(), count
    fits = reader.follow(ids, length, across_episodes) == length
    ids, masses = ids[fits], masses[fits]
    while len(ids) < count:
        if n_drawn > len(store):
            return _draw_from_list(store, priorities, rng, count, length, across_episodes)
        more_ids, more_masses = _candidates(store, priorities, rng, n_drawn, stratified=False)
        fits = reader.follow(more_ids, length, across_episodes) == length
        ids, masses, n_drawn = np.append(ids, more_ids[fits]), np.append(masses, more_masses[fits]), 2 * n_drawn
    return ids[:count], masses[:count]


def _candidates(
    store: Store, priorities: Priorities | None, rng: Any, count: int, stratified: bool
) -> tuple[Array, Array]:
    if priorities:
        lots = rng.random(count)
        return priorities.draw((np.arange(count) + lots) / count if stratified else lots)
    if len(store.contents.progress.arrivals):
        return store.reader().ids_at(rng.integers(store.n_held, size=count)), np.ones(count)
    return ids_at(store, rng.integers(len(store), size=count)), np.ones(count)


def _draw_from_list(
    store: Store, priorities: Priorities | None, rng: Any, count: int, length: int, across_episodes: bool
) -> tuple[Array, Array]:
    """Where few starts fit, listing them all is faster."""
    ids, firsts = runs(store, across_episodes)
    lengths = np.diff(firsts, append=len(ids))
    starts = ids[np.arange(len(ids)) + length <= (firsts + lengths).repeat(lengths)]
    if len(starts) == 0:
        where, hint = ("one stream", "") if across_episodes else ("one episode", ", or pass across_episodes=True")
        raise ValueError(
            f"No sequence of {length} steps fits: the most that are held in a row of {where} is {lengths.max()}. "
            f"Add more steps or ask for fewer{hint}."
        )
    masses = priorities.masses(starts) if priorities else np.ones(len(starts))
    chosen = rng.choice(len(starts), count, p=masses / masses.sum())
    return starts[chosen], masses[chosen]
