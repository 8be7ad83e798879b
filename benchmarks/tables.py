"""The docs' tables, each a function of one file of results."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from . import progressive_tables

Results = dict[str, Any]
Lines = list[list[str]]


def _geometric_mean(values: Iterable[float]) -> float:
    return float(np.exp(np.mean(np.log(list(values)))))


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


def _by_game(data: Results, columns: dict[str, tuple[Callable[[Results], float], str]]) -> Lines:
    lines: Lines = [["Game", *columns]]
    lines += [
        [game, *(f"{get(row):{style}}" for get, style in columns.values())] for game, row in data["results"].items()
    ]
    means = (f"**{_geometric_mean(map(get, data['results'].values())):{style}}**" for get, style in columns.values())
    return [*lines, ["**Geometric mean**", *means]]


def memory(data: Results) -> Lines:
    def each(name: str) -> Callable[[Results], float]:
        return lambda row: row["nbytes"][name] / data["settings"]["steps"]

    return _by_game(
        data,
        {
            "Ours": (each("ours"), ".1f"),
            "zstd chunks": (each("zstd_chunks"), ".0f"),
            "extra, shared": (each("extra_shared"), ",.0f"),
            "extra": (each("extra"), ",.0f"),
            "Stock / ours": (lambda row: row["nbytes"]["stock"] / row["nbytes"]["ours"], ",.0f"),
            "zstd chunks / ours": (lambda row: row["nbytes"]["zstd_chunks"] / row["nbytes"]["ours"], ".1f"),
        },
    )


def speed(data: Results) -> Lines:
    def against(key: str, *names: str) -> Callable[[Results], float]:
        return lambda row: row[key]["ours"] / min(row[key][name] for name in names)

    return _by_game(
        data,
        {
            "`add`, µs": (lambda row: row["add_us"]["ours"], ".1f"),
            "/ stock": (against("add_us", "stock"), ".2f"),
            "/ extra": (against("add_us", "extra", "extra_shared"), ".2f"),
            "Longest `add`, ms": (lambda row: row["longest_add_ms"], ".1f"),
            "`sample(32)`, µs": (lambda row: row["sample_us"]["ours"], ".0f"),
            "/ stock ": (against("sample_us", "stock"), ".2f"),
            "/ extra ": (against("sample_us", "extra", "extra_shared"), ".2f"),
            "DQN step / stock": (against("dqn_step_us", "stock"), ".3f"),
        },
    )


def million(data: Results) -> Lines:
    head = ["Game", "`nbytes`, MB", "Stock / ours", "Process growth, MB", "Longest `add`, ms"]
    return [[*head, "`sample` / at 100,000", "`save`, s", "`load`, s"]] + [
        [
            game,
            f"{row['stats']['nbytes'] / 1e6:.1f}",
            f"{row['stats']['ratio']:,.0f}",
            f"{row['process_growth'] / 1e6:.1f}",
            f"{row['longest_add_ms']:.0f}",
            f"{row['sample_us']['full'] / row['sample_us']['tenth']:.2f}",
            *(f"{row['file_us'][name] / 1e6:.2f}" for name in ("save", "load")),
        ]
        for game, row in data["results"].items()
    ]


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
    "memory": (memory, "peers"),
    "speed": (speed, "peers"),
    **progressive_tables.TABLES,
    **{
        table.__name__: (table, table.__name__)
        for table in (million, lossy, bounds, paper, ablations, drift, continual, prioritized, estimates)
    },
}
