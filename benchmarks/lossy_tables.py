"""The tables of ``docs/results/lossy.md``."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from compressed_replay.arrays import Array
from experiments.tables import Lines, Results


def sources_of(data: Results) -> list[str]:
    return list(dict.fromkeys(key.split("/")[0] for key in data["results"]))


def _shares(*rows: Results) -> str:
    """Of the frames that are exact, rounded, at level 1, and at level 2."""
    counts = np.zeros(4)
    for row in rows:
        exact, *neural = row["frames_by_level"]
        counts[: 2 + len(neural)] += exact, row["rounded_frames"], *neural
    return " / ".join(f"{100 * count / counts.sum():.0f}" for count in counts)


def _psnr(mse: Any) -> Any:
    return 10 * np.log10(255**2 / np.asarray(mse))


def _spread(values: Sequence[float]) -> str:
    return f"{np.mean(values):.1f}" + (f" ± {np.std(values, ddof=1):.1f}" if len(values) > 1 else "")


def bounds(data: Results) -> Lines:
    steps, results = data["settings"]["steps"], data["results"]
    head = ["Scene", "Exact, B", "`max_error`", "Rounding and zstd, B"]
    lines = [[*head, "`table`, B", "Levels, %", "`conv`, B", "Levels, %", "PSNR, dB", "zstd / `conv`"]]
    for source in sources_of(data):
        exact = results[f"{source}/exact"]
        titles = [source, f"{exact['nbytes'] / steps:,.0f}"]
        own = [key.split("/")[1] for key in results if key.startswith(f"{source}/") and key.endswith("/conv")]
        for bound in sorted(own, key=int):
            zstd, table, conv = (results[f"{source}/{bound}/{name}"] for name in ("zstd", "table", "conv"))
            zstd_bytes = zstd["nbytes"] + exact["metadata_bytes"]
            ours = [cell for row in (table, conv) for cell in (f"{row['nbytes'] / steps:,.0f}", _shares(row))]
            quality = f"{_psnr(conv['mse']):.1f}" if conv["mse"] else "exact"
            lines.append(
                [*titles, bound, f"{zstd_bytes / steps:,.0f}", *ours, quality, f"{zstd_bytes / conv['nbytes']:.2f}"]
            )
            titles = ["", ""]
    return lines


def lossy_speed(data: Results) -> Lines:
    lines = [["Scene", "Kept as", "`add`, µs", "`add` / env step", "Longest `add`, ms", "`sample(256)`, ms", "/ exact"]]
    for source, row in data["results"].items():
        for name, add in row["add_us"].items():
            sample, pause = row["sample_us"][name], row["longest_add_ms"][name]
            times = f"{add:,.0f}", f"{add / row['env_step_us']:.2f}", f"{pause:,}", f"{sample / 1000:.1f}"
            lines.append([source if name == "exact" else "", name, *times, f"{sample / row['sample_us']['exact']:.1f}"])
    return lines


def _our_points(data: Results, source: str) -> list[Results]:
    """With the model, but without the actions and rewards that the rivals do not keep."""
    rows = [row for key, row in data["results"].items() if key.startswith(f"{source}/ours/")]
    return [row | {"bytes": (row["nbytes"] - row["metadata_bytes"]) / data["settings"]["steps"]} for row in rows]


def video_curves(data: Results, source: str) -> dict[str, tuple[Array, Array]]:
    """Each codec's bytes a frame and PSNR, in rising order."""
    points = {"ours": _our_points(data, source)}
    points |= {name: data["results"][f"{source}/{name}"] for name in ("x264", "JPEG", "WebP")}
    curves = {name: np.array(sorted((point["bytes"], point["mse"]) for point in own)).T for name, own in points.items()}
    return {name: (sizes, _psnr(errors)) for name, (sizes, errors) in curves.items()}


def video(data: Results) -> Lines:
    lines = [["Scene", "Mean PSNR, dB", "Worst frame's", "Ours, B", "Levels, %", "x264, B", "Ours / x264"]]
    for source in sources_of(data):
        sizes, psnrs = video_curves(data, source)["x264"]
        for row in _our_points(data, source):
            rival = np.exp(np.interp(_psnr(row["mse"]), psnrs, np.log(sizes), left=np.nan, right=np.nan))
            qualities = (f"{_psnr(row[name]):.1f}" for name in ("mse", "largest_mse"))
            lines.append(
                [
                    source,
                    *qualities,
                    f"{row['bytes']:,.0f}",
                    _shares(row),
                    f"{rival:,.0f}",
                    f"{row['bytes'] / rival:.2f}",
                ]
            )
    return lines


def _memories(data: Results, measure: str) -> list[tuple[str, int, list[Results], list[str]]]:
    """Each memory's name, budget and seeds that have a measure, and cells of what it kept."""
    groups: dict[tuple[int, str], list[Results]] = {}
    for key, row in data["results"].items():
        name, budget, _ = key.split("/")
        if measure in row:
            groups.setdefault((int(budget), name), []).append(row)
    return [
        (
            name,
            budget,
            rows,
            [f"{np.mean([row['kept'] for row in rows]):,.0f}", _shares(*rows) if "model_bytes" in rows[0] else ""],
        )
        for (budget, name), rows in sorted(groups.items())
    ]


def continual(data: Results) -> Lines:
    return [["Budget, B", "Memory", "Images kept", "Levels, %", "Accuracy, %", "Forgetting, %"]] + [
        [f"{budget:,}", name, *kept, *(_spread([100 * row[key] for row in rows]) for key in ("accuracy", "forgetting"))]
        for name, budget, rows, kept in _memories(data, "accuracy")
    ]


def ablations(data: Results) -> Lines:
    return [["Memory", "Images kept", "Levels, %", "Accuracy, %", "Seeds"]] + [
        [name, *kept, _spread([100 * row["offline_accuracy"] for row in rows]), str(len(rows))]
        for name, _, rows, kept in _memories(data, "offline_accuracy")
    ]


def lidar(data: Results) -> Lines:
    plain = data["settings"]["scans"] * data["settings"]["scan_bytes"]
    return [["Kept as", "Levels, %", "Ratio", "Without the model", "Mean error, cm", "Largest, cm"]] + [
        [
            name,
            _shares(row),
            *(f"{plain / size:.1f}x" for size in (row["nbytes"], row["nbytes"] - row["model_bytes"])),
            *(f"{100 * row[key]:.1f}" for key in ("mean_rmse", "largest_rmse")),
        ]
        for name, row in data["results"].items()
    ]


# As ``tables.TABLES``.
TABLES = {table.__name__: (table, table.__name__) for table in (bounds, lossy_speed, video, continual, lidar)}
TABLES["ablations"] = ablations, "continual"
