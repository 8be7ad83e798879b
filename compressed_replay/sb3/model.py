"""Find the model that is building a buffer or training from it.

SB3 tells a custom buffer class neither its ``n_steps`` nor its ``gamma``, so the buffer looks at who calls it.
"""

import re
import sys
import warnings
from types import FrameType
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

_MOST_CALLS = 4  # Between a model's ``train`` and the buffer's own ``sample``.


def building_model(buffer: object) -> tuple[OffPolicyAlgorithm | None, bool]:
    """The model whose ``_setup_model`` has called the buffer's constructors, and whether it is being loaded."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is buffer:
        frame = frame.f_back
    if frame is None or frame.f_code is not OffPolicyAlgorithm._setup_model.__code__:
        return None, False
    model = frame.f_locals["self"]
    while frame and frame.f_code.co_name == "_setup_model":
        frame = frame.f_back
    return model, frame is not None and frame.f_code.co_name == "load"


def training_model(buffer: object) -> OffPolicyAlgorithm | None:
    """The model whose ``train`` is sampling, if this is its own buffer."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_MOST_CALLS):
        if frame is None:
            break
        if frame.f_code.co_name == "train":
            model = frame.f_locals.get("self")
            return model if isinstance(model, OffPolicyAlgorithm) and model.replay_buffer is buffer else None
        frame = frame.f_back
    return None


def agreed_returns(model: OffPolicyAlgorithm, n_steps: int | None, gamma: float | None) -> tuple[int, float]:
    """The buffer's ``n_steps`` and ``gamma``, given those that it was told. A model's ``n_steps`` of 1 is no wish."""
    wishes: dict[str, tuple[Any, Any]] = {"gamma": (gamma, model.gamma)}
    if model.n_steps > 1:
        wishes["n_steps"] = n_steps, model.n_steps
    for name, (own, models) in wishes.items():
        if own is not None and own != models:
            raise ValueError(
                f"The buffer has {name}={own}, but the model has {name}={models}. Leave it out of "
                f"replay_buffer_kwargs, or set model.replay_buffer.{name} or model.{name} so that they agree."
            )
    if n_steps is None and model.n_steps == 1:
        n_steps = model.replay_buffer_kwargs.get("n_steps")
    return n_steps or model.n_steps, model.gamma


def silence_warning(class_name: str) -> None:
    """SB3 warns that a custom class gets no ``n_steps``, which is untrue of ours."""
    text = f" is ignored because a custom `replay_buffer_class` (`{class_name}`)"
    warnings.filterwarnings("ignore", r"`n_steps=\d+`" + re.escape(text))
