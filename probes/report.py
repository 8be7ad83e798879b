"""Results as JSON and as Markdown tables, with F1 in points out of 100."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from compressed_replay.storage.files import replacing
from experiments.tables import markdown

Row = dict[str, Any]


def write_rows(path: Path, rows: Sequence[Row]) -> None:
    """Write a JSON list, an entry a line."""
    with replacing(path) as partial:
        partial.write_text("[\n" + ",\n".join(json.dumps(row, allow_nan=False) for row in rows) + "\n]\n")


def by_game(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Each game's rows: the original's, the majority's, then the settings'."""
    games: dict[str, list[Row]] = {}
    for row in rows:
        games.setdefault(row["game"], []).append(row)
    return games


def points(value: float, interval: Sequence[float] | None = None, signed: bool = False) -> str:
    """Such as ``83.6 (80.2, 86.2)``."""
    first, *ends = (f"{100 * number:{'+' * signed}z.1f}" for number in (value, *(interval or ())))
    return f"{first} ({', '.join(ends)})" if ends else first


def settings_table(rows: Sequence[Row]) -> str:
    """A line for each of one game's settings."""
    lines = [["Setting", "B a frame", "Neural", "F1", "Change", "Trained on originals: F1", "Change"]]
    for row in rows:
        line = [row["setting"], f"{row['bytes_per_frame']:,.1f}", f"{row['neural_share']:.0%}"]
        for scores in (row, row["trained_on_originals"]):
            line.append(points(scores["f1"], scores["f1_interval"]))
            line.append(points(scores["change"], scores["change_interval"], signed=True))
        lines.append(line)
    return markdown(lines)


def variables_table(rows: Sequence[Row]) -> str:
    """A line for each variable and category of one game, and a column for each setting."""

    def cell(row: Row, part: str, name: str) -> str:
        own, transferred = (points(scores[part][name]) for scores in (row, row["trained_on_originals"]))
        return f"{own} / {transferred}" if row.get("largest_error") else own

    lines = [["F1 (/ trained on originals)", *(row["setting"] for row in rows)]]
    for part, label in (("variables", "{}"), ("categories", "**{}**")):
        lines += [[label.format(name), *(cell(row, part, name) for row in rows)] for name in rows[0][part]]
    return markdown(lines)
