"""The tables of the exact buffer's memory and speed."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from experiments.tables import Lines, Results

from .peers import GAMES

Columns = dict[str, tuple[Callable[[Results], float], str]]  # By title: what a row gives, and its style.


def _geometric_mean(values: Iterable[float]) -> float:
    return float(np.exp(np.mean(np.log(list(values)))))


def _lines(title: str, rows: Mapping[str, Results], columns: Columns) -> Lines:
    return [[title, *columns]] + [
        [name, *(f"{get(row):{style}}" for get, style in columns.values())] for name, row in rows.items()
    ]


def _means(title: str, rows: Mapping[str, Results], columns: Columns) -> list[str]:
    return [
        f"**{title}**",
        *(f"**{_geometric_mean(map(get, rows.values())):{style}}**" for get, style in columns.values()),
    ]


def _by_game(data: Results, columns: Columns) -> Lines:
    return [*_lines("Game", data["results"], columns), _means("Geometric mean", data["results"], columns)]


def _over_stock(*keys: str) -> tuple[Callable[[Results], float], str]:
    def ratio(row: Results) -> float:
        for key in keys:
            row = row[key]
        return row["ours"] / row["stock"]

    return ratio, ".2f"


def peers(data: Results) -> Lines:
    steps, rows = data["settings"]["steps"], data["results"].values()
    names = {
        "ours": "**ours**",
        "stock": "SB3",
        "cpprb": "cpprb",
        "torchrl": "TorchRL",
        "extra": "sb3-extra-buffers, level -1",
        "extra_shared": "the same, with shared next observations",
        "extra_frugal": "the same, at level 9",
    }

    def mean(key: str, name: str) -> float:
        return _geometric_mean(row[key][name] for row in rows)

    return [["Buffer", "B a transition", "`add`, µs", "`sample(32)`, µs"]] + [
        [
            title,
            f"{mean('nbytes', name) / steps:,.0f}",
            f"{mean('add_us', name):.1f}",
            f"{mean('sample_us', name):,.0f}",
        ]
        for name, title in names.items()
    ]


def speed(data: Results) -> Lines:
    return _by_game(
        data,
        {
            "B a transition": (lambda row: row["nbytes"]["ours"] / data["settings"]["steps"], ".1f"),
            "`add`": _over_stock("add_us"),
            "`sample(32)`": _over_stock("sample_us"),
            "`sample(256)`": _over_stock("sample_256_us"),
            "DQN step": _over_stock("dqn_step_us"),
        },
    )


def million(data: Results) -> Lines:
    return _by_game(
        data,
        {
            "`nbytes`, MB": (lambda row: row["stats"]["nbytes"] / 1e6, ".1f"),
            "SB3 / ours": (lambda row: row["stats"]["ratio"], ",.0f"),
            "Process growth, MB": (lambda row: row["process_growth"] / 1e6, ".0f"),
            "Longest `add`, ms": (lambda row: row["longest_add_ms"], ".0f"),
            "`sample` / at 100,000": (lambda row: row["sample_us"]["full"] / row["sample_us"]["tenth"], ".2f"),
            "`save`, s": (lambda row: row["file_us"]["save"] / 1e6, ".2f"),
            "`load`, s": (lambda row: row["file_us"]["load"] / 1e6, ".2f"),
        },
    )


_WIDE: Columns = {
    "B a transition": (lambda row: row["nbytes"] / row["transitions"], ",.0f"),
    "SB3 / ours": (lambda row: row["stock_nbytes"] / row["nbytes"], ",.1f"),
    "Ours / zstd": (lambda row: row["nbytes"] / row["zstd_nbytes"], ".2f"),
    "`add`": _over_stock("add_us"),
    "`sample(32)`": _over_stock("sample_us", "32"),
    "`sample(256)`": _over_stock("sample_us", "256"),
}


def _cases(data: Results, kind: str) -> dict[str, Results]:
    return {key.removeprefix(kind): row for key, row in data["results"].items() if key.startswith(kind)}


def games(data: Results) -> Lines:
    """The means, and each game that is the worst of all in some column."""
    rows = _cases(data, "game/")
    worst = {max(rows, key=lambda game: get(rows[game])) for title, (get, _) in _WIDE.items() if title != "SB3 / ours"}
    head, *lines = _lines("Games", {game: rows[game] for game in sorted(worst)}, _WIDE)
    tuned, others = ({game: row for game, row in rows.items() if (game in GAMES) == side} for side in (True, False))
    return [
        head,
        _means(f"The {len(tuned)} tuned on", tuned, _WIDE),
        _means(f"The other {len(others)}", others, _WIDE),
        *lines,
    ]


def inputs(data: Results) -> Lines:
    return _lines("Input", _cases(data, "input/"), {"Steps": (lambda row: row["transitions"], ",")} | _WIDE)


def uses(data: Results) -> Lines:
    columns = {title: column for title, column in _WIDE.items() if "/" not in title}
    return _lines(
        "With", _cases(data, "use/"), columns | {"Longest `add`, ms": (lambda row: row["longest_add_ms"], ".0f")}
    )


def startup(data: Results) -> Lines:
    titles = {"sb3": "Import SB3", "import": "Then this library", "add": "First `add`", "sample": "First `sample`"}
    return [["Numba's cache", *titles.values()]] + [
        [name, *(f"{row[key]:.2f} s" for key in titles)] for name, row in data["results"].items()
    ]


def soak(data: Results) -> Lines:
    def megabytes(case: str, key: str) -> tuple[Callable[[Results], float], str]:
        return lambda row: row[case][key] / 1e6, ".0f"

    return _lines(
        "After",
        data["results"]["games"],
        {
            "Exact, MB": megabytes("exact", "nbytes"),
            "its peak": megabytes("exact", "peak"),
            "Lossy, MB": megabytes("lossy", "nbytes"),
            "its peak ": megabytes("lossy", "peak"),
            "Keeping all, MB": megabytes("whole", "nbytes"),
            "Rest of the process, MB": (lambda row: row["other_bytes"] / 1e6, ".0f"),
        },
    )


TABLES: dict[str, tuple[Callable[[Results], Lines], str]] = {
    "speed": (speed, "peers"),
    **{table.__name__: (table, "wide") for table in (games, inputs, uses)},
    **{table.__name__: (table, table.__name__) for table in (peers, million, startup, soak)},
}
