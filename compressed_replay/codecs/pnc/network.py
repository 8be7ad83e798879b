"""The weights of an encoder or a decoder, and the forms in which they are run and saved."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ...arrays import Array, State
from ...checks import checked, require
from ...kernels.dense import LANES, Layers

_MAX_LAYERS = 8
_MAX_WEIGHT = 1e6  # Far beyond what training gives.
_CACHE_LINE = 64


@dataclass(frozen=True, eq=False)
class Network:
    """See ``kernels.dense``.

    :param weights: for each layer, float32 (inputs, outputs).
    :param biases: float32 (all hidden units,).
    """

    weights: list[Array]
    biases: Array

    @cached_property
    def layers(self) -> Layers:
        padded = [np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % LANES))) for matrix in self.weights]
        rows = np.concatenate([block for matrix in padded for block in np.hsplit(matrix, matrix.shape[1] // LANES)])
        widths = [len(self.weights[0]), *(matrix.shape[1] for matrix in self.weights)]
        return _aligned(rows), self.biases, np.array(widths, np.int64)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.weights, *self.layers))

    def state(self) -> State:
        return {"weights": self.weights, "biases": self.biases}

    @classmethod
    def from_state(cls, state: State, n_inputs: int, n_outputs: int) -> Self:
        require(2 <= len(state["weights"]) <= _MAX_LAYERS, "a network has an impossible number of layers")
        weights: list[Array] = []
        for matrix in state["weights"]:
            weights.append(checked(matrix, np.float32, weights[-1].shape[1] if weights else n_inputs, None))
        *hidden, last = (matrix.shape[1] for matrix in weights)
        require(
            last == n_outputs and all(width and width % LANES == 0 for width in hidden), "a layer has a wrong width"
        )
        biases = checked(state["biases"], np.float32, sum(hidden))
        require(all((np.abs(array) <= _MAX_WEIGHT).all() for array in (*weights, biases)), "a weight is out of range")
        return cls(weights, biases)


def _aligned(array: Array) -> Array:
    """A copy that starts at a cache line, so that no load of a row straddles two."""
    room = np.empty(array.nbytes + _CACHE_LINE, np.uint8)
    out = room[-room.ctypes.data % _CACHE_LINE :][: array.nbytes].view(array.dtype).reshape(array.shape)
    out[:] = array
    return out


def to_8_bits(matrix: Array) -> State:
    """int8 multiples of a step for each column."""
    steps = np.maximum(np.abs(matrix).max(axis=0) / 127, 1e-12).astype(np.float32)
    return {"multiples": np.rint(matrix / steps).astype(np.int8), "steps": steps}


def from_8_bits(state: State) -> Array:
    multiples = checked(state["multiples"], np.int8, None, None)
    steps = checked(state["steps"], np.float32, multiples.shape[1])
    require((np.abs(steps) <= _MAX_WEIGHT).all(), "a weight is out of range")
    return multiples * steps
