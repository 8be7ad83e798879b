"""The commands that train one agent, alone or as actors and a learner."""

import secrets
from pathlib import Path
from typing import Annotated, Literal

import tyro
from stable_baselines3.common.callbacks import BaseCallback

from compressed_replay.atari import game_name
from compressed_replay.checks import whole_number
from compressed_replay.remote import Actor, Learner
from compressed_replay.remote.security import DEFAULT_ADDRESS

from . import train as training
from .folder import Progress
from .recipes import Agent, Run

FlatRun = Annotated[Run, tyro.conf.arg(name="")]


def _say(summary: training.Summary, out: Path) -> None:
    print(
        f"Mean return {summary['mean_return']:,.1f} over {len(summary['returns'])} games, after {summary['steps']:,} "
        f"steps with a buffer of {summary['buffer_bytes'] / 1e6:,.1f} MB. See {out / 'summary.json'}."
    )


def train(run: FlatRun, out: Path, checkpoint_every: int = 25_000, eval_games: int = 12) -> None:
    """Train an agent on an Atari game. The same command resumes it from its last checkpoint.

    Args:
        out: The folder for checkpoints, TensorBoard logs, model.zip and summary.json.
        checkpoint_every: In steps.
        eval_games: Whole games to play at the end.
    """
    _say(training.train(run, out, checkpoint_every, eval_games), out)


def learner(
    run: FlatRun,
    out: Path,
    address: str = DEFAULT_ADDRESS,
    credentials: Path | None = None,
    updates_per_transition: float = 0.25,
    weights_every: int = 5000,
    checkpoint_every: int = 25_000,
    eval_games: int = 12,
) -> None:
    """Train an agent on what actors send. The same command resumes it from its last checkpoint.

    Args:
        out: The folder for checkpoints, TensorBoard logs, model.zip and summary.json.
        address: Where to listen, as host:port.
        credentials: The learner.pem that any address but loopback needs.
        updates_per_transition: Both recipes make one update for every four transitions.
        weights_every: The transitions between two versions of the weights.
        checkpoint_every: In steps.
        eval_games: Whole games to play at the end.
    """

    def learn(agent: Agent, steps: int, callbacks: list[BaseCallback]) -> Progress:
        rates = {"updates_per_transition": updates_per_transition, "weights_every": weights_every}
        with Learner(agent, address, credentials=credentials, task=run.game, **rates) as server:  # type: ignore[arg-type]
            print(f"Listening for actors at {server.address}.", flush=True)
            server.learn(steps, callbacks)
        return {"remote": server.stats()}

    _say(training.train(run, out, checkpoint_every, eval_games, learn, n_envs=1), out)


def actor(
    game: str,
    address: str = DEFAULT_ADDRESS,
    credentials: Path | None = None,
    deadline: float | None = None,
    steps: int | None = None,
    envs: int = 1,
    algorithm: Literal["dqn", "qrdqn"] = "dqn",
    recipe: Literal["auto", "small", "zoo"] = "auto",
    seed: int | None = None,
) -> None:
    """Play for a learner, until it has finished.

    Args:
        game: The learner's.
        address: The learner's, as host:port.
        credentials: The actor.pem that any address but loopback needs.
        deadline: Seconds that a clip has to leave in. Without one, nothing is lost and a slow link slows the actor.
        steps: Stop after so many.
        envs: Games to play side by side.
        algorithm: The learner's.
        recipe: The learner's. Name it if only one of the two has a GPU.
        seed: By default a new one, so that no two actors play alike.
    """
    seed = secrets.randbits(30) if seed is None else seed
    agent = Run(game, seed=seed, algorithm=algorithm, recipe=recipe).make_agent(whole_number("envs", envs))
    stats = Actor(agent, address, credentials=credentials, deadline=deadline, task=game_name(game)).run(steps)
    print(", ".join(f"{name.replace('_', ' ')} {value:,}" for name, value in stats.items()))
