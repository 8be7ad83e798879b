"""The tables of the exact buffer's memory and speed."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from experiments.tables import Lines, Results

from .peers import GAMES
from .rendered import TUNED_ON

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


def _over_stock(*keys: str, ours: str = "ours") -> tuple[Callable[[Results], float], str]:
    def ratio(row: Results) -> float:
        for key in keys:
            row = row[key]
        return row[ours] / row["stock"]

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
            "on one thread": _over_stock("sample_256_us", ours="one_thread"),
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


def rendered(data: Results) -> Lines:
    columns: Columns = {
        "Steps": (lambda row: row["transitions"], ",.0f"),
        **{title: _WIDE[title] for title in ("B a transition", "Ours / zstd")},
        "`add` / env step": (lambda row: row["add_us"] / row["env_step_us"], ".3f"),
        "`sample(32)`": _over_stock("sample_us", "32"),
        "`sample(256)`": _over_stock("sample_us", "256"),
        "on one thread": _over_stock("sample_us", "256", ours="one_thread"),
    }
    lines = _lines("Scene", {}, columns)
    for title, is_tuned in [("Tuned on", True), ("The others", False)]:
        rows = {scene: row for scene, row in data["results"].items() if (scene in TUNED_ON) == is_tuned}
        means = _means(title, rows, columns)
        lines += [*_lines("", rows, columns)[1:], [means[0], "", *means[2:]]]
    return lines


def many_envs(data: Results) -> Lines:
    def title(case: str) -> str:
        *kind, n_envs = case.split("/")
        return f"{', '.join(kind)}, {int(n_envs):,} envs"

    rows = {title(case): row for case, row in data["results"].items() if case.startswith(("budget/", "lossy/"))}
    columns: Columns = {
        "MB": (lambda row: (row.get("nbytes") or max(row["peak_bytes"].values())) / 1e6, ".1f"),
        "`add`, µs a transition": (lambda row: row["add_us"], ",.1f"),
        "Longest `add`, ms": (lambda row: row["longest_add_ms"], ",.0f"),
    }
    return _lines("Case", rows | {"camera": data["results"]["camera"]}, columns)


def vectors(data: Results) -> Lines:
    columns = {f"`sample({count:,})`": _over_stock("sample_us", str(count)) for count in (256, 32_768)}
    rows = {f"{int(n_envs):,}": row for n_envs, row in _cases(data, "vectors/").items()}
    return _lines("Envs", rows, {"`add`": _over_stock("add_us")} | columns)


def sequences(data: Results) -> Lines:
    calls = {
        f"`sample(16, length=64)` of {game}'s {kind}": times
        for game, row in _cases(data, "sequences/").items()
        for kind, times in row.items()
    } | {
        f"`update` of 1,024 latents of {shape}, among {int(count):,}": times
        for shape, row in _cases(data, "update/").items()
        for count, times in row.items()
    }
    columns: Columns = {
        "µs": (lambda times: times["ours"], ",.0f"),
        "Ours / plain": (lambda times: times["ours"] / times["plain"], ".2f"),
    }
    return _lines("Call", calls, columns)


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
            "Keeping all, MB": megabytes("whole", "nbytes"),
            "Rest of the process, MB": (lambda row: row["other_bytes"] / 1e6, ".0f"),
        },
    )


TABLES: dict[str, tuple[Callable[[Results], Lines], str]] = {
    "speed": (speed, "peers"),
    **{table.__name__: (table, "wide") for table in (games, inputs, uses)},
    **{table.__name__: (table, table.__name__) for table in (peers, million, rendered, startup, soak)},
    **{table.__name__: (table, "scale") for table in (many_envs, vectors, sequences)},
}
