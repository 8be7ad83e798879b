"""Game variables, and the wrapper that reads them from the emulator."""

from dataclasses import dataclass
from typing import Any, SupportsFloat

import gymnasium

from compressed_replay.atari import game_name
from probes.ram import ADDRESSES

CATEGORIES = ("agent", "small_object", "other", "display", "misc")
POSITION_CATEGORIES = CATEGORIES[:3]
GAMES = tuple(ADDRESSES)
PAPER_GAMES = tuple(game for game in GAMES if game not in ("BattleZone", "Skiing"))


@dataclass(frozen=True)
class Variable:
    """One byte of RAM, and the categories in whose means it counts: none, one or two of ``CATEGORIES``."""

    name: str
    address: int
    categories: tuple[str, ...]


def variables_of(game: str) -> list[Variable]:
    """The labelled variables of a game, which may be typed in any of the usual ways."""
    found: dict[str, Variable] = {}
    for category, entries in ADDRESSES[game_name(game, GAMES)].items():
        for stem, where in entries.items():
            named = {stem: where} if isinstance(where, int) else {f"{stem}_{i}": at for i, at in enumerate(where)}
            for name, address in named.items():
                earlier = found[name].categories if name in found else ()
                found[name] = Variable(name, address, (*earlier, category) if category in CATEGORIES else earlier)
    return list(found.values())


class LabelWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Puts ``{variable name: byte}`` in ``info["labels"]`` at every ``reset`` and ``step`` of an ALE game."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        spec, ale = env.unwrapped.spec, getattr(env.unwrapped, "ale", None)
        if spec is None or ale is None:
            raise ValueError(f"LabelWrapper needs an Atari game made by gymnasium.make, but got {env.unwrapped}.")
        self.variables = variables_of(spec.id)
        self._ale = ale

    def labels(self) -> dict[str, int]:
        """The variables' values now."""
        ram = self._ale.getRAM()
        return {variable.name: int(ram[variable.address]) for variable in self.variables}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, {**info, "labels": self.labels()}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, {**info, "labels": self.labels()}
