"""The tables of the actor and learner's results."""

from experiments.tables import Lines, Results


def wire(data: Results) -> Lines:
    return [["Source", "zstd on chunks", "Sent", "Sent / zstd", "Sent back", "Kept by the learner"]] + [
        [source, f"{row['zstd']:,.1f}", f"{row['up']:,.1f}", f"{row['up'] / row['zstd']:.2f}"]
        + [f"{row[name]:,.1f}" for name in ("down", "kept")]
        for source, row in data["results"].items()
    ]


def intake(data: Results) -> Lines:
    rows: dict[str, dict[str, str]] = {}
    for key, row in data["results"].items():
        source, count = key.split("/")
        text = f"{round(row['a_second'], -2):,} ({round(row['a_learner_cpu_second'], -2):,})"
        rows.setdefault(source, {})[f"{count} actor{'s' * (count != '1')}"] = text
    return [["Source", *next(iter(rows.values()))], *([source, *row.values()] for source, row in rows.items())]


def deadlines(data: Results) -> Lines:
    lines = [["Source", "Link", "Mean KB/s", "Clips", "Possible", "On time", "Late", "Exact", "Channels of the rest"]]
    for source, result in data["results"].items():
        for name, row in result["traces"].items():
            counts = [str(row[key]) for key in ("clips", "possible", "clips_on_time", "clips_late", "clips_exact")]
            channels = f"{row['channels'] / row['clips_progressive']:.1f}" if row["clips_progressive"] else ""
            lines.append([source, name, f"{row['mean_rate'] / 1000:.1f}", *counts, channels])
    return lines


def weight_bytes(data: Results) -> Lines:
    return [["Game", "`weight_precision`", "As float32, KB", "First, KB", "Update, KB", "Same action, %"]] + [
        [game, precision]
        + [f"{size / 1000:,.0f}" for size in (result["float32"], row["first"], row["update"])]
        + [f"{100 * row['agreement']:.1f}"]
        for game, result in data["results"].items()
        for precision, row in result["precisions"].items()
    ]


TABLES = {table.__name__: (table, table.__name__) for table in (wire, intake, deadlines, weight_bytes)}
