"""JPEG and downscaling, to set beside the buffer.

Both get to use time, as the buffer does: their output is packed with zstd, 32 frames together, in whichever of
several layouts is smallest.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
import PIL
import zstandard
from PIL import Image

from probes.recording import Frames, Recording
from probes.settings import Restored, Setting

CHUNK_FRAMES = 32
ZSTD_LEVEL = 9
SAMPLED_CHUNKS = 16


@dataclass(frozen=True)
class Baseline:
    """A codec with one knob.

    :param code: from a chunk of frames and the knob to the reconstructions and each layout's bytes.
    :param ladder: the values that ``fitting`` tries, most faithful first.
    """

    name: str
    code: Callable[[Frames, float], tuple[Frames, list[bytes]]]
    ladder: tuple[float, ...]

    def setting(self, value: float) -> Setting:
        def apply(recording: Recording) -> Restored:
            frames, nbytes = np.empty_like(recording.frames), 0
            for start in range(0, len(frames), CHUNK_FRAMES):
                chunk = slice(start, start + CHUNK_FRAMES)
                frames[chunk], size = self._pack(recording.frames[chunk], value)
                nbytes += size
            return Restored(frames, nbytes)

        versions = [PIL.__version__, cv2.__version__, zstandard.__version__]
        return Setting(f"{self.name}={value:g}", apply, [self.name, float(value), versions])

    def fitting(self, frames: Frames, bytes_per_frame: float) -> Setting:
        """The most faithful setting within a size, judged on a sample of the frames; failing that, the smallest."""
        starts = np.linspace(0, max(len(frames) - CHUNK_FRAMES, 0), SAMPLED_CHUNKS).astype(int)
        chunks = [frames[start : start + CHUNK_FRAMES] for start in starts]
        sizes = {}
        for value in self.ladder:
            sizes[value] = np.mean([self._pack(chunk, value)[1] / len(chunk) for chunk in chunks]).item()
            if sizes[value] <= bytes_per_frame:
                break
        return self.setting(min(sizes, key=sizes.__getitem__))

    def _pack(self, chunk: Frames, value: float) -> tuple[Frames, int]:
        frames, layouts = self.code(chunk, value)
        return frames, min(len(zstandard.compress(layout, ZSTD_LEVEL)) for layout in layouts)


def _jpeg(chunk: Frames, quality: float) -> tuple[Frames, list[bytes]]:
    def encode(frame: Frames, **options: int) -> bytes:
        file = io.BytesIO()
        Image.fromarray(frame).save(file, "JPEG", quality=int(quality), **options)
        return file.getvalue()

    # Restart markers realign the bit stream, which lets zstd find the blocks that did not change.
    options: list[dict[str, int]] = [{"optimize": True}, {"restart_marker_rows": 1}, {"restart_marker_blocks": 4}]
    layouts = [[encode(frame, **choice) for frame in chunk] for choice in options]
    frames = np.stack([np.asarray(Image.open(io.BytesIO(file))) for file in layouts[0]])
    return frames, [b"".join(files) for files in layouts]


def _downscale(chunk: Frames, factor: float) -> tuple[Frames, list[bytes]]:
    size = chunk.shape[:0:-1]
    small_size = [max(1, round(side / factor)) for side in size]
    small = np.stack([cv2.resize(frame, small_size, interpolation=cv2.INTER_AREA) for frame in chunk])
    # Repeating pixels loses nothing more, and gives the probe no more columns than the small frame has.
    frames = np.stack([cv2.resize(frame, size, interpolation=cv2.INTER_NEAREST_EXACT) for frame in small])
    differences = np.diff(small, axis=0, prepend=np.zeros_like(small[:1]))
    return frames.astype(np.uint8, copy=False), [small.tobytes(), differences.tobytes()]


JPEG = Baseline("jpeg", _jpeg, (95, 90, 75, 50, 30, 20, 15, 10, 7, 5, 3, 1))
DOWNSCALE = Baseline("downscale", _downscale, (1, 1.5, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32))
