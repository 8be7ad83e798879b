"""How far ``compressed-replay estimate`` is from the size that a buffer really reaches."""

from functools import partial
from pathlib import Path

from compressed_replay import CompressedReplayBuffer
from compressed_replay.cli.projection import Projector
from experiments import results

from .streams import recorded

_BOUND, _LOSSY_STEPS = 16, 3000


def estimates(
    steps: int = 20_000, unseen: tuple[str, ...] = ("Freeway", "Frostbite"), out: Path = results.FOLDER
) -> None:
    """Estimate over measured size: against other benchmarks' results, and on games that nothing was fitted to."""
    peers, million, bounds = map(results.load, ("peers", "million", "bounds"))
    size = peers["settings"]["steps"]
    jobs = {game: partial(_against, game, steps, size, row["nbytes"]["ours"]) for game, row in peers["results"].items()}
    jobs |= {game: partial(_against, game, steps, size, None) for game in unseen}
    for game, full in million["results"].items():
        jobs[f"{game}, a million"] = partial(
            _against, game, steps, full["stats"]["transitions"], full["stats"]["nbytes"]
        )
    for key, row in bounds["results"].items():
        if key.endswith(f"/{_BOUND}/table"):
            scene, size = key.split("/")[0], bounds["settings"]["steps"]
            jobs[f"{scene}, with loss"] = partial(_against, scene, _LOSSY_STEPS, size, row["nbytes"], _BOUND)
    results.measure("estimates", out, {"steps": steps}, jobs)


def _against(source: str, steps: int, size: int, measured: int | None, *bounds: float) -> dict[str, float]:
    """:param measured: the bytes of the full buffer, or None to fill one."""
    recording = recorded(source, steps if measured else size)
    projector = Projector(size, *recording.spaces, bounds)
    for transition in recording.transitions(steps):
        projector.add(*transition)
    if measured is None:
        buffer = CompressedReplayBuffer(size, *recording.spaces, "cpu")
        for transition in recording.transitions(size):
            buffer.add(*transition)
        measured = buffer.nbytes
    name, nbytes, _ = projector.projections()[-1]
    assert nbytes is not None
    return {name: round(nbytes / measured, 2)}
