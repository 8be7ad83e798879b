"""Probing what a torch network makes of the frames, in place of their pixels."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from stable_baselines3 import DQN
from torch import nn

from probes.cache import Arrays, digest
from probes.features import Features, Rows
from probes.recording import Recording

BATCH = 64
RANDOM_CNN_FEATURES = 256


@dataclass(frozen=True)
class Encoder:
    """The flattened output of a frozen module, which is run in evaluation mode on the device that it is on.

    :param module: takes float32 frames, (batch, history, height, width).
    :param history: frames in an input, oldest first. Those from before the episode are black, as in SB3's stacks.
    :param white: the value that the module expects of a white pixel.
    """

    name: str
    module: nn.Module
    history: int = 1
    white: float = 1.0

    def __post_init__(self) -> None:
        if self.history < 1:
            raise ValueError(f"history must be at least 1, but is {self.history}.")

    def key(self, recording: Recording) -> object:
        # Weights do not show a change to the code that uses them; outputs do.
        outputs = self.encode(recording, np.linspace(0, len(recording.frames) - 1, BATCH).astype(np.int64))
        tensors = (*self.module.parameters(), *self.module.buffers())
        return [self.history, digest(outputs, *(tensor.detach().cpu().double().numpy() for tensor in tensors))]

    def fit(self, recording: Recording, rows: Rows) -> Arrays:
        return {"copies": np.ones(self.encode(recording, rows[:1]).shape[1] + 1, np.int64)}

    def features(self, fitted: Arrays, recording: Recording, rows: Rows) -> Features:
        return Features.from_dense(self.encode(recording, rows))

    def encode(self, recording: Recording, rows: Rows) -> NDArray[np.float32]:
        """The module's outputs for these rows, (len(rows), features)."""
        modes = [(module, module.training) for module in self.module.modules()]
        self.module.eval()
        try:
            batches = [self._run(recording, rows[start : start + BATCH]) for start in range(0, len(rows), BATCH)]
        finally:
            for module, training in modes:
                module.training = training
        outputs = np.concatenate(batches)
        if not np.isfinite(outputs).all():
            raise ValueError(f"Encoder {self.name!r} returned values that are not finite.")
        return outputs

    @torch.no_grad()
    def _run(self, recording: Recording, rows: Rows) -> NDArray[np.float32]:
        past = rows[:, None] + np.arange(1 - self.history, 1)
        stacks = recording.frames[past.clip(0)]
        stacks[(past < 0) | (recording.episodes[past.clip(0)] != recording.episodes[rows, None])] = 0
        device = next(self.module.parameters(), torch.empty(0)).device
        outputs = self.module(torch.from_numpy(stacks).to(device) * (self.white / 255))
        return outputs.reshape(len(rows), -1).float().cpu().numpy()


def random_cnn(shape: tuple[int, int], seed: int = 0) -> Encoder:
    """An untrained network with the layers of AtariARI's encoder for frames of this size, and 256 outputs."""
    large = [(1, 32, 8, 4), (32, 64, 4, 2), (64, 128, 4, 2), (128, 64, 3, 1)]
    small = [(1, 32, 8, 4), (32, 64, 4, 2), (64, 32, 3, 1)]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        module = nn.Sequential()
        for sizes in large if min(shape) > 84 else small:
            module.extend([nn.Conv2d(*sizes), nn.ReLU()])
        module.append(nn.Flatten())
        module.append(nn.Linear(module(torch.zeros(1, 1, *shape)).shape[1], RANDOM_CNN_FEATURES))
        for layer in module:
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, nn.init.calculate_gain("relu"))
                nn.init.zeros_(layer.bias)
    return Encoder("random_cnn", module)


def dqn_encoder(path: Path, shape: tuple[int, int]) -> Encoder:
    """The feature extractor of a DQN that SB3 saved. Loading unpickles the file: use only files that you trust."""
    if not path.is_file():
        raise ValueError(f"There is no saved DQN at {path}.")
    no_buffer: dict[str, object] = {
        "buffer_size": 1,
        "replay_buffer_class": None,
        "replay_buffer_kwargs": {},
        "n_steps": 1,
    }
    network = DQN.load(path, device="cpu", custom_objects=no_buffer).q_net
    expected = network.observation_space.shape
    if expected is None or expected[1:] != shape:
        raise ValueError(
            f"The DQN in {path} takes observations of shape {expected}, not stacks of {shape[0]}x{shape[1]} frames. "
            "For a DQN trained under SB3's Atari wrappers, pass --size 84x84."
        )
    return Encoder(f"dqn:{path.name}", network.features_extractor, expected[0], 1 if network.normalize_images else 255)
