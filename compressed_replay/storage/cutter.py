"""Cut the steps of parallel streams into clips."""

from collections.abc import Callable, Mapping
from typing import Any

from ..arrays import Array
from .block import Block, Pair
from .clip import Clip, CodedClip
from .field import Field
from .layout import find_layout
from .schema import Schema, Staging

_CLIP_BYTES = 4 << 20  # Of frames. A clip ends with the step that takes it past this.


class Cutter:
    """Keeps each frame once, as a store does, but codes nothing.

    :param check: sees each step's records, and raises to keep the step out.
    """

    def __init__(
        self, schema: Schema, n_streams: int, clip_steps: int, check: Callable[[Array], None] = lambda _: None
    ) -> None:
        self._schema, self._n_streams, self._clip_steps, self._check = schema, n_streams, clip_steps, check
        self._staging = Staging(schema, n_streams)
        self._fields = [Field(shape, dtype, 0, retries=False, coded=False) for shape, dtype in schema.fields]
        self._block: Block | None = None

    def add(self, pairs: list[Pair], columns: Mapping[str, Any]) -> list[Clip]:
        """Take a step, as ``Store.add`` does. Return the clips that it completes, one for each stream."""
        self._staging.fill(columns)
        self._check(self._staging.records)
        clips = self.cut() if self._block and not self._block.can_continue else []  # A step was interrupted.
        if self._block is None:
            for field, (before, after) in zip(self._fields, pairs, strict=True):
                if field.format is None and field.n_watched == 0 and after is not None:
                    field.adopt(find_layout(before, after))
            self._block = Block(0, self._clip_steps, self._fields, self._n_streams, self._schema.record.itemsize)
        block = self._block
        block.append(pairs, self._staging)
        size = sum(field.n_frames * field.format.layout.frame_bytes for field in block.fields)
        return clips if block.can_continue and size < _CLIP_BYTES * self._n_streams else clips + self.cut()

    def cut(self) -> list[Clip]:
        """End the open clips now."""
        block, self._block = self._block, None
        if block is None or not block.n_steps:
            return []
        for field in block.fields:
            field.field.track_size = field.writer.tracks.shape[1]
        return [
            CodedClip(
                records[: block.n_steps], [(each.format, each.writer.tracks[i]) for each in block.fields]
            ).decoded()
            for i, records in enumerate(block.records)
        ]
