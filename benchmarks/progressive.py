"""What the progressive codec keeps for its bytes, beside other codecs, and what its parts buy."""

import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from agents.folder import RunFolder
from compressed_replay import ProgressiveCodec
from compressed_replay.arrays import Array
from compressed_replay.remote import protocol
from experiments import results
from probes import Schedule, Setting, Study, record

from . import timing
from .progressive_rivals import rivals
from .progressive_trial import CLIP_FRAMES, CLIP_STEPS, Coder, Trial
from .wire import exact_bytes

Jobs = dict[str, Callable[[], Any]]

_VARIANTS: dict[str, dict[str, Any]] = {
    "without taildrop": {"taildrop": False},
    "without words": {"word_bytes": 0},
}
_FIXED_RATE = {"taildrop": False, "word_bytes": 0}


def encoder_bytes(codec: ProgressiveCodec) -> int:
    """Of the message that gives a sender its encoder."""
    return len(protocol.pack_state("encoder", codec.encoder_state()))


def cut_after(codec: ProgressiveCodec, n_channels: int) -> Coder:
    def coder(clip: Array) -> tuple[Array, int]:
        data = codec.encode(clip)
        end = codec.channel_ends(data)[n_channels - 1]
        return codec.decode(data[:end]), end

    return coder


def _curve(trial: Trial, steps: int, taught: bool = True, whole_only: bool = False, **options: Any) -> dict[str, Any]:
    start = time.process_time()
    codec = ProgressiveCodec.fit(trial.fitted, steps, trial.teacher if taught else None, **options)
    counts = range(codec.n_channels if whole_only else 1, codec.n_channels + 1)
    return {
        "fit_seconds": round(time.process_time() - start, 1),
        "encoder_bytes": encoder_bytes(codec),
        "points": [trial.score(cut_after(codec, count)) for count in counts],
    }


def _bounds(trial: Trial) -> dict[str, Any]:
    """The background alone; exact codes on a connection that has carried the fitted frames; and the least noise."""
    background = ProgressiveCodec.fit(trial.fitted, 0, word_bytes=0).decoder.encoder.words.background
    n_before, n_steps, rng = len(trial.fitted), len(trial.clips) * CLIP_FRAMES, np.random.default_rng(0)
    before, after = (exact_bytes(trial.recording, count, CLIP_STEPS) for count in (n_before, n_before + n_steps))
    return {
        "background": trial.score(lambda clip: (np.tile(background, len(clip)).reshape(clip.shape), 0)),
        "exact": trial.score(lambda clip: (clip, round((after - before) / n_steps * CLIP_STEPS))),
        "noise": trial.score(lambda clip: ((clip + rng.integers(-1, 2, clip.shape)).clip(0, 255).astype(np.uint8), 0)),
        "stacks": int(trial.unseen.sum()),
    }


def _jobs(name: str, make_trial: Callable[[], Trial], steps: int, seeds: int | None) -> Jobs:
    """:param seeds: of the variants with and without stage 2; None if there is no teacher."""
    trial = cache(make_trial)

    def curve(**options: Any) -> dict[str, Any]:
        return _curve(trial(), steps, **options)

    jobs: Jobs = {
        "bounds": lambda: _bounds(trial()),
        "rivals": lambda: {setting: trial().score(coder) for setting, coder in rivals(trial().fitted).items()},
        **{f"ours/{seed}": partial(curve, seed=seed) for seed in range(seeds or 1)},
        **{f"fixed/{count}": partial(curve, whole_only=True, channels=count, **_FIXED_RATE) for count in (1, 3, 8)},
    }
    if seeds:
        jobs |= {f"without stage 2/{seed}": partial(curve, taught=False, seed=seed) for seed in range(seeds)}
        jobs |= {f"{variant}/0": partial(curve, **options) for variant, options in _VARIANTS.items()}
    return {f"{name}/{key}": job for key, job in jobs.items()}


def progressive(
    runs: tuple[Path, ...],
    sources: tuple[str, ...] = ("Enduro", "CarRacing"),
    fitted: int = 8000,
    clips: int = 100,
    steps: int = 3000,
    seeds: int = 3,
    out: Path = results.FOLDER,
) -> None:
    """Action agreement and error against bytes a frame, with the ablations.

    :param runs: folders of ``python -m agents train``. Each agent plays its game, and is the teacher.
    :param sources: played at random, with no teacher, and tested on 40% as many clips.
    """
    timing.prepare()
    jobs: Jobs = {}
    for run in runs:
        jobs |= _jobs(RunFolder(run).run.game, partial(Trial.of_agent, run, fitted, clips), steps, seeds)
    for source in sources:
        jobs |= _jobs(source, partial(Trial.of_random_play, source, fitted, clips * 2 // 5), steps, None)
    results.measure("progressive", out, {"fitted": fitted, "clips": clips, "steps": steps}, jobs)


def _probed(run: Path, fitted: int, frames: int, steps: int) -> dict[str, Any]:
    game, teacher = RunFolder(run).run.game, Trial.teacher_of(run)
    trial = Trial.of_random_play(game, fitted, 8)
    study = Study(record(game, frames, (84, 84)), schedule=Schedule(learning_rate=0.01, epochs=20, patience=5))

    def summary(row: dict[str, Any]) -> dict[str, float]:
        return {"bytes": row["bytes_per_frame"], "f1": row["f1"], "transferred_f1": row["trained_on_originals"]["f1"]}

    def probe(coder: Coder) -> dict[str, float]:
        def coded(frames: Array) -> tuple[Array, int]:
            clips, sizes = zip(*map(coder, np.array_split(frames, len(frames) // CLIP_FRAMES)), strict=True)
            return np.concatenate(clips), sum(sizes)

        return summary(study.probe(Setting.from_function("coded", coded)).row)

    codec = ProgressiveCodec.fit(trial.fitted, steps, teacher)
    fixed = ProgressiveCodec.fit(trial.fitted, steps, teacher, channels=3, **_FIXED_RATE)  # type: ignore[arg-type]
    rows = {
        "background alone": summary(study.majority().row),
        "exact codes": {**summary(study.original().row), "bytes": _bounds(trial)["exact"]["bytes"]},
        "ours/1 channel": {**probe(cut_after(codec, 1)), "encoder_bytes": encoder_bytes(codec)},
        "ours/8 channels": {**probe(cut_after(codec, 8)), "encoder_bytes": encoder_bytes(codec)},
        "fixed-rate autoencoder/3 channels": {**probe(cut_after(fixed, 3)), "encoder_bytes": encoder_bytes(fixed)},
    }
    # Of each rival, the setting with the least error within four times the bytes of our first channel.
    coders, limit = rivals(trial.fitted), 4 * trial.score(cut_after(codec, 1))["bytes"]
    scores = {name: trial.score(coder) for name, coder in coders.items()}
    for rival in dict.fromkeys(name.split("/")[0] for name in coders):
        own = [name for name in coders if name.startswith(rival)]
        best = min(own, key=lambda name: (max(scores[name]["bytes"], limit), scores[name]["mse"]))
        rows[best] = probe(coders[best])
    return rows


def progressive_probes(
    runs: tuple[Path, ...], fitted: int = 8000, frames: int = 6000, steps: int = 3000, out: Path = results.FOLDER
) -> None:
    """Probe F1 on labelled random play, through codecs that were fitted to other random play."""
    timing.prepare()
    jobs = {RunFolder(run).run.game: partial(_probed, run, fitted, frames, steps) for run in runs}
    results.measure("progressive_probes", out, {"fitted": fitted, "frames": frames, "steps": steps}, jobs)
