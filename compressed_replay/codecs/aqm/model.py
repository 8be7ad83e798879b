"""The convolutional VQ-VAE, in floats, as it is trained.

    patches -> encoder -> latents -> words of level 1 -> decoder -> patches
                          2x2 of them -> words of level 2 -> the same decoder

Each network adds a correction to its input, and starts from none. So latents and words are patches of pixels, a
distance between them is an error, and a decoder without a network is a table of words. The upper levels learn only
codebooks, as the paper's Appendix B.2 allows.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ...arrays import Array, State
from ...checks import checked, require
from ..patches import merged, split
from . import network
from .codebooks import Codebooks
from .sizes import Size

_COMMITMENT = 1.0  # With less, the encoder inflates its latents, since their bits are not in its loss.
# Adam moves all weights alike. Without these gains, its steps would be larger than the corrections to be learned.
_OUTPUT_GAIN, _BACKGROUND_GAIN = 1 / 16, 1 / 4
_LEARNING_RATE = 6e-3
_HALVING_UPDATES = 600  # The learning rate falls as one over the root of the updates, and has halved after so many.
_UPPER_EVERY = 4  # Updates for each one of the upper levels.


class Model:
    """Patches are float32 (n, rows, columns, values), less the background. All randomness comes from ``rng``.

    :param conv: whether the decoder has a network.
    """

    def __init__(self, size: Size, n_levels: int, n_values: int, conv: bool, rng: np.random.Generator) -> None:
        self.size, self.conv, self._rng, self.n_updates = size, conv, rng, 0
        self.levels = [Codebooks.empty(*shape) for shape in size.word_shapes(n_levels, n_values)]
        self._layer_sizes = size.layer_sizes(n_values, conv)
        initial = []
        for sizes in self._layer_sizes:
            for number, (n_inputs, n_outputs) in enumerate(sizes, 1):
                spread = 1 / math.sqrt(n_inputs) if number < len(sizes) else 0.0
                initial += [rng.normal(0, spread, n_inputs * n_outputs), np.zeros(n_outputs)]
        weights = torch.tensor(np.concatenate(initial), dtype=torch.float32, device="cpu")
        self._tensors = {"weights": weights, "mean": torch.zeros_like(weights), "square": torch.zeros_like(weights)}

    @property
    def nbytes(self) -> int:
        arrays: list[Tensor | Array] = [*self._tensors.values(), *(array for level in self.levels for array in level)]
        return sum(array.nbytes for array in arrays)

    def to(self, device: torch.device | str) -> None:
        self._tensors = {name: tensor.to(device) for name, tensor in self._tensors.items()}

    def _networks(self, flat: Tensor) -> list[list[tuple[Tensor, Tensor]]]:
        """The weights and biases of the encoder's layers, and then of the decoder's."""
        lengths = [length for sizes in self._layer_sizes for n_in, n_out in sizes for length in (n_in * n_out, n_out)]
        parts = iter(flat.split(lengths))
        networks = [[(next(parts).view(size), next(parts)) for size in sizes] for sizes in self._layer_sizes]
        for layers in networks:
            (first, first_biases), (last, last_biases) = layers[0], layers[-1]
            of_patches, of_background = first.chunk(2)
            layers[0] = torch.cat([of_patches, _BACKGROUND_GAIN * of_background]), first_biases
            layers[-1] = _OUTPUT_GAIN * last, _OUTPUT_GAIN * last_biases
        return networks

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._tensors["weights"].device)

    def rounded_networks(self) -> tuple[list[network.Layer], list[network.Layer]]:
        """The encoder and the decoder in fixed point. A table has no layers."""
        encoder, *decoder = (
            [network.Layer.rounded(weights.numpy(), biases.numpy()) for weights, biases in layers]
            for layers in self._networks(self._tensors["weights"].cpu())
        )
        return encoder, decoder[0] if decoder else []

    def update(self, patches: Array, background: Array, price: float, frozen: bool, joint: bool) -> tuple[Array, Array]:
        """One step of learning. Return each frame's squared error and bits for a value, at level 1 before it.

        :param frozen: whether the words stay as they are.
        :param joint: whether the upper levels' errors train the networks too.
        """
        weights = self._tensors["weights"].detach().requires_grad_()
        encoder, *decoder = self._networks(weights)
        wanted, known = self._tensor(patches), self._tensor(background)
        latents = _corrected(encoder, wanted, known)
        plain, loss, errors = latents.detach().cpu().numpy(), weights.new_zeros(()), []
        n_levels = len(self.levels) if self.n_updates % _UPPER_EVERY == 0 else 1
        for level, books in enumerate(self.levels[:n_levels], 1):
            own = merged(plain, level)
            choice = books.choose(own, price)
            if level == 1:
                bits = books.bits[np.arange(len(books.words)), choice.words].sum(axis=(1, 2, 3)) / plain[0].size
            if not frozen:
                books.learn(choice, self._rng)
            if level == 1 or joint:
                misses = self._tensor(split(choice.left[-1].reshape(own.shape), level, *plain.shape[1:3]))
                painted = latents - misses  # The words, with the gradient of the latents.
                rebuilt = _corrected(decoder[0], painted, known) if decoder else painted
                errors.append((rebuilt - wanted).square().mean((1, 2, 3)))
                loss = loss + errors[-1].mean() + _COMMITMENT * (latents - painted.detach()).square().mean()
        self._adam(torch.autograd.grad(loss, weights)[0])
        return errors[0].detach().cpu().numpy(), bits

    def _adam(self, gradient: Tensor) -> None:
        self.n_updates += 1
        gradient = gradient.nan_to_num_(0.0).clamp_(-1, 1)
        mean = self._tensors["mean"].lerp_(gradient, 0.1)
        square = self._tensors["square"].lerp_(gradient.square(), 0.01)
        rate = _LEARNING_RATE / math.sqrt(1 + 3 * self.n_updates / _HALVING_UPDATES)
        rate *= math.sqrt(1 - 0.99**self.n_updates) / (1 - 0.9**self.n_updates)
        self._tensors["weights"].addcdiv_(mean, square.sqrt() + 1e-9, value=-rate)

    def state(self) -> State:
        arrays = {name: tensor.cpu().numpy() for name, tensor in self._tensors.items()}
        return {"n_updates": self.n_updates, "levels": [level._asdict() for level in self.levels], **arrays}

    def restore(self, state: State) -> None:
        self.n_updates = max(int(state["n_updates"]), 0)
        self.levels = [own.restored(saved) for own, saved in zip(self.levels, state["levels"], strict=True)]
        arrays = {name: checked(state[name], np.float32, *tensor.shape) for name, tensor in self._tensors.items()}
        require(all(np.isfinite(array).all() for array in arrays.values()), "a weight is not a number")
        self._tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}


def _corrected(layers: list[tuple[Tensor, Tensor]], patches: Tensor, background: Tensor) -> Tensor:
    """``network.run`` in floats, added to its input."""
    (first, first_biases), *convolutions, (last, last_biases) = layers
    size, most = patches.shape[3], network.MOST_INPUT / network.ONE
    units = patches @ first[:size] + (background @ first[size:] + first_biases)
    for weights, biases in convolutions:
        filters = weights.view(3, 3, len(biases), len(biases)).permute(3, 2, 0, 1)
        inputs = torch.nn.functional.hardtanh(units, 0, most).permute(0, 3, 1, 2)
        units = units + torch.nn.functional.conv2d(inputs, filters, biases, padding=1).permute(0, 2, 3, 1)
    return patches + torch.nn.functional.linear(torch.nn.functional.hardtanh(units, 0, most), last.T, last_biases)
