"""Send transitions to a learner as one would add them to a buffer."""

import math
import threading
import time
import uuid
from types import TracebackType
from typing import Any, Self

from torch import nn

from ..arrays import Array
from ..checks import real_number, whole_number
from ..sb3.signature import Observations, Signature
from ..sb3.spaces import Space
from ..storage.clip import Clip
from ..storage.files import StrPath
from . import records, weights
from .client import Client
from .cutter import Cutter
from .greeting import Terms, check_schema
from .network_thread import NetworkThread
from .protocol import MAX_CLIP_STEPS, MAX_OPEN_CLIPS, MAX_UNCONFIRMED_CLIPS, pack_json
from .report import Report
from .security import DEFAULT_ADDRESS, Endpoint
from .senders import DeadlineSender, PatientSender, Sender

_MAX_ENVS = MAX_OPEN_CLIPS // 2


class Uplink:
    """The link of an ``Actor``, for a loop of your own. Use it in a ``with`` block, from one thread.

    :param deadline: seconds from the end of a clip until what has not left of it is dropped. Without
        one nothing is lost, and ``add`` waits when the link or the learner is behind.
    :param clip_steps: by default 256, or 64 with a deadline.
    :param network: is given the learner's weights by ``sync``.
    :param credentials: the ``actor.pem`` that any address but loopback needs.
    :param task: any text, such as the game's name. The learner's must be the same.
    :param timeout: seconds of no progress after which it connects anew.
    :param patience: seconds without a learner after which it raises ``ConnectionError``.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        address: str = DEFAULT_ADDRESS,
        *,
        n_envs: int = 1,
        deadline: float | None = None,
        clip_steps: int | None = None,
        network: nn.Module | None = None,
        credentials: StrPath | None = None,
        task: str = "",
        timeout: float = 60,
        patience: float = 3600,
    ) -> None:
        endpoint = Endpoint.parse(address, credentials, "actor")
        self._signature = Signature(observation_space, action_space, whole_number("n_envs", n_envs, most=_MAX_ENVS))
        schema, self._action_space, self._network = self._signature.schema, action_space, network
        check_schema(schema, deadline is not None)
        clip_steps = (256 if deadline is None else 64) if clip_steps is None else clip_steps
        self._cutter = Cutter(schema, n_envs, whole_number("clip_steps", clip_steps, most=MAX_CLIP_STEPS), self._check)

        self.finished = False  # Whether the learner has said that it needs no more.
        self._changed = threading.Condition()
        self._n_cut = self._n_settled = 0
        self._episodes: list[tuple[float, int]] = []
        self._synced: object = None
        if deadline is None:
            sender: Sender = PatientSender(schema, self._settle)
            self._most_unsettled, slack = n_envs + MAX_UNCONFIRMED_CLIPS + 0.0, 0.25
        else:
            sender = DeadlineSender(schema, self._settle, real_number("deadline", deadline, 0.001, 3600))
            self._most_unsettled, slack = math.inf, deadline / 8
        terms = Terms(observation_space, action_space, network, task).described()
        self._client = Client(
            endpoint,
            pack_json(**terms, name=uuid.uuid4().hex, deadline=deadline is not None),
            schema,
            sender,
            weights.code_counts(network) if network else [],
            slack,
            real_number("timeout", timeout, 0.1, 86400),
            real_number("patience", patience, 0, math.inf),
            self._finish,
        )
        self._thread = NetworkThread(self._client.run, lambda: self._settle(0))
        self._thread.start()
        self._closed = False

    @property
    def exploration_rate(self) -> float:
        """The learner's, or 1 until its first weights are in ``network``."""
        return self._client.exploration_rate if self._synced or self._network is None else 1.0

    def sync(self) -> None:
        """Put the newest weights that have arrived into ``network``."""
        if self._network and (snapshot := self._client.weights) and snapshot is not self._synced:
            snapshot.load_into(self._network)
            self._synced = snapshot

    def add(
        self,
        obs: Observations,
        next_obs: Observations,
        action: Array,
        reward: Array,
        done: Array,
        infos: list[dict[str, Any]],
    ) -> None:
        """As a replay buffer's ``add``. Once ``finished``, transitions go nowhere."""
        self._thread.check()
        if self._closed:
            raise ValueError("This uplink is closed.")
        clips = self._cutter.add(self._signature.step(obs, next_obs, action, reward, done, infos))
        self._episodes += [
            (float(info["episode"]["r"]), int(info["episode"]["l"])) for info in infos if "episode" in info
        ]
        if clips:
            self._offer(clips)
            self._wait(self._most_unsettled)

    def stats(self) -> dict[str, float]:
        """Bytes each way, and what became of the clips that had a deadline."""
        total, (sent, received) = Report(), self._client.link_bytes
        total.add(self._client.reported)
        total.add(self._client.sender.report)
        counts = {"clips_on_time": total.on_time, "clips_late": total.late, "clips_dropped": total.dropped}
        return {"bytes_sent": sent, "bytes_received": received, "clips": self._n_cut, **counts}

    def close(self, flush: bool = True) -> None:
        """:param flush: whether to wait until all that was added has arrived, or has missed its deadline."""
        self._closed = True
        try:
            if flush:
                self._offer(self._cutter.cut())
                self._wait(0)
        finally:
            self._thread.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self.close(flush=error is None)

    def _check(self, step: Array) -> None:
        if fault := records.fault_of(self._client.schema, step, self._action_space):
            raise ValueError(f"Cannot send this step: {fault}.")

    def _offer(self, clips: list[Clip]) -> None:
        self._n_cut += len(clips)
        episodes, self._episodes = self._episodes, []
        self._thread.call(self._client.offer, clips, time.monotonic(), episodes)

    def _wait(self, most_unsettled: float) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._n_cut - self._n_settled <= most_unsettled or self.finished or self._thread.error
            )
        self._thread.check()

    def _settle(self, count: int) -> None:
        with self._changed:
            self._n_settled += count
            self._changed.notify_all()

    def _finish(self) -> None:
        self.finished = True
        self._settle(0)
