"""Pictures of one game's results."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from compressed_replay.storage.files import replacing
from probes.report import Row, by_game, points
from probes.study import Result

MARKERS = "osD^vP*Xph"


def plot_f1(rows: Sequence[Row], path: Path) -> None:
    """F1 against bytes a frame, a panel for each game."""
    games = list(by_game(rows).values())
    figure = Figure(figsize=(1.5 + 3.6 * len(games), 4.8), layout="constrained")
    for axes, game_rows in zip(figure.subplots(1, len(games), squeeze=False)[0], games, strict=True):
        _draw_f1(axes, game_rows)
    figure.supxlabel("Filled: probe trained on the setting's frames. Hollow: trained on originals.", fontsize=9)
    _save(figure, path)


def _draw_f1(axes: Axes, rows: Sequence[Row]) -> None:
    for i, row in enumerate(rows):
        if row["setting"] == "majority":
            continue  # Far below the rest: it would flatten their differences, so the title gives it.
        if row["setting"] == "original":
            axes.axhline(100 * row["f1"], color="grey", linewidth=0.6)
        size, colour, marker = row["bytes_per_frame"], f"C{i}", MARKERS[i % len(MARKERS)]
        axes.plot(size, 100 * row["f1"], marker, color=colour, label=row["setting"])
        axes.plot(size, 100 * row["trained_on_originals"]["f1"], marker, color=colour, fillstyle="none", markersize=9)
        if row["f1_interval"]:
            axes.vlines(size, *(100 * end for end in row["f1_interval"]), color=colour, linewidth=1)
    height, width = rows[0]["shape"]
    title = f"{rows[0]['game']}, {height}x{width}, {rows[0]['features']}"
    title += "".join(f"\n(majority class: {points(row['f1'])})" for row in rows if row["setting"] == "majority")
    axes.set(xscale="log", xlabel="bytes a frame", ylabel="F1, with 95% interval", title=title)
    axes.legend(fontsize=8, loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=2, frameon=False)


def plot_frames(results: Sequence[Result], path: Path) -> None:
    """Original, reconstruction and difference of the test frame that each setting changed most."""
    shown = [(result.row, result.example) for result in results if result.example is not None]
    if not shown:
        path.unlink(missing_ok=True)  # An earlier run's picture would pass for this one's.
        return
    height, width = shown[0][1][0].shape
    figure = Figure(figsize=(1.2 + 2.1 * len(shown), 0.6 + 6.3 * height / width), layout="constrained")
    grid = figure.subplots(3, len(shown), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for column, (row, (before, after)) in zip(grid.T, shown, strict=True):
        column[0].set_title(f"{row['setting']}\n{row['bytes_per_frame']:,.1f} B a frame", fontsize=10)
        for axes, frame in zip(column, (before, after), strict=False):
            axes.imshow(frame, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
        difference = np.abs(after.astype(int) - before)
        image = column[2].imshow(difference, cmap="magma", vmin=0, vmax=128, interpolation="nearest")
    for axes, label in zip(grid[:, 0], ("original", "reconstruction", "difference"), strict=True):
        axes.set_ylabel(label)
    figure.colorbar(image, ax=grid[2, -1], extend="max", label="grey levels")
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=110)
