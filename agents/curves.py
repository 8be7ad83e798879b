"""Return against memory: a sweep over games, budgets, buffers and seeds."""

import dataclasses
import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from compressed_replay import CompressedReplayBuffer
from compressed_replay.arrays import Array
from compressed_replay.atari import game_name
from compressed_replay.policy.settings import parse_size
from experiments import rivals
from experiments.tables import markdown

from .folder import RunFolder
from .grid import N_ENVS, Buffer, cells
from .plots import draw, learning, returns_by_memory
from .recipes import Run
from .sweep import Outcome, Sweep, outcome_of, random_play
from .tables import returns_table
from .train import train

_EXTRA_ROWS = 500


def _train(run: Run, out: Path, eval_games: int) -> Outcome:
    return outcome_of(train(run, out, eval_games=eval_games))


def _buffer_of(folder: Path) -> CompressedReplayBuffer:
    return CompressedReplayBuffer.load(f"{RunFolder(folder).checkpoint}/replay.safetensors", "cpu")


def _copy(source: CompressedReplayBuffer, rows: Array, target: Any) -> None:
    views = source.observations, source.next_observations, source.actions, source.rewards, source.dones
    for some in np.array_split(rows, len(rows) // 100 + 1):
        for step in zip(*(view[some] for view in views), strict=True):
            target.add(*step, [{}])


def _train_lossy(run: Run, out: Path, eval_games: int, whole: Path) -> Outcome:
    """If a lossy buffer keeps all the exact run's frames exact, its run would be that run again."""
    if RunFolder(whole).summary.exists() and not RunFolder(out).checkpoint:
        exact = _buffer_of(whole)
        both_spaces = exact.observation_space, exact.action_space
        lossy = CompressedReplayBuffer(run.steps, *both_spaces, "cpu", N_ENVS, seed=run.seed, **run.buffer_options)
        peak = 0
        for rows in np.array_split(np.arange(exact.size()), exact.size() // 250 + 1):
            _copy(exact, rows, lossy)
            peak = max(peak, lossy.nbytes)
            if any(lossy.stats()["frames_by_level"][1:]):
                break
        else:
            summary = json.loads(RunFolder(whole).summary.read_text())
            return outcome_of(summary) | {"peak_bytes": peak, "stayed_exact": True}
    return _train(run, out, eval_games)


def _costs(folder: Path) -> Outcome:
    """Bytes a transition, for a whole run's transitions in other buffers and for its second half alone in ours."""
    ours = _buffer_of(folder)
    n_rows, both_spaces = ours.size(), (ours.observation_space, ours.action_space)
    rows = np.unique(np.linspace(0, n_rows - 1, _EXTRA_ROWS).astype(int))
    peer = rivals.extra(len(rows) * N_ENVS, *both_spaces, N_ENVS, level=9)
    _copy(ours, rows, peer)
    late = CompressedReplayBuffer(n_rows * N_ENVS // 2, *both_spaces, "cpu", N_ENVS)
    _copy(ours, np.arange(n_rows // 2, n_rows), late)
    return {
        "stock": ours.stats()["stock_nbytes"] // (n_rows * N_ENVS),
        "extra": round(rivals.bytes_of(peer) / (len(rows) * N_ENVS), 1),
        "second_half": round(late.nbytes / late.stats()["transitions"], 1),
    }


def curves(
    games: tuple[str, ...] = ("Pong", "MsPacman"),
    budgets: tuple[str, ...] = ("11.3MB", "11.3GB"),
    buffers: tuple[Buffer, ...] = ("stock", "extra", "exact", "lossy"),
    seeds: tuple[int, ...] = (0, 1, 2),
    steps: int = 200_000,
    max_error: float = 32,
    bfloat16: bool = False,
    eval_games: int = 8,
    workers: int = 1,
    out: Path = Path("runs/curves"),
    results: Path | None = None,
) -> None:
    """Train the small recipe with each buffer at equal byte budgets, and plot return against memory. It resumes.

    Args:
        budgets: Such as 1MB. By default what SB3 needs for all the steps, and a thousandth of that.
        buffers: SB3's, sb3-extra-buffers, ours, and ours with max_error.
        bfloat16: Faster on CPUs with AVX512-BF16, far slower on others.
        workers: Runs at a time. With 0, only plot what has finished.
        out: The folder for the runs and the plots.
        results: The folder for curves.json, if not --out. Games, budgets, buffers and seeds may be added to it later.
    """
    base = Run("Pong", steps, recipe="small", bfloat16=bfloat16)
    fixed = {"steps": steps, "max_error": float(max_error), "bfloat16": bfloat16, "eval_games": eval_games}
    names = [game_name(game) for game in games]
    grid = {"games": names, "budgets": sorted(map(parse_size, budgets)), "buffers": buffers, "seeds": seeds}
    sweep = Sweep("curves", results or out, fixed, grid, workers)

    def folder(key: str) -> Path:
        return out / key.replace("/", "-")

    def job(key: str, **options: Any) -> tuple[str, partial[Outcome]]:
        game, name, seed = key.split("/")
        run = dataclasses.replace(base, game=game, seed=int(seed), **options)
        if name == "lossy":
            return key, partial(_train_lossy, run, folder(key), eval_games, folder(f"{game}/whole/{seed}"))
        return key, partial(_train, run, folder(key), eval_games)

    first = [f"{game}/whole/{seeds[0]}" for game in names]
    sweep.run(dict(job(key, buffer_size=steps) for key in first))
    sweep.run({f"{game}/costs": partial(_costs, folder(key)) for game, key in zip(names, first, strict=True)})
    sweep.run({f"{game}/random": partial(random_play, game) for game in names})
    for _ in range(2):  # The unlimited runs come first, and tell which budgets need runs of their own.
        sweep.run(dict(job(cell.key, **cell.options) for cell in cells(sweep.data)))
    print(markdown(returns_table(sweep.data)))
    draw(sweep.data, out, returns_by_memory, learning)
