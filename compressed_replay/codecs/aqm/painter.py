"""From codes to images, in whole numbers, so that every device gives the same."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ...arrays import Array, State
from ...checks import checked, require
from ...kernels.jit import helper, lean_kernel
from ...kernels.memory import (
    add_sixteen,
    clear_bytes,
    copy_bytes,
    load8,
    load16,
    load32,
    load64,
    narrow_sixteen,
    store32,
)
from ..images import MAX_VALUE
from ..patches import PatchGrid, split
from . import network, syntax
from .entropy import Codes


@dataclass(frozen=True)
class Painter:
    """A patch is the background, plus its words, plus what the network makes of those, plus its residual.

    :param words: (codebooks, words, values of a patch of the level).
    :param gain: what 1 in the network's fixed point is worth in an image: a power of two.
    :param steps: what 1 in a residual is worth, by its frame's head.
    """

    grid: PatchGrid
    level: int
    background: Any  # As patches.
    words: Any
    layers: list[network.Layer]
    gain: int
    steps: Any
    xp: Any = np  # Or torch, if the arrays are tensors.

    @property
    def nbytes(self) -> int:
        arrays = self.background, self.words, self.steps
        return sum(array.nbytes for array in arrays) + network.nbytes(self.layers)

    def on_device(self, torch: Any, device: Any) -> Self:
        arrays = {name: torch.asarray(getattr(self, name), device=device) for name in ("background", "words", "steps")}
        return replace(self, layers=[layer.in_floats(torch, device) for layer in self.layers], xp=torch, **arrays)

    def correction(self, layers: list[network.Layer], patches: Any) -> Any:
        """What a network adds to patches that are less the background, as float32."""
        xp, background = self.xp, self.xp.asarray(self.background, dtype=self.xp.float32)
        inputs = xp.asarray(patches, dtype=xp.float32)
        if self.gain != 1:
            inputs, background = xp.round(inputs / self.gain), xp.round(background / self.gain)
        if xp is np:
            layers = [layer.in_floats(np, "cpu") for layer in layers]
        return network.run(layers, inputs, background - network.BACKGROUND_MIDDLE, xp) * self.gain

    def predict(self, words: Any) -> Any:
        """The patches without their residuals."""
        sums = sum(book[words[..., number]] for number, book in enumerate(self.words))
        patches = split(sums, self.level, *self.grid.shape[:2])
        if self.layers:
            correction = self.correction(self.layers, patches).clip(-self._most, self._most)
            patches = patches + self.xp.asarray(correction, dtype=patches.dtype)
        return self._held(patches + self.background)

    def corrected(self, predicted: Any, codes: Codes) -> Any:
        """Images of the predicted patches with their residuals, which are zeros where they are not marked."""
        steps = self.steps[codes.heads.clip(0, len(self.steps) - 1)]
        patches = self._held(predicted + codes.residual * steps[:, None, None, None])
        patches *= (codes.heads != syntax.BLANK)[:, None, None, None]
        return self.grid.join(self.xp.asarray(patches, dtype=self.background.dtype))

    @property
    def _most(self) -> int:
        return 255 if self.grid.geometry.dtype == np.uint8 else MAX_VALUE

    def _held(self, patches: Any) -> Any:
        return patches.clip(0, 255) if self.grid.geometry.dtype == np.uint8 else patches

    def frames(self, codes: Codes) -> Array:
        """uint8 (n, frame bytes), on the CPU."""
        geometry = self.grid.geometry
        if self.layers or geometry.dtype != np.uint8 or self.grid.side % 4:
            codes.residual[~codes.marks] = 0
            images = self.corrected(self.predict(codes.words), codes)
            return geometry.frames(images)
        (_, height, width), size = geometry.image_shape, self.grid.shape[2]
        padded = np.empty((len(codes.heads), *self._bare.shape), np.uint8)
        scratch = np.empty(size, np.int16), np.empty(size, np.uint8)
        _paint(codes, self._bare, self.background, self.words, self.steps, self.level - 1, self._fours, scratch, padded)
        return padded[:, :, :height, :width].reshape(len(padded), -1)

    @cached_property
    def _bare(self) -> Array:
        return np.ascontiguousarray(self.grid.join(self.background[None], cropped=False)[0])

    @cached_property
    def _fours(self) -> Array:
        """Where each four values of the first patch lie in a padded image."""
        planes, height, width = self._bare.shape
        return (
            np.arange(self._bare.size)
            .reshape(planes, height, width)[:, : self.grid.side, : width // self.grid.shape[1] : 4]
            .flatten()
        )

    def state(self) -> State:
        arrays = {"background": self.background, "words": self.words, "steps": self.steps}
        return {"level": self.level, "gain": self.gain, "layers": network.state_of(self.layers), **arrays}

    @classmethod
    def from_state(cls, grid: PatchGrid, level: int, state: State) -> Self:
        geometry, gain = grid.geometry, int(state["gain"])
        words = checked(state["words"], geometry.signed_dtype, None, None, grid.shape[2] * 4 ** (level - 1))
        steps = checked(state["steps"], geometry.signed_dtype, None)
        require(
            words.size and words.shape[1] <= 4096 and len(steps) and 0 < gain <= MAX_VALUE, "a decoder is impossible"
        )
        background = checked(state["background"], geometry.image_dtype, *grid.shape)
        return cls(grid, level, background, words, network.layers_from(state["layers"], grid.shape[2]), gain, steps)


@helper
def _paint_patch(codes: Codes, words: Array, at: tuple[int, int, int], shift: int, sums: Array) -> bool:
    """Put the sum of a patch's words in ``sums``. Return whether it has any."""
    (frame, row, column), size, mask, any_word = at, len(sums), (1 << shift) - 1, False
    part = ((row & mask) << shift | column & mask) * size
    strides = codes.words.strides
    first = frame * strides[0] + (row >> shift) * strides[1] + (column >> shift) * strides[2]
    for book in range(len(words)):
        word = load16(codes.words, first + 2 * book)
        if word:
            start = (book * words.shape[1] + word) * words.shape[2] + part
            for i in range(0, size, 16):
                add_sixteen(sums, i, words, start + i, 1, any_word)
            any_word = True
    return any_word


@lean_kernel
def _paint(
    codes: Codes,
    bare: Array,
    background: Array,
    words: Array,
    steps: Array,
    shift: int,
    fours: Array,
    scratch: tuple[Array, Array],
    out: Array,
) -> None:
    """``predict`` and ``corrected`` in one pass, for a table of uint8 patches. It passes over the bare ones."""
    (n_rows, n_columns, size), (sums, pixels) = background.shape, scratch
    row_pitch, run = bare.shape[1] // n_rows * bare.shape[2], bare.shape[2] // n_columns
    for frame in range(len(out)):
        if codes.heads[frame] == syntax.BLANK:
            clear_bytes(out, frame * bare.size, bare.size)
            continue
        copy_bytes(out, frame * bare.size, bare, 0, bare.size)
        step = steps[min(codes.heads[frame], len(steps) - 1)]
        for row in range(n_rows):
            for column in range(n_columns):
                at, marked = (
                    (row * n_columns + column) * size,
                    load8(codes.marks, (frame * n_rows + row) * n_columns + column),
                )
                if _paint_patch(codes, words, (frame, row, column), shift, sums):
                    for i in range(0, size, 16):
                        narrow_sixteen(pixels, i, background, at + i, sums, i)
                elif marked:
                    copy_bytes(pixels, 0, background, at, size)
                else:
                    continue
                for i in range(0, size if marked else 0, 16):
                    add_sixteen(sums, i, codes.residual, frame * background.size + at + i, step, False)
                    narrow_sixteen(pixels, i, pixels, i, sums, i)
                corner = frame * bare.size + row * row_pitch + column * run
                for i in range(len(fours)):
                    store32(out, corner + load64(fours, 8 * i), load32(pixels, 4 * i))
