"""The docs' pictures."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from compressed_replay import ProgressiveCodec
from experiments import results
from experiments.tables import Results

from . import lossy_tables, progressive_tables
from .lossy import filled, newest_frames
from .progressive import cut_after
from .progressive_trial import Trial
from .streams import recorded

IMAGES = Path("docs/images")


def memory(data: Results) -> Figure:
    figure = Figure((8, 3.6), layout="constrained")
    axes, games = figure.subplots(), data["results"]
    names = {
        "stock": "SB3",
        "cpprb": "cpprb",
        "torchrl": "TorchRL",
        "extra_frugal": "sb3-extra-buffers",
        "ours": "ours",
    }
    for (name, label), marker in zip(names.items(), "sD^xo", strict=True):
        sizes = [row["nbytes"][name] / data["settings"]["steps"] for row in games.values()]
        axes.plot(list(games), sizes, marker, label=label)
    axes.set(yscale="log", ylabel="bytes a transition")
    axes.tick_params("x", labelrotation=30)
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    return figure


def video(data: Results) -> Figure:
    figure, sources = Figure((8, 3.6), layout="constrained"), lossy_tables.sources_of(data)
    for axes, source in zip(figure.subplots(1, len(sources), sharey=True, squeeze=False)[0], sources, strict=True):
        for (name, (sizes, psnrs)), marker in zip(lossy_tables.video_curves(data, source).items(), "osD^", strict=True):
            axes.plot(sizes, psnrs, marker=marker, ms=4, label=name)
        axes.set(title=source, xscale="log", xlabel="bytes a frame", ylabel="PSNR, dB", ylim=(28, 40), xlim=(50, 5000))
        axes.grid(alpha=0.3, which="both")
        axes.label_outer()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure


def progressive(data: Results) -> Figure:
    figure = Figure((9, 6.4), layout="constrained")
    kinds = (True, progressive_tables.agreement, "action agreement, %"), (False, progressive_tables.psnr, "PSNR, dB")
    for half, (taught, merit, label) in zip(figure.subfigures(2, squeeze=False)[:, 0], kinds, strict=True):
        sources = progressive_tables.progressive_sources(data, taught)
        for axes, source in zip(half.subplots(1, len(sources), squeeze=False)[0], sources, strict=True):
            curves, bounds = (
                progressive_tables.progressive_curves(data, source, merit),
                data["results"][f"{source}/bounds"],
            )
            for (name, points), marker in zip(sorted(curves.items()), "Dv^os", strict=True):
                axes.plot(
                    [point["bytes"] for point in points], list(map(merit, points)), marker=marker, ms=4, label=name
                )
            axes.axhline(merit(bounds["background"]), color="0.5", linestyle=":", label="background alone")
            axes.axvline(bounds["exact"]["bytes"], color="0.2", linestyle="--", label="exact codes")
            axes.set(title=source, xscale="log", xlabel="bytes a frame", ylabel=label)
            axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure


def progressive_pictures(
    sources: tuple[str, ...] = ("MsPacman", "Enduro", "CarRacing"),
    fitted: int = 8000,
    steps: int = 1000,
    out: Path = IMAGES,
) -> None:
    """A frame of an unseen clip after some of its channels."""
    counts = (1, 3, 8)
    figure = Figure((2.2 * (len(counts) + 1), 2.3 * len(sources)), layout="constrained")
    for source, row in zip(sources, figure.subplots(len(sources), len(counts) + 1, squeeze=False), strict=True):
        trial = Trial.of_random_play(source, fitted, 6)
        codec, clip = ProgressiveCodec.fit(trial.fitted, steps), trial.clips[-1]
        panels = {source: clip}
        for count in counts:
            frames, size = cut_after(codec, count)(clip)
            panels[f"{count} of 8: {size / len(clip):.0f} B a frame"] = frames
        _show(row, {title: frames[len(clip) // 2] for title, frames in panels.items()})
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "progressive_frames.png", dpi=100)


def _show(row: Any, panels: dict[str, Any]) -> None:
    for axes, (title, image) in zip(row, panels.items(), strict=True):
        axes.imshow(image, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
        axes.set_title(title, size=9)
        axes.set_axis_off()


def pictures(
    sources: tuple[str, ...] = ("MsPacman", "walker", "ViZDoom"),
    max_errors: tuple[int, ...] = (8, 32),
    steps: int = 3000,
    out: Path = IMAGES,
) -> None:
    """Original, reconstruction and difference, with the neural levels forced."""
    figure = Figure((1.9 * (1 + 2 * len(max_errors)), 2 * len(sources)), layout="constrained")
    for source, row in zip(sources, figure.subplots(len(sources), 1 + 2 * len(max_errors), squeeze=False), strict=True):
        recording = recorded(source, steps)
        panels: dict[str, Any] = {}
        for bound in max_errors:
            buffer, _ = filled(recording, steps, max_error=bound, aqm={"force": True})
            buffer.flush()
            (original,), (stored,) = newest_frames(buffer, recording, np.array([steps * 4 // 5]))
            difference = np.abs(original.astype(int) - stored).reshape(*original.shape[:2], -1).max(axis=2)
            panels |= {
                source: original,
                f"max_error={bound}": stored,
                f"difference x4 (most: {difference.max()})": 4 * difference,
            }
        _show(row, panels)
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "reconstructions.png", dpi=100)


def draw_results() -> None:
    IMAGES.mkdir(parents=True, exist_ok=True)
    for plot, name in ((memory, "peers"), (video, "video"), (progressive, "progressive")):
        plot(results.load(name)).savefig(IMAGES / f"{plot.__name__}.png", dpi=100)
