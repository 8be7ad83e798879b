"""The codes of frames as tracks and back, and the tables that make those short."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from ...arrays import Array, State
from ...checks import checked, require
from ...kernels import rans, threads, tracks
from ...kernels.jit import helper, kernel, lean_kernel
from ...kernels.memory import clear_bytes, copy_bytes, load64, on_stack, store64
from ..patches import PatchGrid, split
from . import syntax
from .residual_codes import code_residual
from .syntax import CURSOR_BYTES, Coder, Frame, Habits
from .word_codes import code_words

_PRIOR_COUNT = 12  # How many symbols a table must have seen to weigh as much as its kind.
_RISK_EDGES = 0.04, 0.25, 0.65
_OFTEN = 0.35
_THREAD_FRAMES = 16  # That are worth waking a thread for.
_NO_BYTES, _NO_ENTRIES = np.zeros(0, np.uint8), np.zeros(0, np.int32)


class Codes(NamedTuple):
    """Of some frames, each as in ``syntax.Frame``. They are arrays, or on a GPU tensors."""

    heads: Any
    words: Any
    residual: Any
    marks: Any

    def part(self, frames: slice | Array) -> Codes:
        return Codes(*(each[frames] for each in self))


@dataclass(frozen=True)
class EntropyCoder:
    """:param group: how many frames are coded together, each after the one before."""

    grid: PatchGrid
    level: int
    group: int
    habits: Habits
    tables: Array
    table_of: Array

    @classmethod
    def untuned(cls, grid: PatchGrid, level: int, n_books: int, n_words: int) -> Self:
        habits = Habits(*(np.zeros(shape, np.uint8) for shape in _habit_shapes(grid, level, n_books, n_words)))
        tables = rans.narrow_tables_of(np.full((1, rans.N_NARROW), 1 / rans.N_NARROW))
        return cls(grid, level, 1, habits, tables, np.zeros(syntax.starts_of(n_books, n_words)[-1], np.uint16))

    @cached_property
    def _starts(self) -> tuple[int, ...]:
        return syntax.starts_of(*self.habits.word_risks.shape)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.tables, self.table_of, *self.habits))

    def _new_frame(self) -> Frame:
        height, width = self.habits.place_words.shape
        word_shape = height - 1, width - syntax.STRIP, len(self.habits.word_risks)
        return syntax.new_frame(word_shape, self.grid.shape, self.grid.side, self.grid.geometry.signed_dtype)

    def _entries(self, codes: Codes) -> list[Array]:
        """For each group, its symbols with their contexts."""
        frame = self._new_frame()
        groups: list[list[Array]] = []
        room = np.empty(2 + 8 * frame.words.size + 13 * frame.residual.size, np.int32)
        coder = Coder(True, _NO_BYTES, room, _NO_BYTES, self.tables, self.table_of, self._starts)
        for number, (head, words, residual, marks) in enumerate(zip(*codes, strict=True)):
            is_first = number % self.group == 0
            wanted = frame._replace(words=words, residual=residual, marks=marks)
            count = _list_entries(coder, frame, self.habits, self.grid.pixel_values, head, wanted, is_first)
            if is_first:
                groups.append([])
            groups[-1].append(room[:count].copy())
        return [np.concatenate(group) for group in groups]

    def write(self, codes: Codes) -> list[Array]:
        """The bytes of each group."""
        return [_stream(entries, self.tables, self.table_of) for entries in self._entries(codes)]

    def read(self, requests: Array, max_threads: int | None = 1) -> Codes:
        """The codes of requests for single frames, in their order."""
        count, n_threads = len(requests), threads.count(len(requests) // _THREAD_FRAMES, max_threads)
        frames = [self._new_frame() for _ in range(n_threads)]
        codes = Codes(
            np.empty(count, np.int64), *(np.empty((count, *like.shape), like.dtype) for like in frames[0][:3])
        )
        coder = Coder(False, _NO_BYTES, _NO_ENTRIES, _NO_BYTES, self.tables, self.table_of, self._starts)
        calls = []
        for number, frame in enumerate(frames):
            own = slice(count * number // n_threads, count * (number + 1) // n_threads)
            calls.append(
                partial(_read, requests[own], coder, frame, self.habits, self.grid.pixel_values, codes.part(own))
            )
        require(all(threads.run(calls, n_threads)), "a frame lies outside its track")
        return codes

    def with_habits_of(self, codes: Codes) -> Self:
        (n_books, n_words), side, n_parts = self.habits.word_risks.shape, self.grid.side, 4 ** (self.level - 1)
        used, word_risks = codes.words != 0, np.zeros((n_books, n_words))
        for book in range(n_books - 1):
            word_risks[book] = _shares_by(codes.words[..., book], used[..., book + 1 :].any(axis=3), n_words)
        first_words = codes.words[..., :1].astype(np.int64)
        parts = split(n_parts * first_words + np.arange(n_parts), self.level, *self.grid.shape[:2])
        moved = codes.residual[codes.marks][:, self.grid.pixel_values].any(axis=2)
        pixels = _shares_by(side**2 * parts[codes.marks] + np.arange(side**2), moved, n_words * n_parts * side**2)
        strips = np.pad(pixels.reshape(-1, side) > _OFTEN, [(0, 0), (0, -side % syntax.STRIP)])
        habits = (
            _plane(used.any(axis=3).mean(axis=0) > _OFTEN),
            _plane(codes.marks.mean(axis=0) > _OFTEN),
            np.digitize(word_risks, _RISK_EDGES),
            _shares_by(parts, codes.marks, n_words * n_parts).reshape(n_words, n_parts) > _OFTEN,
            np.packbits(strips.reshape(n_words, n_parts, -1, syntax.STRIP), axis=3, bitorder="little")[..., 0],
        )
        return replace(self, habits=Habits(*(np.ascontiguousarray(each, np.uint8) for each in habits)))

    def with_tables_of(self, codes: Codes, group: int) -> Self:
        entries = np.concatenate(replace(self, group=group)._entries(codes))
        counts = np.bincount(entries, minlength=rans.N_NARROW * len(self.table_of)).reshape(-1, rans.N_NARROW)
        parts = []
        for (start, stop), shape in zip(
            itertools.pairwise(self._starts), syntax.families(*self.habits.word_risks.shape), strict=True
        ):
            own = counts[start:stop].reshape(*shape, -1)
            of_family = _shares(own.sum(axis=(0, 1)), 1 / rans.N_NARROW)
            parts.append(_shares(own, _shares(own.sum(axis=1, keepdims=True), of_family)).reshape(stop - start, -1))
        n_tables = min(max(2 * self.habits.word_risks.shape[1], 128), 512)
        shares, table_of = _clustered(np.concatenate(parts), counts.sum(axis=1) + 1, n_tables)
        return replace(self, group=group, tables=rans.narrow_tables_of(shares), table_of=table_of.astype(np.uint16))

    def state(self) -> State:
        arrays = {"habits": self.habits._asdict(), "tables": self.tables, "table_of": self.table_of}
        return {"level": self.level, "group": self.group, **arrays}

    @classmethod
    def from_state(cls, grid: PatchGrid, n_books: int, n_words: int, state: State) -> Self:
        level, group = int(state["level"]), int(state["group"])
        shapes = zip(Habits._fields, _habit_shapes(grid, level, n_books, n_words), strict=True)
        habits = Habits(*(checked(state["habits"][name], np.uint8, *shape) for name, shape in shapes))
        tables = checked(state["tables"], np.uint16, None, rans.N_NARROW)
        table_of = checked(state["table_of"], np.uint16, syntax.starts_of(n_books, n_words)[-1])
        limits = 2, 2, syntax.N_RISKS, 2, 1 << syntax.STRIP
        sound = table_of.max() < len(tables) and all(
            each.max() < limit for each, limit in zip(habits, limits, strict=True)
        )
        require(sound and 0 < group <= 256 and rans.narrow_tables_are_sound(tables), "a table of codes is impossible")
        return cls(grid, level, group, habits, tables, table_of)


def _habit_shapes(grid: PatchGrid, level: int, n_books: int, n_words: int) -> list[tuple[int, ...]]:
    (rows, columns, _), across = grid.shape, 1 << level - 1
    planes = syntax.plane_shape(-(-rows // across), -(-columns // across)), syntax.plane_shape(rows, columns)
    n_strips = grid.side * -(-grid.side // syntax.STRIP)
    return [*planes, (n_books, n_words), (n_words, across**2), (n_words, across**2, n_strips)]


def _plane(cells: Array) -> Array:
    return np.pad(cells, [(1, 0), (1, syntax.STRIP - 1)])


def _shares_by(keys: Array, happened: Array, n_keys: int) -> Array:
    """For each key, how often something happened. A rare key leans to the mean of all."""
    hits, totals = np.bincount(keys.ravel(), happened.ravel(), n_keys), np.bincount(keys.ravel(), minlength=n_keys)
    return (hits + _PRIOR_COUNT * hits.sum() / max(keys.size, 1)) / (totals + _PRIOR_COUNT)


def _shares(counts: Array, prior: Array | float) -> Array:
    return (counts + _PRIOR_COUNT * prior) / (counts.sum(axis=-1, keepdims=True) + _PRIOR_COUNT)


def _clustered(shares: Array, weights: Array, count: int) -> tuple[Array, Array]:
    """At most ``count`` rows of shares that stand for these, and which does for each: k-means by the bits wasted."""
    shares = np.maximum(shares, 1e-5).astype(np.float32)
    logs, centres = np.log(shares), [int(weights.argmax())]
    least, waste = -np.vecdot(shares, logs), np.full(len(shares), np.inf)
    for _ in range(count - 1):  # Each new centre is the row that wastes most.
        waste = np.minimum(waste, weights * (-(shares @ logs[centres[-1]]) - least))
        centres.append(int(waste.argmax()))
    means = shares[centres]
    for _ in range(3):
        _, members = np.unique((shares @ np.log(means).T).argmax(axis=1), return_inverse=True)
        sums = np.stack([np.bincount(members, weights * column) for column in shares.T], axis=1)
        means = (sums / sums.sum(axis=1, keepdims=True)).astype(np.float32)
    return means, members


@kernel
def _stream(entries: Array, tables: Array, table_of: Array) -> Array:
    out = np.empty(rans.STATE_BYTES + 2 * len(entries), np.uint8)
    in_tables = table_of[entries // rans.N_NARROW].astype(np.int64) * rans.N_NARROW + entries % rans.N_NARROW
    return out[rans.write(in_tables, tables, out) :].copy()


@helper
def _start_group(frame: Frame, habits: Habits) -> None:
    clear_bytes(frame.words, 0, frame.words.nbytes)
    _clear_residual(frame)
    copy_bytes(frame.word_changes, 0, habits.place_words, 0, habits.place_words.nbytes)
    copy_bytes(frame.residual_changes, 0, habits.place_residuals, 0, habits.place_residuals.nbytes)


@helper
def _clear_residual(frame: Frame) -> None:
    clear_bytes(frame.marks, 0, frame.marks.nbytes)
    clear_bytes(frame.moves, 0, frame.moves.nbytes)


@helper
def _code_frame(
    coder: Coder, frame: Frame, habits: Habits, pixel_values: Array, head: int, wanted: Frame, is_first: bool
) -> int:
    """Make ``frame`` the next frame, which a writer gives as ``head`` and ``wanted``. Return its head.

    Any bytes read as some frame, within the arrays.
    """
    high = syntax.code(coder, syntax.HEAD, 0, head >> 4)
    head = 16 * high + syntax.code(coder, syntax.HEAD, 1 + high, head & 15)
    if head != syntax.BLANK:
        code_words(coder, frame, habits, wanted.words, is_first)
    if head == syntax.BARE:
        _clear_residual(frame)
    elif head != syntax.BLANK:
        code_residual(coder, frame, habits, wanted, pixel_values, is_first)
    return head


@lean_kernel
def _list_entries(
    coder: Coder, frame: Frame, habits: Habits, pixel_values: Array, head: int, wanted: Frame, is_first: bool
) -> int:
    if is_first:
        _start_group(frame, habits)
    writer = Coder(True, coder.data, coder.entries, on_stack(CURSOR_BYTES), coder.tables, coder.table_of, coder.starts)
    store64(writer.cursor, syntax.AT, 0)
    _code_frame(writer, frame, habits, pixel_values, head, wanted, is_first)
    return load64(writer.cursor, syntax.AT)


@lean_kernel
def _read(requests: Array, coder: Coder, frame: Frame, habits: Habits, pixel_values: Array, codes: Codes) -> bool:
    """Return whether the frames lay within their tracks."""
    cursor, patch_bytes, marks = on_stack(CURSOR_BYTES), frame.residual.strides[1], frame.marks
    first = next_frame = group_end = head = 0
    for row in range(len(requests)):
        track, wanted = tracks.track_of(requests, row), requests[row, tracks.FIRST]
        if not 0 <= wanted < load64(track, tracks.N_FRAMES):
            return False
        if not (tracks.same_track(requests, row) and next_frame - 1 <= wanted < group_end):
            group = tracks.find_group(track, wanted)
            (first, at), (group_end, end) = tracks.group_entry(track, group), tracks.group_entry(track, group + 1)
            if not (first <= wanted and at <= end <= tracks.end_byte(track)):
                return False
            state, at = rans.begin(track, at, end)
            store64(cursor, syntax.STATE, state)
            store64(cursor, syntax.AT, at)
            store64(cursor, syntax.END, end)
            next_frame = first
            _start_group(frame, habits)
        # Made here, so that the compiler knows that it reads, and leaves out all that is for writing.
        reader = Coder(False, track, coder.entries, cursor, coder.tables, coder.table_of, coder.starts)
        while next_frame <= wanted:
            head = _code_frame(reader, frame, habits, pixel_values, 0, frame, next_frame == first)
            next_frame += 1
        codes.heads[row] = head
        copy_bytes(codes.words, row * frame.words.nbytes, frame.words, 0, frame.words.nbytes)
        copy_bytes(codes.marks, row * marks.size, marks, 0, marks.size)
        for y in range(marks.shape[0]):
            for x in range(marks.shape[1]):
                if marks[y, x]:
                    at = (y * marks.shape[1] + x) * patch_bytes
                    copy_bytes(codes.residual, row * frame.residual.nbytes + at, frame.residual, at, patch_bytes)
    return True
