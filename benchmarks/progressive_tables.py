"""The tables of the progressive codec's page, and the curves that they and its plot share."""

from collections.abc import Callable, Sequence

import numpy as np

from experiments.tables import Lines, Results

Curves = dict[str, list[Results]]

_ENCODER_FRAMES = 100_000  # An encoder's bytes are spread over this many frames.
OURS, FIXED_RATE = "ours", "fixed-rate autoencoder"


def _with_encoder(point: Results, encoder_bytes: float) -> Results:
    return {**point, "bytes": point["bytes"] + encoder_bytes / _ENCODER_FRAMES}


def _fits(data: Results, source: str, variant: str) -> list[Results]:
    return [fit for key, fit in data["results"].items() if key.startswith(f"{source}/{variant}/")]


def _seeds(data: Results, source: str, variant: str) -> list[list[Results]]:
    """For each fit of a variant of the progressive codec, its points."""
    fits = _fits(data, source, variant)
    return [[_with_encoder(point, fit["encoder_bytes"]) for point in fit["points"]] for fit in fits]


def progressive_sources(data: Results, taught: bool) -> list[str]:
    bounds = {key.split("/")[0]: row for key, row in data["results"].items() if key.endswith("/bounds")}
    return [source for source, row in bounds.items() if ("agreement" in row["exact"]) == taught]


def progressive_curves(data: Results, source: str, merit: Callable[[Results], float]) -> Curves:
    """Our mean over seeds at each channel, and the settings of each rival that no smaller one of it beats."""
    by_channel = zip(*_seeds(data, source, OURS), strict=True)
    curves = {OURS: [{name: np.mean([row[name] for row in rows]) for name in rows[0]} for rows in by_channel]}
    rivals = [(FIXED_RATE, point) for (point,) in _seeds(data, source, "fixed")]
    rivals += [(name.split("/")[0], point) for name, point in data["results"][f"{source}/rivals"].items()]
    curves |= {name: [] for name, _ in rivals}
    for name, point in sorted(rivals, key=lambda entry: entry[1]["bytes"]):
        if not curves[name] or merit(point) > merit(curves[name][-1]):
            curves[name].append(point)
    return curves


def agreement(point: Results) -> float:
    return 100 * point["agreement"]


def psnr(point: Results) -> float:
    return float(10 * np.log10(255**2 / point["mse"]))


def _bytes_to_match(curve: list[Results], merit: Callable[[Results], float], ours: Results) -> str:
    """Interpolated between a rival's settings, on a logarithmic scale of bytes."""
    merits, logs = [merit(point) for point in curve], np.log([point["bytes"] for point in curve])
    if merit(ours) > merits[-1]:
        return "not reached"
    size = np.exp(np.interp(merit(ours), merits, logs))
    return f"{'≤ ' * int(merit(ours) < merits[0])}{size:.0f} ({size / ours['bytes']:.1f}x)"


def _against_rivals(data: Results, taught: bool, title: str, merit: Callable[[Results], float]) -> Lines:
    lines, names = [], []
    for source in progressive_sources(data, taught):
        rivals, bounds = progressive_curves(data, source, merit), data["results"][f"{source}/bounds"]
        ours, names = rivals.pop(OURS), list(rivals)
        lines.append([source, "background", "0", f"{merit(bounds['background']):.1f}", *[""] * len(names)])
        for count in (1, 2, 4, 8):
            point = ours[count - 1]
            sizes = [_bytes_to_match(curve, merit, point) for curve in rivals.values()]
            lines.append(["", str(count), f"{point['bytes']:.1f}", f"{merit(point):.1f}", *sizes])
        lines.append(["", "exact codes", f"{bounds['exact']['bytes']:.1f}", "100" * taught, *[""] * len(names)])
    return [["Frames", "Channels", "B a frame", title, *names], *lines]


def progressive_agreement(data: Results) -> Lines:
    return _against_rivals(data, True, "Agreement, %", agreement)


def progressive_psnr(data: Results) -> Lines:
    return _against_rivals(data, False, "PSNR, dB", psnr)


def progressive_parts(data: Results) -> Lines:
    def cell(points: Sequence[Results]) -> str:
        shares = [agreement(point) for point in points]
        spread = f" ± {np.std(shares, ddof=1):.1f}" if len(shares) > 1 else ""
        decibels, size = np.mean([(psnr(point), point["bytes"]) for point in points], axis=0)
        return f"{np.mean(shares):.1f}{spread}%, {decibels:.1f} dB, {size:.1f} B"

    lines = [["Game", "Variant", "2 channels", "4 channels", "8 channels", "Encoder, KB", "Fit, s"]]
    for source in progressive_sources(data, True):
        for variant in (OURS, "without stage 2", "without taildrop", "without words"):
            fits, by_channel = (
                _fits(data, source, variant),
                list(zip(*_seeds(data, source, variant), strict=True)),
            )
            size, seconds = (np.mean([fit[name] for fit in fits]) for name in ("encoder_bytes", "fit_seconds"))
            cells = (cell(by_channel[count - 1]) for count in (2, 4, 8))
            lines.append([source * (variant == OURS), variant, *cells, f"{size / 1000:.0f}", f"{seconds:.0f}"])
    return lines


def progressive_probes(data: Results) -> Lines:
    return [["Game", "Frames", "B a frame", "F1", "F1 of the originals' probe"]] + [
        [
            game * (number == 0),
            name.replace("/", ": "),
            f"{_with_encoder(row, row.get('encoder_bytes', 0))['bytes']:.1f}",
            *(f"{100 * row[key]:.1f}" for key in ("f1", "transferred_f1")),
        ]
        for game, rows in data["results"].items()
        for number, (name, row) in enumerate(rows.items())
    ]


def progressive_speed(data: Results) -> Lines:
    head = ["Frames", "Encoding a step, µs", "/ env step", "Batch of 1 channel, µs", "of 8 channels, µs"]
    return [[*head, "/ exact `sample`", "Codec in memory, MB", "Bytes / Huffman's"]] + [
        [
            source,
            f"{row['us']['encode_clip'] / row['clip_steps']:.0f}",
            f"{row['us']['encode_clip'] / row['clip_steps'] / row['us']['env_step']:.1%}",
            *(f"{row['us'][name]:,.0f}" for name in ("read_first", "read_all")),
            f"{row['us']['read_all'] / row['us']['exact_sample']:.1f}",
            f"{row['codec_bytes'] / 1e6:.1f}",
            f"{row['rans_bytes'] / row['huffman_bytes']:.2f}",
        ]
        for source, row in data["results"].items()
    ]


TABLES: dict[str, tuple[Callable[[Results], Lines], str]] = {
    **{
        table.__name__: (table, "progressive") for table in (progressive_agreement, progressive_psnr, progressive_parts)
    },
    **{table.__name__: (table, table.__name__) for table in (progressive_probes, progressive_speed)},
}
