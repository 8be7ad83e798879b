"""A stack of VQ-VAEs on patches.

    pixels of a patch -> encoder 1 -> words 1 -> decoder 1 -> pixels
    2x2 of words 1    -> encoder 2 -> words 2 -> decoder 2 -> 2x2 of words 1 -> decoder 1 -> pixels

No gradient passes between levels. A decoder sees one word, and the outputs of a level's codebooks
add up, so running each word through the decoders once gives a table that replaces them.
"""

import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...arrays import Array, State
from ...checks import checked
from .config import Config

_HIDDEN = 32
_MAX_LATENT = 32
_COMMITMENT = 0.25
_LEARNING_RATE = 1e-3
_DECAY = 0.95  # Of the codebooks' moving averages.
_DEAD_USE = 0.02  # A word chosen less often than this in a batch is started again.


def _network_shapes(n_books: int, n_in: int, n_out: int) -> list[tuple[int, int, int]]:
    """For each codebook, a linear map beside a network with one hidden layer."""
    return [(n_books, n_in, n_out), (n_books, n_in, _HIDDEN), (n_books, 1, _HIDDEN), (n_books, _HIDDEN, n_out)]


def _apply(weights: list[Tensor], inputs: Tensor) -> Tensor:
    linear, first, bias, second = weights
    return torch.baddbmm(torch.bmm(inputs, linear), torch.baddbmm(bias, inputs, first).relu_(), second)


class Model:
    """Inputs are float32 (n, pixels): patches of the top level in *nested* order, in which each
    quarter of a patch is contiguous, and so on down to the patches of level 1.

    Tensors between the levels are (codebooks, n, numbers). All randomness comes from ``rng``.
    """

    def __init__(self, config: Config, n_pixels: int, rng: np.random.Generator) -> None:
        """:param n_pixels: of a patch of level 1."""
        self.config, self.n_pixels, self._rng = config, n_pixels, rng
        books = config.codebooks
        self._latent = latent = max(min(n_pixels, _MAX_LATENT * books) // books, 1)
        self._shapes: list[tuple[int, int, int]] = []
        initial = []
        for level in range(config.levels):
            n_in = 4 * latent if level else n_pixels
            shapes = _network_shapes(books, n_in, latent) + _network_shapes(books, latent, n_in)
            weights: list[Array] = [np.zeros(shape, np.float32) for shape in shapes]
            # Each module starts as a projection and its inverse, so its first words are already of use.
            basis = np.linalg.qr(rng.normal(size=(n_in, max(books * latent, 1))))[0] if level == 0 else None
            for book in range(books):
                columns = np.linalg.qr(rng.normal(size=(n_in, latent)))[0] if basis is None else basis
                weights[0][book] = columns.take(range(book * latent, (book + 1) * latent), axis=1, mode="wrap")
            weights[4] = weights[0].transpose(0, 2, 1)
            for hidden in (1, 5):
                weights[hidden] = rng.normal(size=shapes[hidden]) / math.sqrt(shapes[hidden][1])
            self._shapes += shapes
            initial += [weight.ravel() for weight in weights]
        self._tensors = {
            "weights": torch.tensor(np.concatenate(initial), dtype=torch.float32, device="cpu"),
            "words": torch.zeros(config.levels, books, config.words, latent, dtype=torch.float32, device="cpu"),
            "use": torch.zeros(config.levels, books, config.words, dtype=torch.float32, device="cpu"),
        }
        self._tensors.update({name: torch.zeros_like(self._tensors["weights"]) for name in ("mean", "square")})
        self.n_updates = 0
        self.frozen = [False] * config.levels

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def to(self, device: torch.device | str) -> None:
        self._tensors = {name: tensor.to(device) for name, tensor in self._tensors.items()}

    def _networks(self, weights: Tensor) -> list[list[Tensor]]:
        """Encoder 1, decoder 1, encoder 2, ..."""
        parts = weights.split([math.prod(shape) for shape in self._shapes])
        shaped = [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]
        return [shaped[start : start + 4] for start in range(0, len(shaped), 4)]

    def _inputs(self, patches: Array) -> Tensor:
        pixels = torch.from_numpy(patches).to(self._tensors["weights"].device)
        return pixels.reshape(1, -1, self.n_pixels).expand(self.config.codebooks, -1, -1)

    def _nearest(self, level: int, latents: Tensor) -> tuple[Tensor, Tensor]:
        words = self._tensors["words"][level]
        distances = torch.baddbmm(words.square().sum(2)[:, None], latents, words.transpose(1, 2), alpha=-2)
        # On a CPU numpy finds the least several times faster.
        indices = torch.from_numpy(distances.numpy().argmin(2)) if distances.is_cpu else distances.argmin(2)
        return indices, words.gather(1, indices[..., None].expand_as(latents))

    def _to_pixels(self, networks: list[list[Tensor]], level: int, words: Tensor) -> Tensor:
        """Each codebook's share of the pixels: (codebooks, patches of level 1, pixels)."""
        for upper in range(level, 0, -1):
            words = _apply(networks[2 * upper + 1], words).reshape(len(words), -1, self._latent)
        return _apply(networks[1], words)

    def encode(self, patches: Array) -> list[Array]:
        """For each level, the words of all its patches, (n, codebooks)."""
        networks, inputs, found = self._networks(self._tensors["weights"]), self._inputs(patches), []
        for level in range(self.config.levels):
            indices, words = self._nearest(level, _apply(networks[2 * level], inputs))
            found.append(indices.T.cpu().numpy())
            if level + 1 < self.config.levels:
                inputs = words.reshape(len(words), -1, 4 * self._latent)
        return found

    def tables(self) -> list[Array]:
        """For each level, what each word paints: (codebooks, words, pixels in nested order)."""
        networks = self._networks(self._tensors["weights"])
        return [
            self._to_pixels(networks, level, words).reshape(*words.shape[:2], -1).cpu().numpy()
            for level, words in enumerate(self._tensors["words"])
        ]

    def update(self, patches: Array) -> Array:
        """One step of learning. Return each level's squared error on each patch before it, (levels, n)."""
        weights = self._tensors["weights"].detach().requires_grad_()
        networks, inputs = self._networks(weights), self._inputs(patches)
        pixels, loss, errors = inputs[0], weights.new_zeros(()), []
        for level in range(self.config.levels):
            latents = _apply(networks[2 * level], inputs)
            indices, words = self._nearest(level, latents.detach())
            passed = latents + (words - latents).detach()  # The straight-through estimator.
            isolated = level > 0 and not self.config.joint
            with torch.set_grad_enabled(not isolated):
                error = (self._to_pixels(networks, level, passed).sum(0) - pixels).square().reshape(len(patches), -1)
            own_error = (_apply(networks[2 * level + 1], passed) - inputs).square() if isolated else error
            loss = loss + own_error.mean() + _COMMITMENT * (latents - words).square().mean()
            errors.append(error.detach().mean(1))
            if not self.frozen[level]:
                self._move_words(level, latents.detach(), indices, words)
            if level + 1 < self.config.levels:
                inputs = (passed if self.config.joint else words).reshape(len(words), -1, 4 * self._latent)
        self._adam(torch.autograd.grad(loss, weights)[0])
        return torch.stack(errors).cpu().numpy()

    def _adam(self, gradient: Tensor) -> None:
        self.n_updates += 1
        gradient = gradient.nan_to_num_(0.0).clamp_(-1, 1)
        mean, square = (
            self._tensors["mean"].lerp_(gradient, 0.1),
            self._tensors["square"].lerp_(gradient.square(), 0.01),
        )
        rate = _LEARNING_RATE * math.sqrt(1 - 0.99**self.n_updates) / (1 - 0.9**self.n_updates)
        self._tensors["weights"].addcdiv_(mean, square.sqrt() + 1e-8, value=-rate)

    def _move_words(self, level: int, latents: Tensor, indices: Tensor, chosen: Tensor) -> None:
        """Move each word to the running mean of its latents, and dead words to latents that were served badly."""
        all_words, all_use = self._tensors["words"][level], self._tensors["use"][level]
        for book, (words, use) in enumerate(zip(all_words, all_use, strict=True)):
            misses = latents[book] - chosen[book]
            use.mul_(_DECAY).add_(torch.bincount(indices[book], minlength=len(use)), alpha=1 - _DECAY)
            pull = torch.zeros_like(words).index_add_(0, indices[book], misses)
            words.addcdiv_(pull, use[:, None].clamp_min(1e-6), value=1 - _DECAY)
            dead = (use < _DEAD_USE).nonzero()[: latents.shape[1], 0]
            if len(dead):
                # The largest of (weight / exponential noise) are a weighted sample without replacement.
                noise = torch.from_numpy(self._rng.standard_exponential(len(misses), np.float32)).to(words.device)
                words[dead] = latents[book][(misses.square().sum(1) / (noise + 1e-12)).topk(len(dead)).indices]
                use[dead] = 4 * _DEAD_USE

    def state(self) -> State:
        arrays = {name: tensor.cpu().numpy() for name, tensor in self._tensors.items()}
        return {"n_updates": self.n_updates, "frozen": self.frozen, **arrays}

    def restore(self, state: State) -> None:
        self.n_updates = max(int(state["n_updates"]), 0)
        self.frozen = [bool(state["frozen"][level]) for level in range(self.config.levels)]
        self._tensors = {
            name: torch.from_numpy(checked(state[name], np.float32, *tensor.shape))
            for name, tensor in self._tensors.items()
        }


def nested_order(patch_shape: tuple[int, int, int], n_halvings: int) -> Array:
    """Which pixel of a (planes, rows, columns) patch comes at each place of the nested order."""
    parts: list[Any] = [np.arange(math.prod(patch_shape)).reshape(patch_shape)]
    for _ in range(n_halvings):
        halves = itertools.chain.from_iterable(np.split(part, 2, axis=1) for part in parts)
        parts = [quarter for half in halves for quarter in np.split(half, 2, axis=2)]
    return np.concatenate([part.ravel() for part in parts])
