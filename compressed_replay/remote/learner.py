"""Train an SB3 DQN on the transitions that actors send."""

import dataclasses
import time
from types import TracebackType
from typing import Any, Self

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback

from ..checks import DamagedError, real_number, whole_number
from ..sb3.buffer import CompressedReplayBuffer
from ..storage.clip import CodedClip
from ..storage.files import StrPath
from .fitter import Fitter
from .greeting import Terms, check_schema, q_network
from .intake import Intake
from .network_thread import NetworkThread
from .security import DEFAULT_ADDRESS, Endpoint
from .server import Arrival, Server
from .weights import Snapshot

_ROUND_STEPS = 256  # The most transitions trained on between two looks at the link,
_ROUND_SECONDS = 0.2  # and the longest that this may take.


class Learner:
    """Listens for actors from when it is made until ``close``. Use it in a ``with`` block.

    :param model: a DQN or QR-DQN with one env, which is never stepped, and a ``CompressedReplayBuffer``.
    :param address: port 0 takes any free one; see the ``address`` attribute.
    :param credentials: the ``learner.pem`` that any address but loopback needs.
    :param updates_per_transition: by default what the model's ``gradient_steps`` and ``train_freq`` give.
    :param weights_every: the transitions between two versions of the weights.
    :param weight_precision: at least how many steps of their grid make up the weights' root mean square.
    :param fit_steps: of the first fit of the progressive codec. A refresh takes a third as many.
    :param refresh_every: the most transitions between two fits.
    :param task: any text, such as the game's name. Actors with another are turned away.
    :param timeout: seconds of no progress after which an actor is turned away.
    """

    def __init__(
        self,
        model: OffPolicyAlgorithm,
        address: str = DEFAULT_ADDRESS,
        *,
        credentials: StrPath | None = None,
        updates_per_transition: float | None = None,
        weights_every: int = 5000,
        weight_precision: float = 8,
        fit_steps: int = 3000,
        refresh_every: int = 100_000,
        task: str = "",
        max_actors: int = 256,
        timeout: float = 60,
    ) -> None:
        self.model, self._network, buffer = model, q_network(model), model.replay_buffer
        if not isinstance(buffer, CompressedReplayBuffer):
            raise TypeError("A learner needs a model built with replay_buffer_class=CompressedReplayBuffer.")
        if type(buffer).add is not CompressedReplayBuffer.add:
            raise TypeError(f"Clips go into the buffer whole, so {type(buffer).__name__}.add would never be called.")
        if buffer.n_envs != 1:
            raise ValueError(f"The learner's model has {buffer.n_envs} envs. Give it one: the actors do the playing.")
        if updates_per_transition is None:
            steps, (frequency, unit) = model.gradient_steps, model.train_freq  # type: ignore[misc]
            if steps >= 0 and unit.value != "step":  # type: ignore[union-attr]
                raise ValueError("The model's train_freq counts episodes, so give updates_per_transition.")
            updates_per_transition = 1 if steps < 0 else steps / frequency
        self._ratio = real_number("updates_per_transition", updates_per_transition, 0, 1e4)
        self._weights_every = whole_number("weights_every", weights_every)
        self._precision = real_number("weight_precision", weight_precision, 0.5, 1024)
        self._buffer, self._intake = buffer, Intake(buffer, keeps_backlog=True)
        check_schema(self._intake.schema, deadline=False)
        self._fitter = Fitter(
            buffer, whole_number("fit_steps", fit_steps), whole_number("refresh_every", refresh_every)
        )
        self._backlog = (
            self._intake.backlog
        )  # Transitions that are in the buffer, but not yet in the model's count of steps.
        self._updates_owed = 0.0
        self._snapshot, self._snapshot_at = Snapshot.of(self._network, self._precision), self._clock

        endpoint = Endpoint.parse(address, credentials, "learner")
        terms = Terms(model.observation_space, model.action_space, self._network, task).described()
        limits = whole_number("max_actors", max_actors, most=4096), real_number("timeout", timeout, 0.1, 86400)
        self._server = server = Server(endpoint, terms, self._intake.schema, *limits)
        self.address = str(dataclasses.replace(endpoint, port=server.socket.getsockname()[1]))
        self._thread, self._closed = NetworkThread(server.run, lambda: None), False
        self._publish()
        self._thread.start()

    @property
    def _clock(self) -> tuple[int, int]:
        return self.model.num_timesteps, self.model._n_updates

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_seconds: float = 10,
        tb_log_name: str = "learner",
    ) -> None:
        """Train until the model has counted ``total_timesteps`` transitions, those of earlier runs included.

        It also ends when a callback says so, or when another thread calls ``close``.
        """
        model = self.model
        if self._closed:
            raise ValueError("This learner is closed.")
        if model.replay_buffer is not self._buffer:
            raise ValueError("The model's buffer was replaced. Load it before making the Learner.")
        remaining = max(whole_number("total_timesteps", total_timesteps) - model.num_timesteps, 0)
        total, hooks = model._setup_learn(remaining, callback, False, tb_log_name, False)
        hooks.on_training_start({"self": model, "total_timesteps": total}, {})
        logged_at, going = time.monotonic(), True
        while going and model.num_timesteps < total and not self._closed:
            self._thread.check()
            hooks.on_rollout_start()
            self._take_in()
            going = self._train(total, hooks if callback else None)
            hooks.on_rollout_end()
            self._publish()
            if time.monotonic() - logged_at >= log_seconds:
                self._log()
                logged_at = time.monotonic()
        self._intake.flush()
        self._log()
        hooks.on_training_end()

    def _take_in(self) -> None:
        """Actors without a deadline are held to the pace of training. The others cannot be."""
        server = self._server
        with server.arrived:
            if not (self._backlog or server.patient or server.hurried):
                server.arrived.wait(_ROUND_SECONDS)
        for _ in range(len(server.hurried)):
            self._store(server.hurried.popleft())
        while server.patient and len(self._backlog) < _ROUND_STEPS:
            self._store(server.patient.popleft())

    def _store(self, arrival: Arrival) -> None:
        peer, clip, fault = arrival.peer, arrival.clip, None
        if peer.faulty:
            return
        try:
            if not isinstance(clip, CodedClip):
                self._intake.add_progressive(clip)
            elif not arrival.for_buffer:
                self._fitter.offer(clip)
            elif peer.has_deadline:
                self._intake.add_exact(clip.decoded())
            else:
                self._intake.add_exact(clip.decoded(), peer.name, arrival.number)
        except DamagedError as error:
            peer.faulty, fault = True, str(error)
        self._thread.call(peer.settle, arrival, fault)

    def _train(self, total: int, hooks: BaseCallback | None) -> bool:
        """Count transitions as SB3 counts env steps, with the updates that they earn. Return whether to go on."""
        model, until = self.model, time.monotonic() + _ROUND_SECONDS
        for step in range(min(len(self._backlog), total - model.num_timesteps, _ROUND_STEPS)):
            record = self._backlog.popleft()
            model.num_timesteps += 1
            infos = [{}] if step else self._take_episodes()
            if hooks:
                hooks.update_locals(self._locals_of(record, infos))
                if not hooks.on_step():
                    return False
            model._update_current_progress_remaining(model.num_timesteps, total)
            model._on_step()
            self._updates_owed += self._ratio if model.num_timesteps > model.learning_starts else 0
            if self._updates_owed >= 1:
                count, self._updates_owed = divmod(self._updates_owed, 1)
                model.train(gradient_steps=int(count), batch_size=model.batch_size)
                if time.monotonic() > until:
                    break
        return True

    def _locals_of(self, record: Any, infos: list[dict[str, Any]]) -> dict[str, Any]:
        """What callbacks find in SB3's own loop, with one env, but for the observations."""
        actions = record["actions"].reshape(1, *self.model.action_space.shape or ())
        outcome = {"rewards": np.array([record["rewards"]]), "dones": np.array([record["dones"] != 0]), "infos": infos}
        return {"actions": actions, "buffer_actions": actions, "replay_buffer": self._buffer, **outcome}

    def _take_episodes(self) -> list[dict[str, Any]]:
        with self._server.arrived:
            episodes, self._server.report.episodes = self._server.report.episodes, []
        infos: list[dict[str, Any]] = [{"episode": {"r": score, "l": length}} for score, length in episodes]
        self.model._update_info_buffer(infos)
        self.model._episode_num += len(infos)
        return infos or [{}]

    def _publish(self) -> None:
        (steps, updates), (steps_then, updates_then) = self._clock, self._snapshot_at
        if steps >= steps_then + self._weights_every and updates > updates_then:
            self._snapshot, self._snapshot_at = Snapshot.of(self._network, self._precision), self._clock
        self._fitter.tend(steps, self._network if updates else None)
        rate = getattr(self.model, "exploration_rate") if steps > self.model.learning_starts else 1.0  # noqa: B009
        self._thread.call(self._server.publish, rate, self._snapshot, self._fitter.codec)

    def stats(self) -> dict[str, float]:
        """Totals since it was made; ``docs/remote.md`` lists the keys. They are logged under ``remote/``."""
        totals, report = self._server.totals() + self._intake.counts, self._server.report
        names = ("transitions", "bytes_in", "bytes_out", "weights_bytes", "codec_bytes", "turned_away")
        return {
            "actors": len(self._server.actors),
            **{name: totals[name] for name in (*names, "clips_exact", "clips_progressive")},
            "clips_dropped": totals["clips_dropped"] + report.dropped,
            "clips_late": report.late,
            "mean_lateness": report.lateness / max(report.late, 1),
            "mean_channels": totals["channels"] / max(totals["clips_progressive"], 1),
            "codec_fits": self._fitter.n_fits,
            "backlog": len(self._backlog),
        }

    def _log(self) -> None:
        for name, value in self.stats().items():
            self.model.logger.record(f"remote/{name}", value)
        self.model.dump_logs()

    def close(self, finished: bool = True) -> None:
        """:param finished: whether the actors should stop, rather than wait for a learner to come back."""
        if finished:
            self._server.farewell = "The learner has finished.", "finished"
        self._closed = True
        self._thread.stop()
        self._fitter.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self.close(finished=error is None)
