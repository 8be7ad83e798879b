"""The actor's end of the link: it connects, reconnects, and passes on what its sender chooses."""

import asyncio
import logging
import ssl
import time
from collections.abc import Callable

from ..checks import require
from ..storage.clip import Clip
from ..storage.schema import Schema
from . import weights
from .channel import Channel
from .layers import LayerEncoder
from .protocol import NUMBER, STATUS, TO_ACTOR, Kind
from .report import Report
from .security import Endpoint
from .senders import Sender

_REPORT_EVERY = 1.0
_FIRST_WAIT, _LONGEST_WAIT = 0.05, 2.0

log = logging.getLogger("compressed_replay.remote")


class TurnedAwayError(ConnectionError):
    """One end will not work with the other, and trying again would not help."""


class Client:
    """All of it runs on the network thread; the actor only reads ``weights``, ``exploration_rate`` and the totals.

    :param tensor_sizes: of the actor's network.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        hello: bytes,
        schema: Schema,
        sender: Sender,
        tensor_sizes: list[int],
        slack: float,
        timeout: float,
        patience: float,
        on_finished: Callable[[], None],
    ) -> None:
        self.hello, self.schema, self.sender, self.tensor_sizes = hello, schema, sender, tensor_sizes
        self._endpoint, self._on_finished = endpoint, on_finished
        self._slack, self._timeout, self._patience = slack, timeout, patience
        self.weights: weights.Snapshot | None = None
        self.exploration_rate = 1.0
        self.reported = Report()
        self._channel: _Connection | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self._closed_bytes = (0, 0)

    @property
    def link_bytes(self) -> tuple[int, int]:
        """Sent and received."""
        (sent, received), channel = self._closed_bytes, self._channel
        return (sent + channel.bytes_out, received + channel.bytes_in) if channel else (sent, received)

    @property
    def _joined(self) -> _Connection | None:
        return self._channel if self._channel and self._channel.open and self._channel.greeted else None

    async def run(self) -> None:
        alone_since, wait, last_reason = time.monotonic(), _FIRST_WAIT, ""
        while True:
            reason, verdict, greeted = await self._visit()
            if verdict == "finished":
                self._on_finished()
                return
            if verdict != "retry":
                raise TurnedAwayError(f"Cannot work with the learner at {self._endpoint}. {reason}")
            if greeted:
                alone_since, wait, last_reason = time.monotonic(), _FIRST_WAIT, ""
            if time.monotonic() - alone_since > self._patience:
                raise ConnectionError(f"No learner at {self._endpoint} for {self._patience:g} seconds: {reason}")
            if reason != last_reason:
                log.warning("Waiting for the learner at %s: %s", self._endpoint, reason)
            await asyncio.sleep(wait)
            wait, last_reason = min(2 * wait, _LONGEST_WAIT), reason

    async def _visit(self) -> tuple[str, str, bool]:
        """One connection. Return why it ended, the verdict, and whether the learner had welcomed it."""
        endpoint, channel = self._endpoint, _Connection(self, self._slack, self._timeout)
        options = endpoint.tls_options(self._timeout)
        try:
            async with asyncio.timeout(self._timeout):
                await asyncio.get_running_loop().create_connection(
                    lambda: channel, endpoint.host, endpoint.port, **options
                )
        except ssl.SSLCertVerificationError as error:
            return f"Its certificate does not fit these credentials: {error.verify_message}.", "refused", False
        except OSError as error:
            return str(error) or type(error).__name__, "retry", False
        self._channel = channel
        try:
            while not (await asyncio.wait([channel.ended], timeout=_REPORT_EVERY))[0]:
                self._report()
        except asyncio.CancelledError:
            self._report()
            channel.close("The actor has finished.", "finished")
            await channel.drained()
            raise
        finally:
            self._closed_bytes, self._channel = self.link_bytes, None
        reason, verdict, by_peer = channel.ended.result()
        if not by_peer:
            await channel.drained()
        elif not channel.bytes_in:
            reason += " before any answer. Do both ends have credentials from one folder, or neither?"
        return reason, verdict, channel.greeted

    def offer(self, clips: list[Clip], cut_at: float, episodes: list[tuple[float, int]]) -> None:
        self.sender.report.add(Report(episodes=episodes))
        for clip in clips:
            self.sender.offer(clip, cut_at)
        if episodes:
            self._report()
        self.wake()

    def wake(self) -> None:
        """Send what can be sent, and set the alarm for what will be due."""
        channel = self._joined
        self.sender.expire(channel)
        if channel:
            channel.pump()
        if self._alarm:
            self._alarm.cancel()
        if (when := self.sender.expire(channel)) is not None:
            self._alarm = asyncio.get_running_loop().call_later(when - time.monotonic(), self.wake)
        if channel:
            channel.flush()

    def _report(self) -> None:
        report, channel = self.sender.report, self._joined
        if channel and report != Report():
            self.sender.report = Report()
            self.reported.add(report)
            channel.send(Kind.REPORT, report.pack())
            channel.flush()


class _Connection(Channel):
    def __init__(self, client: Client, slack: float, timeout: float) -> None:
        super().__init__(TO_ACTOR, slack, timeout)
        self.ended: asyncio.Future[tuple[str, str, bool]] = asyncio.get_running_loop().create_future()
        self._client = client
        self._weights: weights.Snapshot | None = None

    def on_open(self) -> None:
        self.send(Kind.HELLO, self._client.hello)

    def on_message(self, kind: Kind, data: bytes) -> None:
        client = self._client
        if kind == Kind.STATUS:
            (rate,) = STATUS.unpack(data)
            require(0 <= rate <= 1, "a rate of exploration is not between 0 and 1")
            client.exploration_rate, self.greeted = rate, True
        elif kind == Kind.STORED:
            client.sender.confirm(*NUMBER.unpack(data))
        elif kind == Kind.WEIGHTS:
            client.weights = self._weights = weights.decode(data, self._weights, client.tensor_sizes)
        else:
            client.sender.codec = LayerEncoder.from_message(client.schema, data)

    def on_room(self, size: int) -> bool:
        return self.greeted and self._client.sender.send(self, size)

    def on_data(self) -> None:
        self._client.wake()

    def on_close(self, reason: str, verdict: str, by_peer: bool) -> None:
        self._client.sender.disconnect()
        self.ended.set_result((reason, verdict, by_peer))
