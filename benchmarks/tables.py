"""The docs' tables, each a function of one file of results."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from experiments.tables import Lines, Results

from . import progressive_tables


def _shares(frames_by_level: Any) -> str:
    return " / ".join(f"{100 * count / sum(frames_by_level):.0f}" for count in frames_by_level)


def _psnr(mse: float) -> str:
    return f"{10 * np.log10(255**2 / mse):.1f}" if mse else "exact"


def _spread(values: Sequence[float], style: str) -> str:
    return f"{np.mean(values):{style}} ± {np.std(values, ddof=1):{style}}"


def over_seeds(data: Results) -> dict[str, list[Results]]:
    """Group results whose keys end in ``/seed``."""
    groups: dict[str, list[Results]] = {}
    for key, result in data["results"].items():
        groups.setdefault(key.rpartition("/")[0], []).append(result)
    return groups


def lossy(data: Results) -> Lines:
    steps = data["settings"]["steps"]
    head = ["Frames", "Exact, B", "Lossy, B", "of which model", "Exact / lossy", "Levels, %", "PSNR, dB"]
    return [[*head, "`add`, µs", "Longest, ms", "`sample` / exact", "DQN step / stock"]] + [
        [
            source,
            *(f"{row[name] / steps:,.1f}" for name in ("exact_nbytes", "nbytes", "model_bytes")),
            f"{row['exact_nbytes'] / row['nbytes']:.2f}",
            _shares(row["frames_by_level"]),
            _psnr(row["mse"]),
            f"{row['add_us']['lossy']:.0f}",
            f"{row['longest_add_ms']:.0f}",
            f"{row['sample_us']['lossy'] / row['sample_us']['exact']:.2f}",
            f"{row['dqn_step_us']['lossy'] / row['dqn_step_us']['stock']:.2f}" if "dqn_step_us" in row else "",
        ]
        for source, row in data["results"].items()
    ]


def bounds(data: Results) -> Lines:
    cells: dict[str, dict[str, str]] = {}
    for key, row in data["results"].items():
        source, bound = key.split()
        size = f"{row['nbytes'] / data['settings']['steps']:.0f} B"
        detail = f", {_psnr(row['mse'])} dB ({_shares(row['frames_by_level'])})" if row["mse"] else " (all exact)"
        cells.setdefault(bound, {})[source] = size + detail
    return [["`max_error`", *next(iter(cells.values()))], *([bound, *row.values()] for bound, row in cells.items())]


def paper(data: Results) -> Lines:
    steps = data["settings"]["steps"]
    return [["Game", "Setting", "B a frame", "Compression", "Levels, %", "MSE", "Largest error"]] + [
        [
            *key.split(),
            f"{row['nbytes'] / steps:.0f}",
            f"{row['frame_bytes'] * steps / row['nbytes']:,.0f}x",
            _shares(row["frames_by_level"]),
            f"{row['mse'] / 127.5**2:.4f}",
            str(row["largest_error"]),
        ]
        for key, row in data["results"].items()
    ]


def ablations(data: Results) -> Lines:
    return [["Variant", "Frames kept", "MSE", "Over the threshold, %", "Levels, %"]] + [
        [
            name,
            _spread([row["kept"] for row in rows], ",.0f"),
            _spread([row["mse"] for row in rows], ".4f"),
            _spread([100 * row["over_threshold"] for row in rows], ".0f"),
            _shares(np.sum([row["frames_by_level"] for row in rows], axis=0)),
        ]
        for name, rows in over_seeds(data).items()
    ]


def drift(data: Results) -> Lines:
    return [["", "Final error on new patches", "Final drift", "Levels, %"]] + [
        [
            name,
            *(_spread([row[key][-1] for row in rows], ",.0f") for key in ("aqm_streaming_error", "aqm_drift")),
            _shares(np.sum([row["frames_by_level"] for row in rows], axis=0)),
        ]
        for name, rows in over_seeds(data).items()
    ]


def continual(data: Results) -> Lines:
    return [["Memory", "Budget, B", "Images kept", "Levels, %", "Accuracy, %", "Forgetting, %"]] + [
        [
            key.split("/")[0],
            f"{int(key.split('/')[1]):,}",
            f"{np.mean([row['kept'] for row in rows]):,.0f}",
            _shares(np.sum([row["frames_by_level"] for row in rows], axis=0)) if rows[0]["frames_by_level"] else "",
            *(_spread([100 * row[name] for row in rows], ".1f") for name in ("accuracy", "forgetting")),
        ]
        for key, rows in sorted(over_seeds(data).items(), key=lambda entry: (int(entry[0].split("/")[1]), entry[0]))
    ]


def prioritized(data: Results) -> Lines:
    times = "Uniform `sample(32)`, µs", "Prioritised `sample(32)` and update, µs"
    return [["Transitions", "Uniform, MB", "Prioritised, MB", *times]] + [
        [f"{int(size):,}", *(f"{n / 1e6:.3g}" for n in row["nbytes"].values())]
        + [f"{time:.0f}" for time in row["sample_us"].values()]
        for size, row in data["results"].items()
    ]


def estimates(data: Results) -> Lines:
    columns = list(next(iter(data["results"].values())))
    return [["Stream", *columns]] + [
        [source, *(f"{row[name]:.2f}" if name in row else "" for name in columns)]
        for source, row in data["results"].items()
    ]


# Each table's name in the docs, and the results that it shows.
TABLES: dict[str, tuple[Callable[[Results], Lines], str]] = {
    **progressive_tables.TABLES,
    **{
        table.__name__: (table, table.__name__)
        for table in (lossy, bounds, paper, ablations, drift, continual, prioritized, estimates)
    },
}
