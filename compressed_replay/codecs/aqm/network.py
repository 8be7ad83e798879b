"""The networks in fixed point, so that every device gives the same pixels.

Inputs and weights are whole numbers of 8 bits, and no sum of their products reaches 2 ** 24. So a product of float32
matrices is exact, in whichever order a library adds, and even where it first rounds its inputs to TF32 or bfloat16.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ...arrays import Array, State
from ...checks import checked, require

ONE = 64  # What 1 in the float network is here.
MOST_INPUT = 255
BACKGROUND_MIDDLE = 128  # It is taken off the background that a network sees.
_MOST_WEIGHT, _MOST_SUM = 127, (1 << 24) - 1


class Layer(NamedTuple):
    weights: Any  # int8 (inputs, outputs). A convolution's inputs are those of 3x3 patches, row by row.
    biases: Any  # int16 (outputs,).
    shift: int  # Sums are divided by this power of two.

    @classmethod
    def rounded(cls, weights: Array, biases: Array) -> Self:
        """Of a layer of the float network."""
        sizes = np.abs(weights, dtype=np.float64) + 1e-6
        # Rounding makes no weight more than twice as large.
        room = min(_MOST_WEIGHT / sizes.max(), _MOST_SUM / (2 * MOST_INPUT * sizes.sum(axis=0).max()))
        shift = math.floor(math.log2(room))
        whole_biases = np.rint(biases * ONE).clip(-(1 << 14), 1 << 14).astype(np.int16)
        return cls(np.rint(weights * 2.0**shift).astype(np.int8), whole_biases, shift)

    def in_floats(self, xp: Any, device: Any) -> Layer:
        weights, biases = (xp.asarray(each, dtype=xp.float32, device=device) for each in self[:2])
        return Layer(weights, biases, self.shift)


def nbytes(layers: Sequence[Layer]) -> int:
    return sum(layer.weights.nbytes + layer.biases.nbytes for layer in layers)


def state_of(layers: Sequence[Layer]) -> list[State]:
    return [layer._asdict() for layer in layers]


def layers_from(states: list[State], n_values: int) -> list[Layer]:
    layers = []
    sizes = layer_sizes(n_values, len(states[0]["biases"]), len(states) - 2) if states else []
    for state, (n_inputs, n_outputs) in zip(states, sizes, strict=True):
        weights, shift = checked(state["weights"], np.int8, n_inputs, n_outputs), int(state["shift"])
        require(abs(shift) < 32, "a layer's scale is impossible")
        layers.append(Layer(weights, checked(state["biases"], np.int16, n_outputs), shift))
    return layers


def layer_sizes(n_values: int, n_channels: int, n_convolutions: int) -> list[tuple[int, int]]:
    """The inputs and outputs of each layer of an encoder or a decoder. Both see the background too."""
    return [(2 * n_values, n_channels), *[(9 * n_channels, n_channels)] * n_convolutions, (n_channels, n_values)]


def run(layers: Sequence[Layer], patches: Any, background: Any, xp: Any) -> Any:
    """What to add to some patches. All arrays are float32, and so are the layers'.

    :param xp: numpy or torch.
    """
    first, *convolutions, last = layers
    count, rows, columns, size = patches.shape
    sums = patches.clip(-MOST_INPUT, MOST_INPUT).reshape(-1, size) @ first.weights[:size]
    sums = sums.reshape(count, rows, columns, -1) + background.clip(-MOST_INPUT, MOST_INPUT) @ first.weights[size:]
    units = _finished(sums, first, xp)
    n_channels = units.shape[3]
    # With a border of zeros and all patches in one list, a neighbour lies a fixed number of places away.
    pitch, length = columns + 1, count * (rows + 1) * (columns + 1)
    flat = xp.zeros((length + 2 * pitch + 2, n_channels), dtype=xp.float32, device=patches.device)
    inner = flat[pitch + 1 :][:length].reshape(count, rows + 1, pitch, n_channels)[:, :rows, :columns]
    for layer in convolutions:
        inner[:] = units.clip(0, MOST_INPUT)
        triples = xp.concat([flat[:-2], flat[1:-1], flat[2:]], 1)
        above, level, below = layer.weights.reshape(3, 3 * n_channels, n_channels)
        sums = triples[:length] @ above
        sums += triples[pitch:][:length] @ level
        sums += triples[2 * pitch :] @ below
        units += _finished(sums, layer, xp).reshape(count, rows + 1, pitch, n_channels)[:, :rows, :columns]
    sums = units.clip(0, MOST_INPUT).reshape(-1, n_channels) @ last.weights
    return _finished(sums, last, xp).reshape(patches.shape)


def _finished(sums: Any, layer: Layer, xp: Any) -> Any:
    sums *= 2.0**-layer.shift
    xp.round(sums, out=sums)
    sums += layer.biases
    return sums
