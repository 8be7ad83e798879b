"""How far ``compressed-replay estimate`` is from the size that a buffer really reaches."""

from functools import partial
from pathlib import Path

from compressed_replay import CompressedReplayBuffer
from compressed_replay.cli import random_play
from compressed_replay.cli.projection import Projector
from experiments import results

from .streams import recorded


def estimates(
    steps: int = 20_000, unseen: tuple[str, ...] = ("Freeway", "Frostbite"), out: Path = results.FOLDER
) -> None:
    """Estimate over measured size: against other benchmarks' results, and on games that nothing was fitted to."""
    lossy, million = results.load("lossy"), results.load("million")
    size, bound = lossy["settings"]["steps"], lossy["settings"]["max_error"]
    jobs = {
        source: partial(_against, source, steps, size, [bound], [sizes["exact_nbytes"], sizes["nbytes"]])
        for source, sizes in lossy["results"].items()
    }
    for game, full in million["results"].items():
        stats = full["stats"]
        jobs[f"{game}, a million"] = partial(_against, game, steps, stats["transitions"], [], [stats["nbytes"]])
    jobs.update({game: partial(_unseen, game, steps, size, bound) for game in unseen})
    results.measure("estimates", out, {"steps": steps}, jobs)


def _ratios(projector: Projector, measured: list[int]) -> dict[str, float]:
    return {
        row.name: round((row.nbytes or 0) / size, 2)
        for row, size in zip(projector.projections()[1:], measured, strict=True)
    }


def _against(source: str, steps: int, size: int, bounds: list[float], measured: list[int]) -> dict[str, float]:
    recording = recorded(source, steps)
    projector = Projector(size, *recording.spaces, bounds)
    for transition in recording.transitions(steps):
        projector.add(*transition)
    return _ratios(projector, measured)


def _unseen(game: str, steps: int, size: int, bound: float) -> dict[str, float]:
    env, _ = random_play.make(game, None, seed=0)
    projector = Projector(size, env.observation_space, env.action_space, [bound])
    buffers = [
        CompressedReplayBuffer(size, env.observation_space, env.action_space, "cpu", max_error=each)
        for each in (0, bound)
    ]
    for step, transition in enumerate(random_play.play(env, size, float("inf"))):
        for buffer in buffers:
            buffer.add(*transition)
        if step < steps:
            projector.add(*transition)
    return _ratios(projector, [buffer.nbytes for buffer in buffers])
