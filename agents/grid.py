"""Which run stands for each game, buffer, budget and seed."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

Buffer = Literal["stock", "extra", "exact", "lossy"]

N_ENVS = 4  # Of the small recipe.


class Cell(NamedTuple):
    """One seed of one buffer under one budget, and the run that stands for it."""

    game: str
    buffer: Buffer
    budget: int
    seed: int
    name: str
    options: dict[str, Any]  # Of the run.
    nbytes: int | None = None  # If not the run's own peak.

    @property
    def key(self) -> str:
        return f"{self.game}/{self.name}/{self.seed}"


def cells(data: dict[str, Any]) -> Iterator[Cell]:
    """The grid, as far as the outcomes so far tell which run each cell needs.

    Exact buffers that hold the same transitions give the same batches, so a capacity is run once, with
    ours; and a run that never outgrew a budget counts for that budget.
    """
    settings, outcomes = data["settings"] | data["grid"], data["results"]
    steps = settings["steps"]
    for seed in settings["seeds"]:
        for game in settings["games"]:
            if not (costs := outcomes.get(f"{game}/costs")):
                continue
            for budget in settings["budgets"]:
                for buffer in settings["buffers"]:
                    cell = partial(Cell, game, buffer, budget, seed)
                    if buffer in ("stock", "extra"):
                        size = min(int(budget / costs[buffer]) // N_ENVS * N_ENVS, steps)
                        if size:
                            name = "whole" if size == steps else str(size)
                            yield cell(name, {"buffer_size": size}, round(size * costs[buffer]))
                        continue
                    name, options = "whole", {"buffer_size": steps}
                    if buffer == "lossy":
                        name, options = "lossy", {**options, "max_error": settings["max_error"]}
                    unlimited = outcomes.get(f"{game}/{name}/{seed}")
                    if unlimited and unlimited["peak_bytes"] > budget:
                        name, options = f"{name}-{budget}", {**options, "max_bytes": str(budget)}
                    yield cell(name, options)
