"""Adam in the eigenbasis of each matrix's gradients (SOAP: Vyas et al., 2024).

On networks this small the rotations cost little, and a fit needs far fewer steps than with plain Adam.
"""

import math

import torch
from torch import Tensor

_MEAN_DECAY, _SQUARE_DECAY = 0.9, 0.99
_BASIS_STEPS = 40


class Optimiser:
    """Updates one tensor in place. For a vector, this is Adam."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._n_steps = tensor, 0
        self._mean, self._square = torch.zeros_like(tensor), torch.zeros_like(tensor)
        self._products = {axis: tensor.new_zeros(n, n) for axis, n in enumerate(tensor.shape) if tensor.ndim == 2}
        self._bases: dict[int, Tensor] = {}

    def _rotate(self, matrix: Tensor, back: bool = False) -> Tensor:
        for axis, basis in self._bases.items():
            basis = basis.T if back else basis
            matrix = matrix @ basis if axis else basis.T @ matrix
        return matrix

    def _renew_bases(self) -> None:
        for axis, product in self._products.items():
            basis = torch.linalg.eigh(product.double())[1].float()
            if axis in self._bases:
                overlap = (self._bases[axis].T @ basis).square()
                self._square = self._square @ overlap if axis else overlap.T @ self._square
            self._bases[axis] = basis

    def step(self, gradient: Tensor, rate: float) -> None:
        for axis, product in self._products.items():
            rows = gradient.T if axis else gradient
            product.addmm_(rows, rows.T, beta=_SQUARE_DECAY)
        if self._n_steps % _BASIS_STEPS == 0 or self._n_steps in (4, 16):
            self._renew_bases()
        self._n_steps += 1
        self._mean.lerp_(gradient, 1 - _MEAN_DECAY)
        self._square.lerp_(self._rotate(gradient).square(), 1 - _SQUARE_DECAY)
        direction = self._rotate(self._rotate(self._mean) / self._square.sqrt().add_(1e-8), back=True)
        rate *= math.sqrt(1 - _SQUARE_DECAY**self._n_steps) / (1 - _MEAN_DECAY**self._n_steps)
        self.tensor.detach().sub_(direction, alpha=rate)
