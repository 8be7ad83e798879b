"""A level's codebooks: choosing words by error plus bits, and learning them by running means.

A word is a patch. Each codebook's word is chosen for what the earlier codebooks have left, so the words add up.
Word 0 is all zeros, and costs next to nothing where a patch needs no more.
"""

from typing import NamedTuple, Self

import numpy as np

from ...arrays import Array, State
from ...checks import checked, require
from ...kernels.jit import kernel

_DECAY = 0.98  # Of each word's count, at each update.
_DEAD_COUNT = 1.5  # A word whose count falls below this starts again, with twice that.
_REPEAT_BITS = 3.0  # About what a word costs that a neighbour has too.
_PATCHES_AT_ONCE = 1024  # Their costs stay in the cache.


class Choice(NamedTuple):
    words: Array  # int16 (frames, rows, columns, codebooks).
    left: list[Array]  # What the patches lack before the first codebook, and after each.


def choose(
    patches: Array, words: Array, bits: Array, price: float, follows_frames: bool = False, before: Array | None = None
) -> Choice:
    """The words for float32 patches that give the least squared error plus ``price`` for each bit.

    :param words: float32 (codebooks, words, values), and ``bits`` what each costs.
    :param follows_frames: whether a word is cheap where the frame before has it too.
    :param before: the words of the frame before the first.
    """
    n_frames, n_rows, n_columns, size = patches.shape
    n_patches, left = n_rows * n_columns, [patches.reshape(-1, size)]
    chosen = np.zeros((len(words), (1 + n_frames) * n_patches), np.int16)
    if before is not None:
        chosen[:, :n_patches] = before.reshape(n_patches, -1).T
    for book, own_bits, own in zip(words, bits, chosen, strict=True):
        fixed_costs, doubled = np.vecdot(book, book) + np.float32(price) * own_bits, -2 * book.T
        savings = price * np.maximum(own_bits - _REPEAT_BITS, 0)
        # Word 0 wins wherever the whole error is worth fewer bits than any other word adds.
        busy = np.flatnonzero(np.vecdot(left[-1], left[-1]) > price * (_REPEAT_BITS - own_bits[0]))
        for start in range(0, len(busy), _PATCHES_AT_ONCE):
            some = busy[start : start + _PATCHES_AT_ONCE]
            costs = left[-1][some] @ doubled
            costs += fixed_costs
            steps = 1, n_columns, n_patches if follows_frames else 0
            _prefer_neighbours(costs, costs.argmin(axis=1), savings, some + n_patches, steps, own)
        left.append(left[-1] - book[own[n_patches:]])
    return Choice(np.ascontiguousarray(chosen[:, n_patches:].T).reshape(*patches.shape[:3], -1), left)


@kernel
def _prefer_neighbours(
    costs: Array, cheapest: Array, savings: Array, patches: Array, steps: tuple[int, int, int], chosen: Array
) -> None:
    """Give each patch its cheapest word, or that of the patch some steps before it if its saving makes up for that."""
    for i in range(len(patches)):
        best, least = cheapest[i], costs[i, cheapest[i]]
        for step in steps:
            if step:
                word = chosen[patches[i] - step]
                if costs[i, word] - savings[word] < least:
                    best, least = word, costs[i, word] - savings[word]
        chosen[patches[i]] = best


class Codebooks(NamedTuple):
    words: Array  # float16 (codebooks, words, values).
    counts: Array  # float32 (codebooks, words): how often each was chosen lately.

    @classmethod
    def empty(cls, n_books: int, n_words: int, n_values: int) -> Self:
        return cls(np.zeros((n_books, n_words, n_values), np.float16), np.zeros((n_books, n_words), np.float32))

    @property
    def bits(self) -> Array:
        counts = self.counts + np.float32(0.1)
        return np.log2(counts.sum(axis=1, keepdims=True) / counts)

    def choose(self, patches: Array, price: float) -> Choice:
        return choose(patches, self.words.astype(np.float32), self.bits, price)

    def learn(self, choice: Choice, rng: np.random.Generator) -> None:
        """Move each word to the running mean of its patches, and dead words to patches that were served badly."""
        chosen = choice.words.reshape(-1, len(self.words))
        for book, (words, counts) in enumerate(zip(self.words, self.counts, strict=True)):
            wanted, misses = choice.left[book], choice.left[book + 1]
            counts[:] = _DECAY * counts + np.bincount(chosen[:, book], minlength=len(counts))
            pulls = _sums(misses, chosen[:, book], len(words))
            words[1:] += pulls[1:] / np.maximum(counts[1:, None], 1)
            # A few at a time, so that they come from many frames.
            dead = 1 + np.flatnonzero(counts[1:] < _DEAD_COUNT)[: min(len(words) // 8 + 1, len(misses))]
            # The largest of (weight / exponential noise) are a weighted sample without replacement.
            lots = np.vecdot(misses, misses) / (rng.standard_exponential(len(misses)) + 1e-12)
            words[dead], counts[dead] = wanted[np.argsort(-lots)[: len(dead)]], 2 * _DEAD_COUNT

    def restored(self, state: State) -> Codebooks:
        words, counts = (checked(state[name], own.dtype, *own.shape) for name, own in self._asdict().items())
        require(np.isfinite(words).all() and np.isfinite(counts).all() and counts.min() >= 0, "a word is impossible")
        return Codebooks(words, counts)


@kernel
def _sums(values: Array, groups: Array, n_groups: int) -> Array:
    sums = np.zeros((n_groups, values.shape[1]), np.float32)
    for i in range(len(groups)):
        for j in range(values.shape[1]):
            sums[groups[i], j] += values[i, j]
    return sums


def similar_first(words: Array, group_size: int) -> Array:
    """An order of one codebook's words in which each run of ``group_size`` is alike. Word 0 stays first."""

    def ordered(some: Array) -> Array:
        if len(some) <= group_size:
            return some
        centred = words[some] - words[some].mean(axis=0)
        along = centred @ np.linalg.svd(centred, full_matrices=False)[2][0]
        if 0 in some and along[some == 0][0] > np.median(along):
            along = -along
        along[some == 0] = -np.inf
        some, half = some[np.argsort(along, kind="stable")], -(-len(some) // (2 * group_size)) * group_size
        return np.concatenate([ordered(some[:half]), ordered(some[half:])])

    return ordered(np.arange(len(words)))
