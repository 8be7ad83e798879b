"""Image codecs for clips, with every advantage that they can share with the progressive codec.

Each is tuned for one size, where the progressive codec serves all sizes with one encoding. Each may code
differences from the background and only the blocks that changed. Fixed headers, the background and
dictionaries cost them nothing.
"""

import io
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import cv2
import numpy as np
import zstandard
from PIL import Image

from compressed_replay.arrays import Array
from compressed_replay.codecs.images import background_of

from .progressive_trial import CLIP_FRAMES, Coder

_BLOCK, _GREY = 8, 128
_ZSTD_LEVEL, _DICTIONARY_BYTES = 12, 48_000
_WEBP_HEADER_BYTES = 25
_HUFFMAN_TABLES = 0xC4  # A marker of JPEG.


def _file(images: list[Array], kind: str, **options: Any) -> bytes:
    file, (first, *others) = io.BytesIO(), map(Image.fromarray, images)
    first.save(file, kind, **options, **({"save_all": True, "append_images": others} if others else {}))
    return file.getvalue()


def _opened(file: bytes, like: Array) -> Array:
    return np.asarray(Image.open(io.BytesIO(file)).convert("L" if like.ndim == 2 else "RGB"))


def _jpeg(image: Array, step: int) -> tuple[Array, int]:
    """One step for all frequencies suits squared error better than the usual tables, which suit the eye."""
    file = _file([image], "JPEG", progressive=True, optimize=True, qtables=[[step] * 64] * 2)
    size, at = len(file) - 4, 2
    while (at := file.index(0xFF, at)) < len(file) - 2:
        length = 2 + int.from_bytes(file[at + 2 : at + 4]) if file[at + 1] else 2  # 0 marks an escaped byte.
        size -= length * (file[at + 1] not in (0, _HUFFMAN_TABLES))
        at += length
    return _opened(file, image), size


def _webp(image: Array, quality: int) -> tuple[Array, int]:
    file = _file([image], "WEBP", quality=quality)
    return _opened(file, image), len(file) - _WEBP_HEADER_BYTES


def _lossless_webp(image: Array, step: int) -> tuple[Array, int]:
    coarse = (np.rint((image - np.float32(_GREY)) / step) * step + _GREY).clip(0, 255).astype(np.uint8)
    return coarse, len(_file([coarse], "WEBP", lossless=True, quality=50, method=3)) - _WEBP_HEADER_BYTES


def _mosaic(code: Callable[[Array], tuple[Array, int]], background: Array, clip: Array) -> tuple[Array, int]:
    """Code the frames, less the background, as one tall image. Blocks that did not change are flat, and listed."""
    count, height, width = clip.shape[:3]
    padding = [(0, 0), (0, -height % _BLOCK), (0, -width % _BLOCK), (0, 0)][: clip.ndim]
    frames = np.pad((clip.astype(np.int16) - background + _GREY).clip(0, 255).astype(np.uint8), padding, "edge")
    blocks = frames.reshape(count, frames.shape[1] // _BLOCK, _BLOCK, frames.shape[2] // _BLOCK, -1)
    sent: Any = np.ones_like(blocks[:, :, :1, :, :1], bool)
    sent[1:] = (blocks[1:] != blocks[:-1]).any(axis=(2, 4), keepdims=True)
    image, size = code(np.where(sent, blocks, _GREY).reshape(-1, *frames.shape[2:]))
    size += len(zstandard.compress(np.packbits(sent).tobytes(), 19))
    latest = np.maximum.accumulate(sent * np.arange(count).reshape(-1, 1, 1, 1, 1), axis=0)
    shown = np.take_along_axis(image.reshape(blocks.shape), latest, axis=0).reshape(frames.shape)[:, :height, :width]
    return (shown.astype(np.int16) + background - _GREY).clip(0, 255).astype(np.uint8), size


def _downscaled(fitted: Array, background: Array, factor: float, step: int) -> Coder:
    """Shrink and round each frame less the background, and pack its differences over time with a dictionary."""
    size = background.shape[1::-1]
    small_size = [round(side / factor) for side in size]

    def shrunk(clip: Array) -> tuple[Array, bytes]:
        small = [cv2.resize(frame - np.float32(background), small_size, interpolation=cv2.INTER_AREA) for frame in clip]
        levels = np.rint(np.stack(small) / step)
        return levels, np.diff(levels, axis=0, prepend=0).astype(np.int16).astype(np.int8).tobytes()

    @cache
    def compressor() -> zstandard.ZstdCompressor:
        samples: list[Any] = [shrunk(fitted[at : at + 4])[1] for at in range(0, len(fitted), CLIP_FRAMES)]
        dictionary = zstandard.train_dictionary(_DICTIONARY_BYTES, samples, k=200, d=8)
        return zstandard.ZstdCompressor(_ZSTD_LEVEL, dictionary, write_dict_id=False, write_content_size=False)

    def coder(clip: Array) -> tuple[Array, int]:
        levels, differences = shrunk(clip)
        frames = np.stack([cv2.resize(frame * step, size, interpolation=cv2.INTER_LINEAR) for frame in levels])
        return np.rint(frames + background).clip(0, 255).astype(np.uint8), len(compressor().compress(differences))

    return coder


def rivals(fitted: Array) -> dict[str, Coder]:
    """Settings by ``codec/setting``."""
    background = background_of(np.asarray(fitted[:: len(fitted) // 15]))
    coders: dict[str, Coder] = {}
    knobs: list[tuple[str, Callable[[Array, int], tuple[Array, int]], tuple[int, ...]]] = [
        ("progressive JPEG/step", _jpeg, (255, 128, 80, 48, 24, 12)),
        ("WebP/quality", _webp, (0, 10, 50, 85)),
        ("WebP/lossless, step", _lossless_webp, (128, 64, 32, 12)),
    ]
    for name, code, values in knobs:
        for value in values:
            for layout, base in (("plain", np.full_like(background, _GREY)), ("less the background", background)):
                one = partial(lambda code, value, image: code(image, value), code, value)
                coders[f"{name} {value}, {layout}"] = partial(_mosaic, one, base)
    for factor, step in (
        (7, 32),
        (4, 48),
        (4, 24),
        (3, 32),
        (2, 64),
        (2, 32),
        (2, 12),
        (1, 128),
        (1, 64),
        (1, 32),
        (1, 12),
    ):
        coders[f"downscaled zstd/by {factor}, step {step}"] = _downscaled(fitted, background, factor, step)
    return coders
