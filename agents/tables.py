"""A sweep's outcomes, pooled over seeds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from compressed_replay.cli.inspection import size_text
from experiments.tables import Lines, Results

from .grid import Cell, cells
from .sweep import Outcome

_RESAMPLES = 5000
BUFFER_NAMES = {"stock": "SB3", "extra": "sb3-extra-buffers", "exact": "ours, exact", "lossy": "ours, max_error"}
LINK_NAMES = {"exact": "fewer clips, exact", "progressive": "every clip, progressive"}


class Estimate(NamedTuple):
    """A mean return with its 95% interval, from resampling seeds and then each seed's games."""

    mean: float
    low: float
    high: float
    by_seed: list[float]

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> Estimate:
        scores, rng = np.array([outcome["returns"] for outcome in outcomes]), np.random.default_rng(0)
        seeds = rng.integers(len(scores), size=(_RESAMPLES, len(scores), 1))
        means = scores[seeds, rng.integers(scores.shape[1], size=(_RESAMPLES, *scores.shape))].mean(axis=(1, 2))
        low, high = np.percentile(means, [2.5, 97.5])
        return cls(scores.mean(), low, high, scores.mean(axis=1).tolist())

    def texts(self) -> list[str]:
        style = ",.0f" if max(abs(self.low), abs(self.high)) >= 100 else ".1f"
        seeds = "; ".join(f"{value:{style}}" for value in self.by_seed)
        return [f"{self.mean:{style}} ({self.low:{style}} to {self.high:{style}})", seeds]


class Point(NamedTuple):
    """The finished seeds of one game, buffer and budget."""

    cell: Cell
    outcomes: list[Outcome]
    nbytes: float


def points(data: Results) -> list[Point]:
    groups: dict[tuple[Any, ...], list[Cell]] = {}
    for cell in cells(data):
        if cell.key in data["results"]:
            groups.setdefault(cell[:3], []).append(cell)
    return [
        Point(
            group[0],
            [data["results"][cell.key] for cell in group],
            float(np.mean([cell.nbytes or data["results"][cell.key]["peak_bytes"] for cell in group])),
        )
        for group in groups.values()
    ]


def returns_table(data: Results) -> Lines:
    lines = [["Game", "Budget", "Buffer", "Memory", "Return (95% interval)", "By seed"]]
    for game in data["grid"]["games"]:
        if random := data["results"].get(f"{game}/random"):
            lines.append([game, "", "random play", "", Estimate.of([random]).texts()[0], ""])
        for cell, outcomes, nbytes in points(data):
            if cell.game == game:
                sizes = size_text(cell.budget), BUFFER_NAMES[cell.buffer], size_text(nbytes)
                lines.append([game, *sizes, *Estimate.of(outcomes).texts()])
    return lines


def trained_memory(data: Results) -> Lines:
    lines = [["Game", "SB3", "sb3-extra-buffers", "Ours, whole run", "Ours, second half alone"]]
    for game in data["grid"]["games"]:
        costs, whole = data["results"][f"{game}/costs"], data["results"][f"{game}/whole/{data['grid']['seeds'][0]}"]
        sizes = costs["stock"], costs["extra"], whole["peak_bytes"] / data["settings"]["steps"], costs["second_half"]
        lines.append([game, *(f"{size:,.0f}" for size in sizes)])
    return lines


def link_groups(data: Results) -> dict[tuple[str, float], list[Outcome]]:
    """The finished seeds of each way to send and each rate."""
    grid = data["grid"]
    keys = {
        (link, rate): [f"{link}/{rate:g}/{seed}" for seed in grid["seeds"]]
        for rate in grid["rates"]
        for link in LINK_NAMES
    }
    groups = {group: [data["results"][key] for key in own if key in data["results"]] for group, own in keys.items()}
    return {group: outcomes for group, outcomes in groups.items() if outcomes}


def bandwidth_table(data: Results) -> Lines:
    lines = [
        ["Link, B a step", "Sending", "Used, B a step", "Stored, %", "Channels", "Return (95% interval)", "By seed"]
    ]
    for (link, rate), outcomes in link_groups(data).items():
        used, stored, channels = (np.mean([each[name] for each in outcomes]) for name in ("used", "stored", "channels"))
        figures = f"{used:.1f}", f"{100 * stored:.0f}", f"{channels:.1f}" if channels else ""
        lines.append([f"{rate:g}", LINK_NAMES[link], *figures, *Estimate.of(outcomes).texts()])
    return lines


# As ``benchmarks.tables.TABLES``.
TABLES = {
    "returns": (returns_table, "curves"),
    "trained_memory": (trained_memory, "curves"),
    "bandwidth": (bandwidth_table, "bandwidth"),
}
