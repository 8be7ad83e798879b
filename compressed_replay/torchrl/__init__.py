"""A storage for TorchRL's replay buffers. ``docs/torchrl.md`` is its manual."""

import importlib.util

if importlib.util.find_spec("torchrl") is None:
    raise ModuleNotFoundError('This needs TorchRL: pip install "compressed-replay[torchrl]".', name="torchrl")

from .storage import CompressedStorage

__all__ = ["CompressedStorage"]
