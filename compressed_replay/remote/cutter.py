"""Cut the steps of parallel streams into clips."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..arrays import Array
from ..policy.chooser import CodecChooser
from ..storage.block import Block
from ..storage.clip import Clip, CodedClip
from ..storage.progress import UNLIMITED, Progress
from ..storage.schema import Schema
from ..storage.staging import Staging

_CLIP_BYTES = 4 << 20  # Of frames. A clip ends with the step that takes it past this.


class Cutter:
    """Keeps each frame once, as a replay does, but codes nothing.

    :param check: sees each step's records, and raises to keep the step out.
    """

    def __init__(
        self, schema: Schema, n_streams: int, clip_steps: int, check: Callable[[Array], None] = lambda _: None
    ) -> None:
        self._schema, self._streams, self._clip_steps, self._check = schema, np.arange(n_streams), clip_steps, check
        self._staging = Staging(schema, n_streams, converts=True)
        self._progress = Progress(np.zeros(n_streams, np.int64), 0, UNLIMITED)
        self._choosers = [CodecChooser(spec, 0, retries=False, coded=False) for spec in schema.coded_specs]
        self._block: Block | None = None

    def add(self, step: Mapping[str, Any]) -> list[Clip]:
        """Take a step of every stream. Return the clips that it completes, one for each stream."""
        streams = self._streams
        pairs = self._staging.fill(step, None, len(streams))
        self._check(self._staging.records)
        clips = self.cut() if self._block and not self._block.is_sound else []  # A step was interrupted.
        if self._block is None:
            for chooser, pair in zip(self._choosers, pairs, strict=True) if self._progress.clock == 0 else ():
                chooser.adopt(chooser.seek_layout(pair, streams))
            fields = [chooser.open(len(streams)) for chooser in self._choosers]
            self._block = Block(self._schema, self._progress, fields, room=0)
        block, size = self._block, 0
        block.append(pairs, self._staging, streams, np.empty_like(streams))
        is_over = block.longest == self._clip_steps
        for field, chooser, pair in zip(block.fields, self._choosers, pairs, strict=True):
            if field.n_missed:
                chooser.note_misses(field.n_missed, pair, streams, block.clock // len(streams))
            size += field.n_frames * field.format.layout.frame_bytes
            is_over |= field.format is not chooser.format
        return clips + self.cut() if is_over or size >= _CLIP_BYTES * len(streams) else clips

    def cut(self) -> list[Clip]:
        """End the open clips now."""
        block, self._block = self._block, None
        if block is None or not (length := int(block.lengths[0])):
            return []
        for field, chooser in zip(block.fields, self._choosers, strict=True):
            chooser.track_size = field.writer.tracks.shape[1]
        return [
            CodedClip(records[:length], [(each.format, each.writer.tracks[i]) for each in block.fields]).decoded()
            for i, records in enumerate(block.records)
        ]
