"""Settings as they are typed on the command line."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from probes.baselines import DOWNSCALE, JPEG
from probes.recording import Frames
from probes.settings import Setting
from probes.streaming import buffer_setting
from probes.study import Result, Study

BASELINES = {baseline.name: baseline for baseline in (JPEG, DOWNSCALE)}
FORMS = (
    "exact, max_error=N, max_mse=X (the last two with ',force' to force the neural levels), jpeg=QUALITY, "
    "downscale=FACTOR, jpeg or downscale alone to match the size of the buffer setting before it, and reshuffled"
)
# What each knob takes: whether a whole number, the lowest and the highest.
RANGES = {
    "max_error": (True, 1, 255),
    "max_mse": (False, 1e-9, 4),
    "jpeg": (True, 1, 100),
    "downscale": (False, 1, 256),
}


@dataclass(frozen=True)
class Choice:
    """A typed setting. A baseline with no value gets one when the size that it must match is known."""

    kind: str
    value: float | None = None
    force: bool = False

    @property
    def uses_buffer(self) -> bool:
        return self.kind in ("exact", "max_error", "max_mse")

    def probe(self, study: Study, bytes_to_match: float) -> Result:
        if self.kind == "reshuffled":
            return study.reshuffled()
        return study.probe(self._setting(study.recording.frames, bytes_to_match))

    def _setting(self, frames: Frames, bytes_to_match: float) -> Setting:
        if self.kind in BASELINES:
            baseline = BASELINES[self.kind]
            return baseline.fitting(frames, bytes_to_match) if self.value is None else baseline.setting(self.value)
        if self.value is None:
            return buffer_setting(self.kind)
        options: dict[str, Any] = {self.kind: self.value, **({"aqm": {"force": True}} if self.force else {})}
        return buffer_setting(f"{self.kind}={self.value:g}{',force' * self.force}", **options)


def parse_choices(typed: Sequence[str]) -> list[Choice]:
    """Check every setting before any work starts."""
    choices: list[Choice] = []
    for text in typed:
        choice = _parse(text)
        if text in BASELINES and not any(earlier.uses_buffer for earlier in choices):
            raise ValueError(
                f"Setting {text!r} matches the size of the buffer setting before it, but there is none. "
                f"Put one first, or give a value, as in {choice.kind}=4."
            )
        choices.append(choice)
    return choices


def _parse(text: str) -> Choice:
    if text in ("exact", "reshuffled", *BASELINES):
        return Choice(text)
    match = re.fullmatch(r"(\w+)=([^,]*)(,force)?", text)
    if not match or match[1] not in RANGES or (match[3] and match[1] in BASELINES):
        raise ValueError(f"Unknown setting {text!r}. Settings are {FORMS}.")
    whole, lowest, highest = RANGES[match[1]]
    try:
        value = int(match[2]) if whole else float(match[2])
    except ValueError:
        value = math.nan
    if not lowest <= value <= highest:
        raise ValueError(f"In {text!r}, {match[1]} must be a {'whole ' * whole}number from {lowest} to {highest}.")
    return Choice(match[1], value, bool(match[3]))
