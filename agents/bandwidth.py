"""Return against bandwidth: every clip progressively, beside fewer clips exactly."""

from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from compressed_replay import CompressedReplayBuffer
from compressed_replay.atari import game_name
from compressed_replay.checks import real_number
from compressed_replay.remote import layers
from compressed_replay.remote.cutter import Cutter
from compressed_replay.remote.exact import ExactDecoder, ExactEncoder
from compressed_replay.remote.fitter import Fitter
from compressed_replay.remote.greeting import q_network
from compressed_replay.remote.intake import Intake
from compressed_replay.remote.senders import EXACT_SHARE
from compressed_replay.sb3.signature import Signature
from compressed_replay.storage.clip import Clip
from experiments.tables import markdown

from .folder import Progress
from .plots import draw, returns_by_bandwidth
from .recipes import Agent, Run
from .sweep import Outcome, Sweep, outcome_of
from .tables import LINK_NAMES, bandwidth_table
from .train import train

_CLIP_STEPS = 64

_encoder_of = lru_cache(maxsize=1)(layers.LayerEncoder.from_message)


class MeteredLink:
    """Stands in for an agent's buffer, and lets ``rate`` bytes an env step through to a real one.

    It uses the wire's own codecs, but counts steps rather than seconds, so that runs repeat. Weights are free.
    """

    def __init__(self, agent: Agent, rate: float, progressive: bool, fit_steps: int) -> None:
        both_spaces = agent.observation_space, agent.action_space
        self.buffer = CompressedReplayBuffer(
            agent.buffer_size, *both_spaces, agent.device, **agent.replay_buffer_kwargs
        )
        self.sample, self.intake, self.n_bytes = self.buffer.sample, Intake(self.buffer), 0
        self._agent, self._rate, self._signature = agent, rate, Signature(*both_spaces, agent.n_envs)
        self._schema = schema = self._signature.schema
        self._cutter = Cutter(schema, agent.n_envs, _CLIP_STEPS)
        self._encoder, self._decoder = ExactEncoder(schema), ExactDecoder(schema)
        self._fitter = Fitter(self.buffer, fit_steps, refresh_every=100_000) if progressive else None
        self._allowance = self._exact_allowance = 0.0
        self._n_clips = 0

    def add(self, obs: Any, next_obs: Any, *rest: Any) -> None:
        clips = self._cutter.add(self._signature.step(obs, next_obs, *rest))
        self._n_clips += bool(clips)
        for i in range(len(clips)):  # In turns, so that no env is always the one left out.
            self._send(clips[(i + self._n_clips) % len(clips)])

    def _send(self, clip: Clip) -> None:
        version, earned = self._fitter and self._fitter.codec, self._rate * len(clip.records)
        self._exact_allowance += earned * (EXACT_SHARE if version else 1)
        self._allowance += earned * (1 - EXACT_SHARE) if version else 0
        if self._exact_allowance > 0:
            self._send_exact(clip)
        elif version:
            data, ends = _encoder_of(self._schema, version.message).encode(clip)
            size = max((end for end in ends if end <= self._allowance), default=0)
            self._allowance, self.n_bytes = self._allowance - size, self.n_bytes + size
            if size == len(data):  # What the channels leave goes to exact codes, as on a real link.
                self._allowance, self._exact_allowance = 0, self._exact_allowance + self._allowance
            if received := layers.parse(self._schema, data[:size], {version.number: version.format}):
                self.intake.add_progressive(received)

    def _send_exact(self, clip: Clip) -> None:
        data = self._encoder.encode(clip)
        self._exact_allowance, self.n_bytes = self._exact_allowance - len(data), self.n_bytes + len(data)
        coded, agent = self._decoder.parse(data), self._agent
        self.intake.add_exact(coded.decoded())
        if self._fitter:
            self._fitter.offer(coded)
            self._fitter.tend(agent.num_timesteps, q_network(agent) if agent._n_updates else None)
            self._fitter.wait()


def _train(run: Run, rate: float, progressive: bool, fit_steps: int, out: Path, eval_games: int) -> Outcome:
    def learn(agent: Agent, steps: int, callbacks: list[BaseCallback]) -> Progress:
        link = agent.replay_buffer = MeteredLink(agent, rate, progressive, fit_steps)  # type: ignore[assignment]
        agent.learn(steps, callbacks[:1], reset_num_timesteps=False)
        counts = link.intake.counts
        channels = counts["channels"] / max(counts["clips_progressive"], 1)
        return {"link": {"used": link.n_bytes / steps, "stored": counts["transitions"] / steps, "channels": channels}}

    summary = train(run, out, None, eval_games, learn)
    return outcome_of(summary) | summary["link"]


def bandwidth(
    game: str = "MsPacman",
    rates: tuple[float, ...] = (4, 16),
    seeds: tuple[int, ...] = (0, 1, 2),
    steps: int = 100_000,
    fit_steps: int = 3000,
    bfloat16: bool = False,
    eval_games: int = 24,
    workers: int = 1,
    out: Path = Path("runs/bandwidth"),
    results: Path | None = None,
) -> None:
    """Train the small recipe on what a thin link lets through, and plot return against its rate. It resumes by runs.

    Args:
        rates: Bytes that the link carries for each env step.
        bfloat16: Faster on CPUs with AVX512-BF16, far slower on others.
        workers: Runs at a time. With 0, only plot what has finished.
        out: The folder for the runs and the plot.
        results: The folder for bandwidth.json, if not --out.
    """
    fixed = {
        "game": game_name(game),
        "steps": steps,
        "fit_steps": fit_steps,
        "bfloat16": bfloat16,
        "eval_games": eval_games,
    }
    grid = {"rates": [real_number("rate", rate, 1, 1e6) for rate in rates], "seeds": seeds}
    sweep, jobs = Sweep("bandwidth", results or out, fixed, grid, workers), {}
    for seed in seeds:
        run = Run(game, steps, seed, recipe="small", bfloat16=bfloat16)
        for rate in rates:
            for link in LINK_NAMES:
                folder = out / f"{link}-{rate:g}-{seed}"
                jobs[f"{link}/{rate:g}/{seed}"] = partial(
                    _train, run, rate, link == "progressive", fit_steps, folder, eval_games
                )
    sweep.run(jobs)
    print(markdown(bandwidth_table(sweep.data)))
    draw(sweep.data, out, returns_by_bandwidth)
