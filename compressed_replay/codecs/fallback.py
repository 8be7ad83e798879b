"""Which exact codec suits frames on which tiles do not pay."""

from ..arrays import Array
from .chunk_kernels import CHUNK_FRAMES
from .chunks import Chunks, Plain
from .sparse import Sparse
from .sparse_kernels import GROUP_FRAMES

Fallback = Plain | Sparse | Chunks

TRIAL_FRAMES = GROUP_FRAMES
# zstd is many times slower to read, so others may take these multiples of its bytes, and a few bytes more.
_PLAIN_LEEWAY, _SPARSE_LEEWAY, _LEEWAY_BYTES = 1.087, 1.25, 16


def best_fallback(frames: Array, vectors: bool) -> tuple[Fallback, float]:
    """The fastest codec that is not much larger than zstd on these frames, and zstd's bytes a frame.

    :param vectors: whether they are vectors that will be read one by one, for which ``Sparse`` is worth its bytes.
    """
    chunk, frame_bytes = frames[-CHUNK_FRAMES:], frames.shape[1]
    rates = {
        codec: len(codec.compress(chunk)) / len(chunk)
        for codec in (Chunks(frame_bytes, each) for each in (False, True))
    }
    best = min(rates, key=rates.__getitem__)
    rate = min(rates[best], frame_bytes)
    if frame_bytes <= _PLAIN_LEEWAY * (rate + _LEEWAY_BYTES):
        return Plain(frame_bytes), rate
    sparse = {codec: codec.rate(frames) for codec in Sparse.choices(frame_bytes) if vectors}
    if sparse and min(sparse.values()) <= min(_SPARSE_LEEWAY * (rate + _LEEWAY_BYTES), frame_bytes):
        return min(sparse, key=sparse.__getitem__), rate
    return best, rate
