"""Pictures of a sweep."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from compressed_replay.cli.inspection import size_text
from experiments.tables import Results

from .sweep import Outcome
from .tables import BUFFER_NAMES, LINK_NAMES, Estimate, link_groups, points


def _panels(data: Results) -> tuple[Figure, dict[str, Axes]]:
    games = data["grid"]["games"]
    figure = Figure((max(4.5 * len(games), 7), 3.9), layout="constrained")
    return figure, dict(zip(games, figure.subplots(1, len(games), squeeze=False)[0], strict=True))


def _with_intervals(axes: Axes, where: Sequence[float], groups: Sequence[list[Outcome]], **style: Any) -> None:
    mean, low, high = np.array([Estimate.of(outcomes)[:3] for outcomes in groups]).T
    axes.errorbar(where, mean, [(mean - low).clip(0), (high - mean).clip(0)], capsize=3, fillstyle="none", **style)


def _learning_curve(axes: Axes, outcomes: list[Outcome], steps: int, label: str, color: str | None = None) -> None:
    curves = np.ma.masked_invalid(np.array([outcome["curve"] for outcome in outcomes], float))
    middles = (np.arange(curves.shape[1]) + 0.5) * steps / curves.shape[1] / 1000
    (line,) = axes.plot(middles, curves.mean(axis=0), label=label, color=color)
    axes.fill_between(middles, curves.min(axis=0), curves.max(axis=0), color=line.get_color(), alpha=0.15, lw=0)
    axes.set(xlabel="steps, thousands", ylabel="training score (band: range of seeds)")
    axes.legend(frameon=False, fontsize=8)


def returns_by_memory(data: Results) -> Figure:
    figure, panels = _panels(data)
    for game, axes in panels.items():
        for number, (buffer, label) in enumerate(BUFFER_NAMES.items()):
            if own := [point for point in points(data) if point.cell[:2] == (game, buffer)]:
                style = {"marker": "sDo^"[number], "color": f"C{number}", "label": label, "linestyle": ":"}
                _with_intervals(axes, [point.nbytes for point in own], [point.outcomes for point in own], **style)
        if random := data["results"].get(f"{game}/random"):
            axes.axhline(float(np.mean(random["returns"])), color="0.6", label="random play")
        axes.set(title=game, xscale="log", xlabel="measured memory, bytes", ylabel="return (95% interval)")
    labelled = {label: handle for axes in panels.values() for handle, label in zip(*axes.get_legend_handles_labels())}  # noqa: B905
    figure.legend(labelled.values(), labelled, loc="outside upper center", ncols=5, frameon=False)
    return figure


def learning(data: Results) -> Figure:
    figure, panels = _panels(data)
    own = [point for point in points(data) if not all(outcome.get("stayed_exact") for outcome in point.outcomes)]
    runs = {(point.cell.game, point.cell.name): point for point in own}
    colors: dict[str, str] = {}
    for (game, name), (cell, outcomes, _) in runs.items():
        label = {"whole": "all transitions", "lossy": "all, with max_error"}.get(name)
        label = label or f"{BUFFER_NAMES[cell.buffer]} in {size_text(cell.budget)}"
        color = colors.setdefault(label, f"C{len(colors)}")
        _learning_curve(panels[game], outcomes, data["settings"]["steps"], label, color)
        panels[game].set_title(game)
    return figure


def returns_by_bandwidth(data: Results) -> Figure:
    figure, groups = Figure((9, 3.7), layout="constrained"), link_groups(data)
    left, right = figure.subplots(1, 2)
    rates = sorted(data["grid"]["rates"])
    for (link, label), marker, shift in zip(LINK_NAMES.items(), "so", (-0.05, 0.05), strict=True):
        if own := {i + shift: groups[link, rate] for i, rate in enumerate(rates) if (link, rate) in groups}:
            _with_intervals(left, list(own), list(own.values()), marker=marker, label=label)
    left.set_xticks(range(len(rates)), [f"{rate:g}" for rate in rates])
    left.set(
        title=data["settings"]["game"],
        xlabel="link, bytes a step",
        ylabel="return (95% interval)",
        xlim=(-0.5, len(rates) - 0.5),
    )
    for (link, rate), outcomes in groups.items():
        _learning_curve(right, outcomes, data["settings"]["steps"], f"{LINK_NAMES[link]}, {rate:g} B")
        left.legend(frameon=False, fontsize=8)
    return figure


def draw(data: Results, folder: Path, *plots: Callable[[Results], Figure]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for plot in plots:
        plot(data).savefig(folder / f"{plot.__name__}.png", dpi=100)
