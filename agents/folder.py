"""A run's folder: its settings, its last checkpoint and its summary."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from compressed_replay import CompressedReplayBuffer
from compressed_replay.storage.files import replacing

from .recipes import Agent, Run

Progress = dict[str, Any]  # Plain data that a run gathers as it goes.


def write_json(path: Path, data: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(data) + "\n")


class RunFolder:
    """A checkpoint is a folder that gets its name only once it is whole, so a kill at any moment leaves a good one."""

    def __init__(self, path: Path) -> None:
        self.path, self.summary, self.model = path, path / "summary.json", path / "model.zip"
        self._settings = path / "settings.json"

    def check(self, settings: dict[str, Any]) -> None:
        """Refuse settings other than those of the run that the folder holds, if any."""
        if self.checkpoint or self.summary.exists():
            saved = json.loads(self._settings.read_text())
            if changed := {name: value for name, value in saved.items() if settings.get(name) != value}:
                raise ValueError(f"{self.path} holds a run with {changed}. Give the same settings, or another --out.")

    def record(self, settings: dict[str, Any]) -> None:
        write_json(self._settings, settings)

    @property
    def run(self) -> Run:
        settings = json.loads(self._settings.read_text())
        return Run(**{field.name: settings[field.name] for field in dataclasses.fields(Run) if field.name in settings})

    @property
    def checkpoint(self) -> Path | None:
        return max(self.path.glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]), default=None)

    def save(self, agent: Agent, progress: Progress) -> None:
        partial, whole = self.path / "partial", self.path / f"checkpoint-{agent.num_timesteps}"
        if whole.exists():
            return
        shutil.rmtree(partial, ignore_errors=True)
        write_json(partial / "progress.json", progress)
        agent.save(partial / "model.zip")
        if isinstance(agent.replay_buffer, CompressedReplayBuffer):
            agent.replay_buffer.save(partial / "replay.safetensors")
        else:
            agent.save_replay_buffer(partial / "replay.pkl")
        partial.rename(whole)
        for older in set(self.path.glob("checkpoint-*")) - {whole}:
            shutil.rmtree(older)

    def resume(self, run: Run, n_envs: int | None = None) -> tuple[Agent, Progress]:
        """The agent as it was at the last checkpoint, with new games; or a new agent."""
        if (checkpoint := self.checkpoint) is None:
            return run.make_agent(n_envs), {}
        # With the run's own seed, the random draws of its first steps would come again.
        seed = (run.seed + int(checkpoint.name.split("-")[1])) % 2**31
        options: dict[str, Any] = {"replay_buffer_class": None} if run.buffer == "stock" else {}  # SB3 chooses.
        agent = run.algorithm_class.load(checkpoint / "model.zip", run.make_env(seed, n_envs), seed=seed, **options)
        if isinstance(agent.replay_buffer, CompressedReplayBuffer):
            agent.replay_buffer = agent.replay_buffer.load(checkpoint / "replay.safetensors", agent.device)
        else:
            agent.load_replay_buffer(checkpoint / "replay.pkl")
        assert agent.replay_buffer is not None
        _truncate_episodes(agent.replay_buffer)
        return agent, json.loads((checkpoint / "progress.json").read_text())


def _truncate_episodes(buffer: ReplayBuffer) -> None:
    """Keep n-step returns from running on from the newest transitions into games that start anew."""
    if buffer.size():
        n_rows, width = buffer.dones.shape
        newest = (buffer.pos - 1 - np.arange(buffer.n_envs // width)) % n_rows
        buffer.timeouts[newest] = np.maximum(buffer.timeouts[newest], 1 - buffer.dones[newest])
