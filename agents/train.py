"""Train one agent, resumably, and evaluate it."""

import dataclasses
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from tqdm import tqdm

from compressed_replay import BufferStatsCallback, CompressedReplayBuffer
from compressed_replay.checks import whole_number
from compressed_replay.storage.files import replacing

from .folder import Progress, RunFolder, write_json
from .recipes import Agent, Run

Summary = dict[str, Any]

_EVALUATION_SEED = 1 << 30
_EVALUATION_EPSILON = 0.01  # A greedy agent can stand still for ever.
_WEIGH_EVERY = 1000


def buffer_bytes(buffer: ReplayBuffer | None) -> int:
    if isinstance(buffer, CompressedReplayBuffer):
        return buffer.nbytes
    return sum(array.nbytes for array in vars(buffer).values() if isinstance(array, np.ndarray))


class Tracker(BaseCallback):
    """Shows a progress bar, notes each game's score and the buffer's peak, and writes checkpoints."""

    model: Agent

    def __init__(self, folder: RunFolder, progress: Progress, steps: int, checkpoint_every: int | None) -> None:
        super().__init__()
        self.progress: Progress = {"games": [], "peak_buffer_bytes": 0, "seconds": 0.0, **progress}
        self._folder, self._steps, self._every = folder, steps, checkpoint_every

    def _on_training_start(self) -> None:
        self._saved_at = self._weighed_at = self.model.num_timesteps
        self._started = time.monotonic() - self.progress["seconds"]
        self._bar = tqdm(total=self._steps, initial=self._saved_at, unit="step", disable=None, mininterval=1)

    def _on_step(self) -> bool:
        scores = [info["episode"]["r"] for info in self.locals["infos"] if "episode" in info]
        self.progress["games"] += [[self.num_timesteps, float(score)] for score in scores]
        if scores:
            self._bar.set_postfix(score=np.mean([score for _, score in self.progress["games"][-20:]]), refresh=False)
        return True

    def _on_rollout_start(self) -> None:  # Here, unlike at a step, all that was counted is in the buffer.
        steps = self.model.num_timesteps
        self._bar.update(steps - self._bar.n)
        if steps >= self._weighed_at + _WEIGH_EVERY:
            self._weigh()
        if self._every and steps >= self._saved_at + self._every:
            self._save()

    def _on_training_end(self) -> None:
        self._bar.update(self.model.num_timesteps - self._bar.n)
        self._bar.close()
        self._save()

    def _weigh(self) -> None:
        peak = max(self.progress["peak_buffer_bytes"], buffer_bytes(self.model.replay_buffer))
        self.progress["peak_buffer_bytes"], self._weighed_at = peak, self.model.num_timesteps

    def _save(self) -> None:
        self._weigh()
        self.progress["seconds"], self._saved_at = round(time.monotonic() - self._started, 1), self.model.num_timesteps
        if self._every:
            self._folder.save(self.model, self.progress)


def evaluate(agent: Agent, run: Run, n_games: int, epsilon: float = _EVALUATION_EPSILON) -> list[float]:
    """Unclipped scores of whole games, which are the same games for every run of one seed."""
    seed, training_epsilon = _EVALUATION_SEED + run.seed, agent.exploration_rate
    agent.set_random_seed(seed)
    agent.exploration_rate = epsilon
    env = run.make_env(seed, min(run.n_envs, n_games))
    scores, _ = evaluate_policy(agent, env, n_games, deterministic=False, return_episode_rewards=True)
    agent.exploration_rate = training_epsilon
    return np.asarray(scores, float).tolist()


def _finish(folder: RunFolder, agent: Agent, run: Run, progress: Progress, n_games: int) -> Summary:
    with replacing(folder.model) as partial:
        agent.save(partial)
    scores = evaluate(agent, run, n_games)
    if isinstance(agent.replay_buffer, CompressedReplayBuffer):
        agent.replay_buffer.flush()  # Its size then does not depend on how full the open segments happen to be.
    summary = {
        "steps": agent.num_timesteps,
        "mean_return": float(np.mean(scores)),
        "returns": scores,
        "buffer_bytes": buffer_bytes(agent.replay_buffer),
        **progress,
    }
    if isinstance(agent.replay_buffer, CompressedReplayBuffer):
        summary["buffer"] = agent.replay_buffer.stats()
    write_json(folder.summary, summary)
    return summary


def _learn_alone(agent: Agent, steps: int, callbacks: list[BaseCallback]) -> Progress:
    agent.learn(max(steps - agent.num_timesteps, 0), callbacks, reset_num_timesteps=False)
    return {}


def train(
    run: Run,
    out: Path,
    checkpoint_every: int | None = 25_000,
    eval_games: int = 12,
    learn: Callable[[Agent, int, list[BaseCallback]], Progress] = _learn_alone,
    n_envs: int | None = None,
) -> Summary:
    """Train from the last checkpoint in ``out``, if there is one; evaluate; and write the model and the summary.

    :param learn: trains an agent up to a number of steps, and gives any more entries for the summary.
    :param n_envs: of the agent, if not the recipe's.
    """
    whole_number("eval_games", eval_games)
    whole_number("checkpoint_every", 1 if checkpoint_every is None else checkpoint_every)
    folder, settings = RunFolder(out), {**dataclasses.asdict(run), "n_envs": n_envs or run.n_envs}
    folder.check(settings)
    if folder.summary.exists():
        return json.loads(folder.summary.read_text())
    agent, progress = folder.resume(run, n_envs)
    tracker = Tracker(folder, progress, run.steps, checkpoint_every)
    folder.record(settings)
    agent.set_logger(configure(str(out / "logs"), ["tensorboard"]))
    more = learn(agent, run.steps, [tracker, *([BufferStatsCallback()] if run.buffer != "stock" else [])])
    agent.logger.close()
    return _finish(folder, agent, run, tracker.progress | more, eval_games)
