"""The docs' tables, each a function of one file of results."""

from collections.abc import Callable

from experiments.tables import Lines, Results

from . import lossy_tables, progressive_tables


def prioritized(data: Results) -> Lines:
    times = "Uniform `sample(32)`, µs", "Prioritised `sample(32)` and update, µs"
    return [["Transitions", "Uniform, MB", "Prioritised, MB", *times]] + [
        [f"{int(size):,}", *(f"{n / 1e6:.3g}" for n in row["nbytes"].values())]
        + [f"{time:.0f}" for time in row["sample_us"].values()]
        for size, row in data["results"].items()
    ]


def estimates(data: Results) -> Lines:
    columns = list(dict.fromkeys(name for row in data["results"].values() for name in row))
    return [["Stream", *columns]] + [
        [source, *(f"{row[name]:.2f}" if name in row else "" for name in columns)]
        for source, row in data["results"].items()
    ]


# Each table's name in the docs, and the results that it shows.
TABLES: dict[str, tuple[Callable[[Results], Lines], str]] = {
    **progressive_tables.TABLES,
    **lossy_tables.TABLES,
    "prioritized": (prioritized, "prioritized"),
    "estimates": (estimates, "estimates"),
}
