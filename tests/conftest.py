import os

# Set before numba is imported: a kernel that strays outside an array then fails its test.
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # GPU kernels then run on the CPU.
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture
def saved(tmp_path):
    from .streams import atari, fill, twins  # Imports numba, so only once the variable above is set.

    ours, _ = twins(200)
    fill(atari("Pong", 300), ours)
    ours.save(tmp_path / "buffer")
    return tmp_path / "buffer"
