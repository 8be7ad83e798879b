"""The frozen model whose outputs stage 2 preserves."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...arrays import Array
from .footage import Footage
from .grid import Grid

_SAMPLE_STACKS = 256
_BATCH_STACKS = 32
_SHARPNESS = 1.0


class Teacher:
    """A model's opinions of stacks of the footage's frames.

    A module is copied, so that its owner may go on training it and never sees its mode or statistics change.
    """

    def __init__(
        self, model: Callable[[Tensor], Tensor], footage: Footage, history: int | None, temperature: float | None
    ) -> None:
        if not callable(model):
            raise TypeError(
                f"The teacher must be a torch module or a function, such as model.q_net, not {type(model).__name__}."
            )
        self._footage, self._device, self._dtype = footage, torch.device("cpu"), torch.float32
        if isinstance(model, torch.nn.Module):
            model = copy.deepcopy(model).eval().requires_grad_(False)
            for weight in model.parameters():
                self._device, self._dtype = weight.device, weight.dtype if weight.is_floating_point() else self._dtype
        self._model = model
        self.history, self._arrange = _input_layout(footage.grid, getattr(model, "observation_space", None), history)
        starts = footage.window_starts(self.history)
        if not len(starts):
            raise ValueError(
                f"The teacher looks at {self.history} frames, but the longest run has {footage.run_lengths.max()}."
            )
        self._known: dict[int, Tensor] = {}
        self._check_gradient(starts[:1])
        sample = starts[:: -(-len(starts) // _SAMPLE_STACKS)]
        outputs = torch.cat(
            [self._on_originals(part) for part in np.array_split(sample, -(-len(sample) // _BATCH_STACKS))]
        )
        self.temperature = temperature or float(outputs.std(dim=1).mean()) / _SHARPNESS or 1.0

    def _outputs(self, stacks: Tensor) -> Tensor:
        """:param stacks: (n, history, frame bytes)."""
        outputs = self._model(self._arrange(stacks).to(self._device, self._dtype))
        if not (
            isinstance(outputs, Tensor) and outputs.ndim == 2 and len(outputs) == len(stacks) and outputs.shape[1] > 1
        ):
            got = f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
            raise ValueError(f"The teacher must give a tensor of logits or Q-values, (batch, 2 or more), not {got}.")
        if not outputs.isfinite().all():
            raise ValueError("The teacher's outputs are not finite.")
        return outputs.to("cpu", torch.float32)

    def _originals(self, starts: Array) -> Tensor:
        return torch.from_numpy(self._footage.frames[starts[:, None] + np.arange(self.history)]).float()

    def _check_gradient(self, starts: Array) -> None:
        stacks = self._originals(starts).requires_grad_()
        outputs = self._outputs(stacks)
        if not outputs.requires_grad or torch.autograd.grad(outputs.sum(), stacks, allow_unused=True)[0] is None:
            raise ValueError("The teacher must be differentiable in its input: it may not detach it or use no_grad.")

    def _on_originals(self, starts: Array) -> Tensor:
        new = sorted(set(starts.tolist()) - self._known.keys())
        if new:
            with torch.no_grad():
                self._known.update(zip(new, self._outputs(self._originals(np.array(new))), strict=True))
        return torch.stack([self._known[start] for start in starts.tolist()])

    def divergence(self, stacks: Tensor, starts: Array) -> Tensor:
        """For each stack, the cross-entropy with the outputs on the original at ``starts``, less its least value."""
        wanted = (self._on_originals(starts) / self.temperature).log_softmax(dim=1)
        return (wanted.exp() * (wanted - (self._outputs(stacks) / self.temperature).log_softmax(dim=1))).sum(dim=1)


def _input_layout(grid: Grid, space: Any, history: int | None) -> tuple[int, Callable[[Tensor], Tensor]]:
    """How many frames a teacher looks at, and how (n, history, frame bytes) becomes its input."""
    if space is None:
        shape = (history, *grid.frame_shape) if history else grid.frame_shape
        return history or 1, lambda stacks: stacks.reshape(-1, *shape)
    shape, (planes, height, width, colours) = tuple(getattr(space, "shape", None) or ()), grid.planes
    depth = history or math.prod(shape) // grid.frame_bytes
    channels, sides = depth * planes * colours, [length for length in shape if length > 1]
    # Orders of (n, history, planes, height, width, colours): channels first, as they are, and channels last.
    orders = {
        (0, 1, 2, 5, 3, 4): (channels, height, width),
        (0, 1, 2, 3, 4, 5): (depth, *grid.frame_shape),
        (0, 3, 4, 1, 2, 5): (height, width, channels),
    }
    fitting = [order for order, lengths in orders.items() if sides == [length for length in lengths if length > 1]]
    if depth and fitting:
        return depth, lambda stacks: stacks.reshape(-1, depth, *grid.planes).permute(fitting[0]).reshape(-1, *shape)
    raise ValueError(
        f"The teacher's observations, {space}, are not {history or 'some'} frames of shape {grid.frame_shape}. "
        "Wrap it in a function that takes (batch, history, *frame shape), and give history."
    )
