"""Level 0: an exact codebook of tiles and phrases, learned while frames are written."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...arrays import Array, State, frozen
from ...checks import checked, require
from ...kernels import prefix
from ..base import Codec, CodecFullError, DeviceDecoder, Writer
from ..layout import Layout
from . import encoder, hash_table
from . import strokes as tiles
from .decoder import read_tiles

_MAX_VERSIONS = 1 << tiles.VERSION_BITS
_SLOT_BYTES = 6  # A filed key's share of the hash table, at its mean load.
_WORD = np.dtype([("tile", "<u8"), ("home", "<u2")])
_TABLES_BYTES = 2 * tiles.N_TABLES * prefix.TABLE_SIZE


@dataclass
class _Learner:
    """What only writing needs."""

    index: Array
    meetings: Array  # How often pairs of strokes have met.
    counts: Array  # How often each symbol was written lately.
    codes: Array


class Codebook(Codec):
    """One generation of words, anchor frames and Huffman tables. All three only ever grow."""

    kind = "tiles"
    learns = True
    decodes_on_gpu = True
    wire_number = 3

    def __init__(self, frame_bytes: int, row_bytes: int) -> None:
        self.frame_bytes = frame_bytes
        self.pitch = max(round(row_bytes / 4), 1)
        band_bytes = 8 * self.pitch
        self.tape = np.zeros(tiles.WORD_BYTES, np.uint8)
        self.anchors = np.zeros((1, -(-frame_bytes // band_bytes) * band_bytes), np.uint8)
        self.tables = np.zeros((0, tiles.N_TABLES, prefix.TABLE_SIZE), np.uint16)
        self.counters = np.zeros(encoder.N_COUNTERS, np.int64)
        self.counters[[encoder.N_WORDS, encoder.N_ANCHORS]] = 1
        self._shared_extent = self._extent()
        symbols = np.zeros((tiles.N_TABLES, prefix.N_SYMBOLS), np.int32)
        self.learner: _Learner | None = _Learner(np.zeros(256, np.uint32), np.zeros(512, np.uint16), symbols, symbols)

    def read(self, requests: Array, out: Array) -> None:
        require(read_tiles(requests, out, self.tape, self.anchors, self.tables, self.pitch), "tile codes are invalid")

    def device_decoder(self) -> DeviceDecoder:
        from .cuda import TileDecoder

        return TileDecoder(self.frame_bytes, self.pitch, self._used_parts)

    def _used_parts(self) -> tuple[Array, Array, Array]:
        n_anchors = self.counters[encoder.N_ANCHORS] if self.writable else len(self.anchors)
        return self._used_tape(), self.anchors[:n_anchors], self.tables

    @classmethod
    def choices(cls, layout: Layout) -> list[Self]:
        return [cls(layout.frame_bytes, layout.row_bytes)]

    @property
    def writable(self) -> bool:
        return self.learner is not None

    def writer(self, n_streams: int) -> _TileWriter:
        return _TileWriter(self, n_streams)

    def seal(self) -> None:
        self.learner = None
        self.tape = self._used_tape().copy()

    def take_new_bytes(self) -> int:
        n_words, n_filed, taken = self.counters[[encoder.N_WORDS, encoder.N_FILED, encoder.BYTES_TAKEN]].tolist()
        used = tiles.WORD_BYTES * n_words + _SLOT_BYTES * n_filed + self.anchors.nbytes
        self.counters[encoder.BYTES_TAKEN] = used
        return used - taken

    def sizes(self) -> Counter[str]:
        used = self._used_tape().nbytes
        return Counter(
            codebook=used + self.counters.nbytes,
            spare=self.tape.nbytes - used,
            dictionaries=self.anchors.nbytes + self.tables.nbytes,
            hash_table=sum(array.nbytes for array in vars(self.learner).values()) if self.learner else 0,
        )

    def _used_tape(self) -> Array:
        return self.tape[: tiles.WORD_BYTES * self.counters[encoder.N_WORDS]]

    def make_room(self, lacking: int) -> None:
        """Provide what the encoder lacks. If interrupted, it is asked again."""
        learner = self.learner
        assert learner is not None
        wanted, n_words = int(self.counters[encoder.WANTED]), int(self.counters[encoder.N_WORDS])
        if lacking == encoder.NEEDS_TAPE:
            if wanted > encoder.MAX_WORDS:
                raise CodecFullError
            self._resize_tape(min(wanted + wanted // 32 + 256, encoder.MAX_WORDS))
        elif lacking == encoder.NEEDS_INDEX:
            learner.index = hash_table.rehashed(
                learner.index, self.tape, n_words, int(1.08 * wanted / encoder.MAX_LOAD)
            )
            self.counters[encoder.N_FILED] = np.count_nonzero(learner.index)
        elif lacking == encoder.NEEDS_ANCHOR:
            self.anchors = np.concatenate([self.anchors, self.anchors[:1]])
        else:
            self._relearn_tables(learner)

    def _resize_tape(self, n_words: int) -> None:
        tape, used = np.zeros(tiles.WORD_BYTES * n_words, np.uint8), self._used_tape()
        tape[: len(used)] = used
        self.tape = tape

    def _relearn_tables(self, learner: _Learner) -> None:
        if len(self.tables) == _MAX_VERSIONS:
            raise CodecFullError
        n_coded = int(self.counters[encoder.N_CODED])
        self.tables = np.concatenate([self.tables, [[prefix.learn_table(counts) for counts in learner.counts]]])
        learner.codes = np.stack([prefix.codes_of(table) for table in self.tables[-1]])
        learner.counts = learner.counts // 8
        # Room to count pairs grows with the strokes seen, since they are what pays for it.
        n_meetings = min(max(n_coded // 16, 512), 1 << 17)
        if n_meetings > len(learner.meetings):
            learner.meetings = np.zeros(n_meetings, np.uint16)
        self.counters[encoder.VERSION] = len(self.tables) - 1
        self.counters[encoder.RELEARN_AT] = n_coded + min(max(n_coded, min(7 * n_coded, 1 << 16), 1024), 1 << 25)

    def _extent(self) -> tuple[int, int, int]:
        """The numbers of words, anchors and sets of tables."""
        return int(self.counters[encoder.N_WORDS]), int(self.counters[encoder.N_ANCHORS]), len(self.tables)

    def take_growth(self) -> list[bytes]:
        """The new tiles, their homes, the new anchors and the new tables, laid out to compress well."""
        (n_words, n_anchors, n_tables), now = self._shared_extent, self._extent()
        self._shared_extent = now
        words = self._used_tape().view(_WORD)[n_words:]
        steps = np.diff(words["home"], prepend=np.uint16(0)).view(np.uint8).reshape(-1, 2).T
        parts = words["tile"], steps, self.anchors[n_anchors : now[1]], self.tables[n_tables:]
        return [part.tobytes() for part in parts]

    def grow(self, growth: Sequence[bytes]) -> None:
        new_tiles, steps, anchors, tables = (np.frombuffer(part, np.uint8) for part in growth)
        n_words, n_anchors, n_tables = self._extent()
        count, anchor_bytes = len(new_tiles) // 8, self.anchors.shape[1]
        more_anchors, more_tables = len(anchors) // anchor_bytes, len(tables) // _TABLES_BYTES
        sizes = [8 * count, 2 * count, more_anchors * anchor_bytes, more_tables * _TABLES_BYTES]
        sound = sizes == [len(part) for part in growth] and n_words + count <= encoder.MAX_WORDS
        sound = sound and n_anchors + more_anchors <= encoder.MAX_ANCHORS and n_tables + more_tables <= _MAX_VERSIONS
        require(sound, "a codebook's growth has an impossible size")
        if tiles.WORD_BYTES * (n_words + count) > len(self.tape):
            self._resize_tape((n_words + count) * 5 // 4)
        words = self.tape.view(_WORD)[n_words : n_words + count]
        words["tile"] = new_tiles.view("<u8")
        words["home"] = steps.reshape(2, count).T.copy().view("<u2").cumsum(dtype=np.uint16)
        if more_anchors:
            self.anchors = np.concatenate([self.anchors, anchors.reshape(more_anchors, -1)])
        if more_tables:
            self.tables = np.concatenate([self.tables, tables.view("<u2").reshape(-1, *self.tables.shape[1:])])
        self.counters[[encoder.N_WORDS, encoder.N_ANCHORS]] += count, more_anchors

    def state(self) -> State:
        return {
            "pitch": self.pitch,
            "n_written": self.n_written,
            "track_bytes": self.track_bytes,
            "tape": frozen(self._used_tape()),
            "anchors": self.anchors if self.learner else frozen(self.anchors),
            "tables": frozen(self.tables),
            "learner": self.learner
            and {"counters": self.counters, "capacity": len(self.tape) // tiles.WORD_BYTES, **vars(self.learner)},
        }

    @classmethod
    def for_reading(cls, layout: Layout, state: State) -> Self:
        frame_bytes = layout.frame_bytes
        require(0 < state["pitch"] <= frame_bytes, "a codebook's rows do not fit its frames")
        self = cls(frame_bytes, 4 * state["pitch"])
        self.n_written, self.track_bytes = int(state["n_written"]), int(state["track_bytes"])
        self.tape = checked(state["tape"], np.uint8, None, copy=False)
        self.anchors = checked(state["anchors"], np.uint8, None, self.anchors.shape[1], copy=False)
        self.tables = checked(state["tables"], np.uint16, None, *self.tables.shape[1:], copy=False)
        n_words = len(self.tape) // tiles.WORD_BYTES
        require(0 < n_words <= encoder.MAX_WORDS and len(self.anchors), "a codebook has an impossible size")
        self.learner, self.counters[encoder.N_WORDS] = None, n_words
        return self

    @classmethod
    def from_state(cls, layout: Layout, state: State) -> Self:
        self = cls.for_reading(layout, state)
        self.tape, self.anchors, self.tables = self.tape.copy(), self.anchors.copy(), self.tables.copy()
        n_words = self.counters[encoder.N_WORDS]
        if saved := state["learner"]:
            self.counters = counters = checked(saved["counters"], np.int64, encoder.N_COUNTERS)
            self.learner = learner = _Learner(
                checked(saved["index"], np.uint32, None),
                checked(saved["meetings"], np.uint16, None),
                checked(saved["counts"], np.int32, tiles.N_TABLES, prefix.N_SYMBOLS),
                checked(saved["codes"], np.int32, tiles.N_TABLES, prefix.N_SYMBOLS),
            )
            sound = counters[encoder.N_WORDS] == n_words <= saved["capacity"] <= encoder.MAX_WORDS
            sound = sound and counters.min() >= 0 and 0 < counters[encoder.N_ANCHORS] <= len(self.anchors)
            sound = sound and counters[encoder.N_FILED] <= len(learner.index) and counters[encoder.N_CODED] < 1 << 40
            sound = sound and len(learner.index) and len(learner.meetings) and (learner.codes & 255).max() <= 22
            require(sound, "a codebook's counters do not fit its arrays")
            self._resize_tape(saved["capacity"])
        return self


class _TileWriter(Writer):
    def __init__(self, codebook: Codebook, n_streams: int) -> None:
        super().__init__(n_streams)
        self._codebook = codebook
        self._canvases = np.zeros((n_streams, codebook.anchors.shape[1]), np.uint8)
        self._cursors = np.zeros((n_streams, encoder.N_CURSOR), np.int64)
        self._scratch_shape = 5, codebook.anchors.shape[1] // 8 + 1
        self._lacking = encoder.DONE

    def _write(self, frames: Array, streams: Array, start: int) -> int:
        book, learner = self._codebook, self._codebook.learner
        assert learner is not None
        done, self._lacking = encoder.append_tiles(
            self.tracks,
            frames,
            streams,
            start,
            self._canvases,
            self._cursors,
            book.counters,
            book.tape,
            book.anchors,
            learner.index,
            learner.meetings,
            learner.codes,
            learner.counts,
            book.pitch,
            np.empty(self._scratch_shape, np.int64),
        )
        book.n_written += done - start
        return done

    def _make_room(self, n_bytes: int) -> None:
        if self._lacking == encoder.NEEDS_TRACK:
            super()._make_room(int(self._codebook.counters[encoder.WANTED]))
        else:
            self._codebook.make_room(self._lacking)

    def memory(self) -> list[Array]:
        return [self._canvases, self._cursors]

    def check(self) -> None:
        pointers = self._cursors[:, [encoder.LAST_END, encoder.NEWEST]]
        require(0 <= pointers.min() <= pointers.max() <= encoder.MAX_WORDS, "a cursor lies outside the tape")

    def prolong_groups(self) -> None:
        self._cursors[:, encoder.WORK_LEFT] = 1 << 40

    def finish(self, streams: Array | None = None, sizes: Array | None = None) -> Array:
        finished = super().finish(streams, sizes)
        self._codebook.track_bytes += len(finished)
        return finished

    @property
    def nbytes(self) -> int:
        return self.tracks.nbytes + self._canvases.nbytes + self._cursors.nbytes
