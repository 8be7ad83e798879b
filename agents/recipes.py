"""What a run consists of, and the model that it starts with."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import VecEnv

from compressed_replay import CompressedReplayBuffer, PrioritizedDQN, PrioritizedReplayBuffer
from compressed_replay.atari import game_name, make_vec_env
from compressed_replay.checks import whole_number

from .network import SmallCNN, median_frame

Agent = DQN | QRDQN

_GAMMA = 0.99
_SMALL = {
    "n_steps": 5,
    "batch_size": 32,
    "learning_rate": 3e-4,
    "learning_starts": 5000,
    "train_freq": 1,
    "target_update_interval": 2000,
    "exploration_fraction": 0.2,
    "exploration_final_eps": 0.02,
}
# The Atari entries of RL Baselines3 Zoo 2.9 (Raffin et al., MIT licence).
_ZOO: dict[str, dict[str, Any]] = {
    "dqn": {
        "buffer_size": 100_000,
        "learning_rate": 1e-4,
        "learning_starts": 100_000,
        "target_update_interval": 1000,
        "exploration_final_eps": 0.01,
    },
    "qrdqn": {"learning_starts": 50_000, "exploration_fraction": 0.025},
}


@dataclass(frozen=True)
class Run:
    """Everything that decides what an agent learns."""

    game: str
    """An Atari game, such as Breakout."""
    steps: int = 200_000
    """Transitions to collect, over all envs."""
    seed: int = 0
    algorithm: Literal["dqn", "qrdqn"] = "dqn"
    recipe: Literal["auto", "small", "zoo"] = "auto"
    """small learns on one core; zoo is RL Zoo's, for a GPU; auto takes zoo if there is one."""
    bfloat16: bool = False
    """Run the small recipe's network in half precision: faster on CPUs with AVX512-BF16, far slower on others."""
    buffer: Literal["compressed", "prioritized", "stock"] = "compressed"
    buffer_size: int | None = None
    """In transitions. By default the recipe's: 100,000 for RL Zoo's DQN, else 1,000,000."""
    max_bytes: str | None = None
    """A budget for the compressed buffer, such as 10MB."""
    max_error: float | None = None
    """How far a stored pixel may be off. By default not at all."""
    eviction: Literal["fifo", "reservoir", "balanced"] = "fifo"

    def __post_init__(self) -> None:
        object.__setattr__(self, "game", game_name(self.game))
        if self.recipe == "auto":
            object.__setattr__(self, "recipe", "zoo" if torch.cuda.is_available() else "small")
        whole_number("steps", self.steps)
        if self.buffer == "prioritized" and self.algorithm != "dqn":
            raise ValueError("The prioritized buffer works with dqn only.")
        if self.buffer == "stock" and self.buffer_options:
            raise ValueError(f"The stock buffer has no {' or '.join(self.buffer_options)}. Set its buffer_size.")

    @property
    def buffer_options(self) -> dict[str, Any]:
        options = {"max_bytes": self.max_bytes, "max_error": self.max_error, "eviction": self.eviction}
        return {name: value for name, value in options.items() if value not in (None, "fifo")}

    @property
    def algorithm_class(self) -> type[Agent]:
        if self.algorithm == "qrdqn":
            return QRDQN
        return PrioritizedDQN if self.buffer == "prioritized" else DQN

    @property
    def n_envs(self) -> int:
        return 4 if self.recipe == "small" else 1

    def make_env(self, seed: int, n_envs: int | None = None) -> VecEnv:
        return make_vec_env(self.game, n_envs or self.n_envs, seed)

    def make_agent(self, n_envs: int | None = None) -> Agent:
        options: dict[str, Any] = dict(_SMALL if self.recipe == "small" else _ZOO[self.algorithm])
        if self.recipe == "small":
            options["policy_kwargs"] = {
                "features_extractor_class": SmallCNN,
                "features_extractor_kwargs": {"bfloat16": self.bfloat16},
                "normalize_images": False,
                "net_arch": [],
                "optimizer_class": torch.optim.Adam,
                "optimizer_kwargs": {"eps": 1.5e-4, "fused": True},
                **({"n_quantiles": 32} if self.algorithm == "qrdqn" else {}),
            }
        if self.buffer_size is not None:
            options["buffer_size"] = self.buffer_size
        if self.buffer != "stock":
            options["replay_buffer_class"] = (
                CompressedReplayBuffer if self.buffer == "compressed" else PrioritizedReplayBuffer
            )
            options["replay_buffer_kwargs"] = {**self.buffer_options, "seed": self.seed}
        agent = self.algorithm_class(
            "CnnPolicy", self.make_env(self.seed, n_envs), gamma=_GAMMA, seed=self.seed, **options
        )
        if self.recipe == "small":
            background = median_frame(self.make_env(0))
            for module in agent.policy.modules():
                if isinstance(module, SmallCNN):
                    module.background.copy_(background)
        return agent
