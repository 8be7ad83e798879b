"""A pytest plugin that runs SB3's own tests against our classes; ``.ci/sb3`` has the commands."""

from typing import Any

import stable_baselines3
from stable_baselines3.common import buffers, off_policy_algorithm

from compressed_replay import CompressedHerReplayBuffer, CompressedReplayBuffer


class NStepBuffer(CompressedReplayBuffer):
    """With the stock class's default."""

    def __init__(self, *arguments: Any, n_steps: int = 3, **options: Any) -> None:
        super().__init__(*arguments, n_steps=n_steps, **options)


vars(stable_baselines3).update(HerReplayBuffer=CompressedHerReplayBuffer)
for module in (buffers, off_policy_algorithm):
    vars(module).update(
        ReplayBuffer=CompressedReplayBuffer, DictReplayBuffer=CompressedReplayBuffer, NStepReplayBuffer=NStepBuffer
    )
