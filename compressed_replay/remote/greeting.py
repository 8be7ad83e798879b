"""What an actor and a learner must agree on."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from torch import nn

from ..codecs.images import is_image
from ..sb3.spaces import Space, space_state
from ..storage import files
from ..storage.schema import Schema
from .protocol import MAX_OBSERVATION_BYTES, VERSION
from .weights import exact_entries

_ADVICE = {
    "protocol": "Install the same release on both.",
    "task": "Give both the same task.",
    "observations": "Wrap both envs alike.",
    "actions": "Make both envs alike.",
    "network": "Build both models with the same policy and policy_kwargs, and the same release.",
}


@dataclass(frozen=True)
class Terms:
    observation_space: Space
    action_space: Space
    network: nn.Module | None  # None for an actor that wants no weights.
    task: str

    def described(self) -> dict[str, str]:
        """Each term in a few words and, where those do not say all, a digest."""
        terms = {
            "protocol": str(VERSION),
            "task": self.task[:200],
            "observations": _describe_space(self.observation_space),
            "actions": _describe_space(self.action_space),
        }
        if self.network is not None:
            shapes = [(name, tuple(tensor.shape)) for name, tensor in self.network.state_dict().items()]
            digest = hashlib.sha256(repr(shapes + exact_entries(self.network)).encode()).hexdigest()
            terms["network"] = f"{sum(math.prod(shape) for _, shape in shapes):,} weights #{digest[:16]}"
        return terms


def _describe_space(space: Space) -> str:
    digest = files.pack("space", space_state(space))["metadata"]["sha256"]
    return f"{' '.join(repr(space).split())[:200]} #{digest[:16]}"


def disagreement(learner: dict[str, str], actor: dict[str, Any]) -> str | None:
    """Why an actor with these described terms cannot join, if it cannot."""
    for name, ours in learner.items():
        theirs = str(actor.get(name, ours if name == "network" else None))
        # How a space prints may change with gymnasium's release; its digest does not.
        if (theirs != ours) if name == "task" else (theirs.rpartition("#")[2] != ours.rpartition("#")[2]):
            return f"The actor has {name} {theirs[:250]!r}, but the learner has {ours!r}. {_ADVICE[name]}"
    return None


def q_network(model: OffPolicyAlgorithm) -> nn.Module:
    """The online network of a DQN or a QR-DQN."""
    network = getattr(model, "q_net", None) or getattr(model, "quantile_net", None)
    if not isinstance(network, nn.Module):
        raise TypeError(f"Actors and learners need a DQN or a QR-DQN, not a {type(model).__name__}.")
    if model.get_vec_normalize_env() is not None:
        raise ValueError("Actors and learners cannot use VecNormalize: each would keep statistics of its own.")
    return network


def check_schema(schema: Schema, deadline: bool) -> None:
    if sum(schema.coded_bytes) > MAX_OBSERVATION_BYTES:
        raise ValueError(
            f"An observation takes {sum(schema.coded_bytes):,} bytes; the limit is {MAX_OBSERVATION_BYTES:,}."
        )
    (shape, dtype), *others = schema.coded_specs
    if deadline and (others or dtype != "uint8" or not is_image(shape, dtype)):
        raise ValueError("A deadline needs observations that are one uint8 image, or a stack, of at least 16 by 16.")
