"""PSNR against bytes under ``max_mse``, beside a video codec and two image codecs."""

import io
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from compressed_replay.arrays import Array
from experiments import results

from . import timing
from .lossy import measured
from .streams import recorded

_KEY_FRAME_EVERY = 8
_RUNS, _RUN_FRAMES = 12, 64  # That the rivals code, from all over the recording.
_CRFS, _QUALITIES = (14, 17, 20, 23, 26, 29, 32, 35), (20, 40, 60, 75, 85, 92, 96)


def video(
    sources: tuple[str, ...] = ("walker", "cheetah"),
    least_psnrs: tuple[int, ...] = (31, 35),
    steps: int = 30_000,
    out: Path = results.FOLDER,
) -> None:
    """Bytes a frame against PSNR for the conv decoder, x264, JPEG and WebP."""
    timing.prepare()
    jobs: dict[str, Any] = {}
    for source in sources:
        jobs[f"{source}/x264"] = partial(_curve, source, steps, _x264, _CRFS)
        for name in ("JPEG", "WebP"):
            jobs[f"{source}/{name}"] = partial(_curve, source, steps, partial(_stills, name), _QUALITIES)
        for psnr in least_psnrs:
            options = {"max_mse": 4 / 10 ** (psnr / 10), "aqm": {"decoder": "conv"}}  # Pixels span 2.
            jobs[f"{source}/ours/{psnr}"] = partial(measured, source, steps, **options)
    results.measure("video", out, {"steps": steps}, jobs)


def _curve(source: str, steps: int, code: Any, settings: tuple[int, ...]) -> list[dict[str, float]]:
    frames = recorded(source, steps).frames
    starts = np.linspace(0, len(frames) - _RUN_FRAMES, _RUNS).astype(int)
    some, points = frames[(starts[:, None] + np.arange(_RUN_FRAMES)).ravel()], []
    for setting in settings:
        n_bytes, decoded = code(some, setting)
        points.append({"bytes": n_bytes / len(some), "mse": float(np.square(some - decoded.astype(np.float32)).mean())})
    return points


def _x264(frames: Array, crf: int) -> tuple[int, Array]:
    """In full-range 4:4:4, tuned for PSNR, with its headers counted once."""
    import av

    encoder: Any = av.CodecContext.create("libx264", "w")
    encoder.height, encoder.width = frames.shape[1:3]
    encoder.pix_fmt, encoder.thread_count = "yuvj444p", 1
    encoder.flags |= av.codec.context.Flags.global_header
    encoder.options = {"crf": str(crf), "preset": "veryslow", "tune": "psnr", "g": str(_KEY_FRAME_EVERY)}
    pictures = [av.VideoFrame.from_ndarray(frame, "rgb24").reformat(format="yuvj444p") for frame in frames]
    for number, picture in enumerate(pictures):
        picture.pts = number
    packets = [packet for picture in (*pictures, None) for packet in encoder.encode(picture)]
    decoder: Any = av.CodecContext.create("h264", "r")
    decoder.extradata = encoder.extradata
    decoded = [picture.to_ndarray(format="rgb24") for packet in (*packets, None) for picture in decoder.decode(packet)]
    return len(encoder.extradata) + sum(packet.size for packet in packets), np.stack(decoded)


def jpeg_header(file: bytes) -> bytes:
    """All up to the end of the start-of-scan marker, which images of one size and quality share."""
    marker = file.index(b"\xff\xda")
    return file[: marker + 2 + int.from_bytes(file[marker + 2 : marker + 4])]


def _stills(name: str, frames: Array, quality: int) -> tuple[int, Array]:
    """Without the headers that all the images share."""
    n_bytes, decoded = 0, []
    for frame in frames:
        file = io.BytesIO()
        Image.fromarray(frame).save(file, name, quality=quality, subsampling=0, method=6)
        n_bytes += len(file.getvalue()) - (len(jpeg_header(file.getvalue())) if name == "JPEG" else 30)
        decoded.append(np.asarray(Image.open(file)))
    return n_bytes, np.stack(decoded)
