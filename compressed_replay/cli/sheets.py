"""A contact sheet: captioned frames in one PNG file."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from ..arrays import Array

_MARK = "compressed-replay sheet of"  # The key of a PNG text entry, whose value is the source's name.
_WIDTH, _LEAST_SIDE, _CAPTION_HEIGHT, _GAP = 1440, 64, 14, 2  # In pixels.


class Cell(NamedTuple):
    caption: str
    frames: list[Array]  # Each (height, width) or (height, width, 3), of any dtype. All cells have the same shapes.


def write(cells: list[Cell], target: Path, source: Path, overwrite: bool) -> None:
    """Unless told to overwrite, replace no file but an earlier sheet of ``source``."""
    if target.suffix.lower() != ".png":
        raise ValueError(f"The sheet is a PNG file, so its name must end in .png, which {target} does not.")
    if target.exists() and target.samefile(source):
        raise FileExistsError(f"{target} is the file being inspected. Choose another --sheet.")
    if target.exists() and not overwrite and _source_of(target) != source.name:
        raise FileExistsError(f"{target} exists and is not a sheet of {source.name}. Use --sheet or --overwrite.")
    mark, encoded = PngImagePlugin.PngInfo(), io.BytesIO()
    mark.add_text(_MARK, source.name)
    _drawn(cells).save(encoded, "PNG", pnginfo=mark)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(encoded.getvalue())


def _source_of(path: Path) -> str | None:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get(_MARK)
    except OSError, Image.DecompressionBombError:
        return None


def _drawn(cells: list[Cell]) -> Image.Image:
    by_position = [_pictures(np.stack(frames)) for frames in zip(*(cell.frames for cell in cells), strict=True)]
    lefts = np.cumsum([0, *(pictures[0].width + _GAP for pictures in by_position)]).tolist()
    font = ImageFont.load_default()
    width = max(lefts[-1], *(int(font.getlength(cell.caption)) for cell in cells)) + 4 * _GAP
    height = max(pictures[0].height for pictures in by_position) + _CAPTION_HEIGHT + 4 * _GAP
    n_columns = min(max(_WIDTH // width, 1), len(cells))
    sheet = Image.new("RGB", (n_columns * width, -(-len(cells) // n_columns) * height), "white")
    for i, cell in enumerate(cells):
        x, y = i % n_columns * width + 2 * _GAP, i // n_columns * height + 2 * _GAP
        ImageDraw.Draw(sheet).text((x, y), cell.caption, "black", font)
        for left, pictures in zip(lefts, by_position, strict=False):
            sheet.paste(pictures[i], (x + left, y + _CAPTION_HEIGHT))
    return sheet


def _pictures(frames: Array) -> list[Image.Image]:
    """Small frames are enlarged. Any but uint8 ones are stretched to the range that they span together."""
    if frames.dtype != np.uint8:
        values = frames.astype(np.float64)
        finite = values[np.isfinite(values)]
        low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
        frames = np.nan_to_num(255 * (values - low) / (high - low or 1)).clip(0, 255).round().astype(np.uint8)
    zoom = -(-_LEAST_SIDE // max(frames.shape[1:3]))
    return [Image.fromarray(frame) for frame in frames.repeat(zoom, 1).repeat(zoom, 2)]
