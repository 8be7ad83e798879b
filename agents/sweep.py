"""Many runs, of which one file keeps the outcomes, so that a sweep resumes and no run is made twice."""

import multiprocessing
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import numpy as np
import torch

from compressed_replay.checks import whole_number
from experiments import results

from .recipes import Run
from .train import Summary, evaluate

Outcome = dict[str, Any]

_CURVE_POINTS = 10
_RANDOM_GAMES = 24


def outcome_of(summary: Summary) -> Outcome:
    """What the plots need of a run: its learning curve is the mean score of the games that ended in each tenth."""
    games = np.array(summary["games"], float).reshape(-1, 2)
    parts = np.ceil(games[:, 0] / summary["steps"] * _CURVE_POINTS) - 1
    curve = [round(games[parts == i, 1].mean(), 1) if i in parts else None for i in range(_CURVE_POINTS)]
    return {"returns": summary["returns"], "peak_bytes": summary["peak_buffer_bytes"], "curve": curve}


def random_play(game: str) -> Outcome:
    run = Run(game, recipe="small")
    return {"returns": evaluate(run.make_agent(), run, _RANDOM_GAMES, epsilon=1)}


class Sweep:
    """The file ``folder/name.json``, in the form that ``experiments.results`` gives it.

    :param settings: what all its runs share.
    :param grid: which runs are wanted. It may change from one call to the next.
    """

    def __init__(self, name: str, folder: Path, settings: dict[str, Any], grid: dict[str, Any], workers: int) -> None:
        self._name, self._folder, self._settings = name, folder, settings
        self._workers = whole_number("workers", workers, least=0)
        results.save(name, folder, results.started(name, folder, settings) | {"grid": grid})

    @property
    def data(self) -> dict[str, Any]:
        return results.load(self._name, self._folder)

    def run(self, jobs: Mapping[str, Callable[[], Outcome]]) -> None:
        """Run, in order, the jobs that have no outcome yet. With no workers, run none."""
        done = self.data["results"]
        jobs = {key: job for key, job in jobs.items() if key not in done}
        if self._workers == 1:
            results.measure(self._name, self._folder, self._settings, jobs)
        elif self._workers and jobs:
            pool = ProcessPoolExecutor(self._workers, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,))
            try:
                keys = {pool.submit(job): key for key, job in jobs.items()}
                for future in as_completed(keys):
                    results.measure(self._name, self._folder, self._settings, {keys[future]: future.result})
            finally:
                pool.shutdown(cancel_futures=True)
