"""Tables over several games, from the JSON that runs wrote: ``python -m probes.summary``."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Literal

import tyro

from experiments.tables import markdown
from probes.plots import plot_f1
from probes.report import Row, by_game, points

# F1 in points. Caccia et al. (2020), Table 4: probes on the pixels of originals, and of AQM's reconstructions at 16x.
AQM_PAPER = {"Pong": (86.7, 86.8), "MsPacman": (89.4, 88.3), "Pitfall": (68.2, 66.7)}
# Anand et al. (2019): the majority class, and a probe on a random CNN.
ATARIARI_PAPER = {"Pong": (10, 17), "Breakout": (17, 51), "MsPacman": (10, 49), "Pitfall": (7, 34)}


def published_table(rows: Sequence[Row]) -> str:
    """Scores on originals beside the papers', for the games that both papers report."""
    lines = [["Game", "Probe", "Published", "Ours", "Ours, episodes weighted equally"]]
    for game, (original, majority, *_) in by_game(rows).items():
        if game not in AQM_PAPER:
            continue
        majority_figure, random_cnn_figure = ATARIARI_PAPER[game]
        figures: dict[str, list[tuple[Row, str, float]]] = {
            "pixels": [(original, "pixels", AQM_PAPER[game][0]), (majority, "majority", majority_figure)],
            "random_cnn": [(original, "random CNN", random_cnn_figure)],
        }
        for row, probe, figure in figures.get(original["features"], []):
            ours = (points(scores["f1"], scores["f1_interval"]) for scores in (row, row["equal_episodes"]))
            lines.append([game, probe, str(figure), *ours])
    return markdown(lines)


def changes_table(rows: Sequence[Row]) -> str:
    """A line for each game and setting, with changes from the originals."""
    lines = [
        ["Game", "Setting", "B a frame", "Ratio", "Neural", "F1", "Change", "Small objects", "Trained on originals"]
    ]
    for game, (original, _, *settings) in by_game(rows).items():
        for row in settings:
            transferred = row["trained_on_originals"]
            small = _small_object_change(row, original)
            lines.append(
                [
                    game,
                    f"`{row['setting']}`",
                    f"{row['bytes_per_frame']:,.1f}",
                    f"{math.prod(row['shape']) / row['bytes_per_frame']:,.0f}x" if row["bytes_per_frame"] else "",
                    f"{row['neural_share']:.0%}",
                    points(row["f1"]),
                    points(row["change"], row["change_interval"], signed=True),
                    "" if small is None else points(small, row["category_change_intervals"]["small_object"], True),
                    points(transferred["change"], transferred["change_interval"], signed=True),
                ]
            )
    return markdown(lines)


def games_table(rows: Sequence[Row]) -> str:
    """A line for each game and their mean; for each setting, bytes a frame and the change in F1."""
    games = by_game(rows)
    columns = list(zip(*games.values(), strict=True))
    lines = [["Game", "Majority", "Original"], *([game] for game in games), ["**Mean**"]]
    for column in (columns[1], columns[0]):
        scores = [row["f1"] for row in column]
        for line, f1 in zip(lines[1:], [*scores, fmean(scores)], strict=True):
            line.append(points(f1))
    for column in columns[2:]:
        names = {row["setting"] for row in column}
        lines[0].append(f"`{names.pop() if len(names) == 1 else names.pop().partition('=')[0]}`")
        figures = [(row["bytes_per_frame"], row["change"], row["trained_on_originals"]["change"]) for row in column]
        means = tuple(map(fmean, zip(*figures, strict=True)))
        for line, (size, *changes) in zip(lines[1:], [*figures, means], strict=True):
            own, transferred = (points(change, signed=True) for change in changes)
            cells = {"exact": f"{size:,.0f} B", "reshuffled": own}
            line.append(cells.get(column[0]["setting"], f"{size:,.0f} B, {own} / {transferred}"))
    return markdown(lines)


def _small_object_change(row: Row, original: Row) -> float | None:
    if "small_object" not in row["categories"]:
        return None
    return row["categories"]["small_object"] - original["categories"]["small_object"]


TABLES = {"published": published_table, "changes": changes_table, "games": games_table}


@dataclass(frozen=True)
class Options:
    """Print a Markdown table of a probes.json."""

    results: tyro.conf.Positional[Path]
    """The probes.json of a run."""
    table: Literal["published", "changes", "games"] = "changes"
    """Originals beside the papers' figures, a line for each setting, or a line for each game."""
    plot: Path | None = None
    """Also draw F1 against bytes a frame to this PNG, a panel for each game."""


def main(options: Options) -> None:
    try:
        rows = json.loads(options.results.read_text())
        table = TABLES[options.table](rows)
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise ValueError(f"{options.results} is not a probes.json from python -m probes: {error!r}.") from error
    print(table)
    if options.plot:
        plot_f1(rows, options.plot)


if __name__ == "__main__":
    try:
        main(tyro.cli(Options, prog="python -m probes.summary"))
    except (ValueError, OSError) as error:
        raise SystemExit(f"Error: {error}") from error
