"""A replay's random generator, which becomes another in a process that would else repeat its siblings' batches."""

import os
import sys

import numpy as np


class ProcessGenerator:
    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self._process: int | None = os.getpid()  # The one that has the right to go on with ``rng``.
        self._file_key: int | None = None

    def restore(self, state: dict[str, object] | None, sha256: str | None) -> None:
        """:param sha256: of the file, if that is mapped. Any number of processes may be reading it then."""
        if state is not None:
            self.rng.bit_generator.state = state
        self._process, self._file_key = None, None if sha256 is None else int(sha256, 16)

    def reseed(self, seed: int) -> None:
        self.rng, self._process = np.random.default_rng(seed), os.getpid()

    def get(self) -> np.random.Generator:
        if self._process != os.getpid():
            data = sys.modules.get("torch.utils.data")
            if worker := data and data.get_worker_info():
                # Torch gives each worker another seed in each epoch, and those follow torch.manual_seed.
                self.rng = np.random.default_rng([worker.seed, self._file_key or int(self.rng.integers(1 << 62))])
            elif self._file_key is not None:
                self.rng = np.random.default_rng()
            self._process = os.getpid()
        return self.rng
