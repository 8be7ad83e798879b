"""What transitions and weights cost on the wire, and how many transitions a learner takes in."""

import multiprocessing
import time
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.logger import Logger

from agents.folder import RunFolder
from compressed_replay import CompressedReplayBuffer
from compressed_replay.remote import Learner, Uplink, weights
from compressed_replay.remote.cutter import Cutter
from compressed_replay.remote.exact import ExactEncoder
from compressed_replay.remote.greeting import q_network
from compressed_replay.sb3.signature import Signature
from compressed_replay.storage.clip import Clip
from experiments import results
from experiments.rivals import zstd_bytes

from . import timing
from .link import ShapedLink
from .peers import GAMES, warm_up
from .streams import Recording, recorded

SOURCES = ("Pong", "MsPacman", "Enduro", "CarRacing")


def clips_of(recording: Recording, n_steps: int, clip_steps: int) -> Iterator[Clip]:
    signature = Signature(*recording.spaces, 1)
    cutter = Cutter(signature.schema, 1, clip_steps)
    for obs, next_obs, *rest in recording.transitions(n_steps):
        yield from cutter.add(signature.step(obs, next_obs, *rest))
    yield from cutter.cut()


def exact_bytes(recording: Recording, n_steps: int, clip_steps: int) -> int:
    """Of a new connection's exact clips: frames, codebook, actions, rewards and dones."""
    encoder = ExactEncoder(Signature(*recording.spaces, 1).schema)
    return sum(len(encoder.encode(clip)) for clip in clips_of(recording, n_steps, clip_steps))


def idle_learner(recording: Recording, **options: Any) -> Learner:
    """A learner on loopback that stores what it gets, and makes no updates."""

    class Spaces(gymnasium.Env[Any, Any]):
        observation_space, action_space = recording.spaces

        def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
            return self.observation_space.sample(), {}

    arguments: Any = {"replay_buffer_class": CompressedReplayBuffer, "policy_kwargs": {"net_arch": []}, "device": "cpu"}
    return Learner(DQN("MlpPolicy", Spaces(), **arguments), "127.0.0.1:0", updates_per_transition=0, **options)


def _replay(source: str, steps: int, address: str, part: int = 0, n_parts: int = 1, ready: Any = None) -> None:
    recording = recorded(source, steps)
    first = part * (steps // n_parts)
    own = Recording(
        recording.frames[recording.frame_before[first] :],
        *(array[first:] for array in (recording.actions, recording.rewards, recording.dones)),
    )
    exact_bytes(own, 300, 256)  # Loads the kernels.
    if ready:
        ready.wait()
    with Uplink(*recording.spaces, address) as link:
        for transition in own.transitions(steps // n_parts):
            link.add(*transition)


def _bytes_sent(source: str, steps: int) -> dict[str, float]:
    recording = recorded(source, steps)
    with idle_learner(recording) as learner, ShapedLink(learner.address, [(1, 4e6)]) as link:
        actor = multiprocessing.get_context("spawn").Process(target=_replay, args=(source, steps, link.address))
        actor.start()
        learner.learn(steps)
        actor.join()
    buffer, stats = learner.model.replay_buffer, learner.stats()
    assert isinstance(buffer, CompressedReplayBuffer)
    frames = recording.frames[: recording.frame_before[steps - 1] + 2]
    sizes = {
        "up": stats["bytes_in"],
        "down": stats["bytes_out"],
        "zstd": zstd_bytes(frames, chunk_frames=40),
        "kept": buffer.nbytes,
    }
    return {name: round(size / steps, 2) for name, size in sizes.items()}


def wire(sources: tuple[str, ...] = (*GAMES, "CarRacing"), steps: int = 100_000, out: Path = results.FOLDER) -> None:
    """Bytes a transition of exact clips over a socket, beside zstd on chunks of frames."""
    results.measure("wire", out, {"steps": steps}, {each: partial(_bytes_sent, each, steps) for each in sources})


def _weight_bytes(folder: Path, precisions: tuple[int, ...], n_updates: int) -> dict[str, Any]:
    timing.prepare()
    run = RunFolder(folder)
    agent, _ = run.resume(run.run)
    agent.set_logger(Logger(None, []))
    network = q_network(agent)
    before = [weights.Snapshot.of(network, precision) for precision in precisions]
    agent.train(n_updates, agent.batch_size)
    observations = agent.replay_buffer.sample(2000).observations  # type: ignore[union-attr]
    copy, rows = deepcopy(network), {}
    for precision, known in zip(precisions, before, strict=True):
        (snapshot := weights.Snapshot.of(network, precision)).load_into(copy)
        with torch.no_grad():
            agreement = (copy(observations).argmax(1) == network(observations).argmax(1)).float().mean()
        sizes = {"first": len(weights.encode(snapshot, None)), "update": len(weights.encode(snapshot, known))}
        rows[str(precision)] = sizes | {"agreement": round(float(agreement), 4)}
    return {"float32": 4 * sum(tensor.numel() for tensor in network.state_dict().values()), "precisions": rows}


def weight_bytes(
    runs: tuple[Path, ...], precisions: tuple[int, ...] = (2, 8, 32), n_updates: int = 1250, out: Path = results.FOLDER
) -> None:
    """What an actor's first weights and a later version cost, and how often its action is the learner's.

    :param runs: folders of finished DQN runs of ``python -m agents train``.
    """
    jobs = {RunFolder(run).run.game: partial(_weight_bytes, run, precisions, n_updates) for run in runs}
    results.measure("weight_bytes", out, {"n_updates": n_updates}, jobs)


def _intake_rate(source: str, steps: int, n_actors: int) -> dict[str, float]:
    timing.prepare()
    recording, context = recorded(source, steps), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    warm_up(recording)
    ready, steps = context.Barrier(n_actors + 1), steps // n_actors * n_actors
    with idle_learner(recording) as learner:
        parts = [(source, steps, learner.address, part, n_actors, ready) for part in range(n_actors)]
        actors = [context.Process(target=_replay, args=arguments) for arguments in parts]
        for actor in actors:
            actor.start()
        ready.wait()
        wall, cpu = time.perf_counter(), time.process_time()
        learner.learn(steps)
        rates = steps / np.array([time.perf_counter() - wall, time.process_time() - cpu])
        for actor in actors:
            actor.join()
    return {"a_second": round(rates[0]), "a_learner_cpu_second": round(rates[1])}


def intake(
    sources: tuple[str, ...] = SOURCES,
    actors: tuple[int, ...] = (1, 2, 16),
    steps: int = 64_000,
    out: Path = results.FOLDER,
) -> None:
    """Transitions a second that a learner takes in from processes that replay different parts of a recording."""
    jobs = {
        f"{source}/{count}": partial(timing.isolated, _intake_rate, source, steps, count)
        for source in sources
        for count in actors
    }
    results.measure("intake", out, {"steps": steps}, jobs)
