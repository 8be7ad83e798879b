"""The learner's end of the link: it admits actors, assembles their clips, and sends weights and codecs."""

import asyncio
import json
import logging
import socket
import threading
from collections import Counter, deque
from typing import NamedTuple

from ..checks import require
from ..storage.clip import CodedClip
from ..storage.pages import Format
from ..storage.schema import Schema
from . import layers, weights
from .channel import Channel, Outgoing
from .exact import ExactDecoder
from .greeting import disagreement
from .protocol import (
    BEFORE_HELLO,
    END,
    MAX_OPEN_CLIPS,
    MAX_UNCONFIRMED_CLIPS,
    NUMBER,
    STATUS,
    TO_LEARNER,
    Kind,
    Outcome,
)
from .report import Report
from .security import Endpoint

_SLACK = 0.1
_MAX_STRANGERS = 64  # Connections that have not been admitted.
_MAX_OPEN_BYTES = _MAX_WAITING_BYTES = 64 << 20  # Of one actor's clips with a deadline,
_MAX_WAITING_CLIPS = 4096  # and how many of them may wait for the training thread.
_KEPT_CODECS = 4

log = logging.getLogger("compressed_replay.remote")


class Arrival(NamedTuple):
    """A clip for the training thread, which must hand it back to ``Peer.settle``."""

    peer: Peer
    number: int
    clip: CodedClip | layers.ReceivedClip
    n_bytes: int
    for_buffer: bool = True  # If not, it came only to fit the codec.


class Server:
    """All of it runs on the network thread, but for the two queues and the totals, which ``arrived`` guards."""

    def __init__(
        self, endpoint: Endpoint, terms: dict[str, str], schema: Schema, max_actors: int, timeout: float
    ) -> None:
        self.terms, self.schema, self.max_actors, self.timeout = terms, schema, max_actors, timeout
        self._endpoint, self.socket = endpoint, endpoint.listen()
        self.arrived = threading.Condition()
        self.patient: deque[Arrival] = deque()  # From actors that wait for the learner,
        self.hurried: deque[Arrival] = deque()  # and from those that do not.
        self.report, self.counts = Report(), Counter[str]()
        self.peers: set[Peer] = set()
        self.farewell = "The learner has stopped.", "retry"
        self.exploration_rate = 1.0
        self.weights: weights.Snapshot | None = None
        self.codec: layers.Version | None = None
        self._weight_messages: list[tuple[weights.Snapshot | None, bytes]] = []
        self._visits: set[asyncio.Task[None]] = set()

    @property
    def actors(self) -> list[Peer]:
        return [peer for peer in list(self.peers) if peer.greeted and peer.open]

    def totals(self) -> Counter[str]:
        with self.arrived:
            totals = self.counts.copy()
            for peer in self.peers:
                totals.update(bytes_in=peer.bytes_in, bytes_out=peer.bytes_out)
        return totals

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        self.socket.setblocking(False)
        try:
            while True:
                try:
                    connection, address = await loop.sock_accept(self.socket)
                except OSError as error:  # Out of file descriptors, perhaps. Those who are in go on.
                    log.warning("Cannot accept an actor: %s", error)
                    await asyncio.sleep(1)
                    continue
                if len(self._visits) - len(self.actors) >= _MAX_STRANGERS:
                    connection.close()
                    self.count(turned_away=1)
                else:
                    self._visits.add(task := loop.create_task(self._visit(connection, f"{address[0]}:{address[1]}")))
                    task.add_done_callback(self._visits.discard)
        finally:
            self.socket.close()
            for task in self._visits:
                task.cancel()
            await asyncio.gather(*self._visits, return_exceptions=True)

    async def _visit(self, connection: socket.socket, address: str) -> None:
        peer, options = Peer(self, address), self._endpoint.tls_options(self.timeout)
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(lambda: peer, connection, **options)
        except OSError as error:
            connection.close()
            log.warning("Turned away %s: the TLS handshake failed: %s", address, str(error) or type(error).__name__)
            self.count(turned_away=1)
            return
        with self.arrived:
            self.peers.add(peer)
        try:
            await peer.drained()
        except asyncio.CancelledError:
            peer.close(*self.farewell)
            await peer.drained()
        finally:
            with self.arrived:
                self.peers.remove(peer)
                self.counts.update(bytes_in=peer.bytes_in, bytes_out=peer.bytes_out)

    def count(self, **counts: int) -> None:
        with self.arrived:
            self.counts.update(counts)

    def deliver(self, arrival: Arrival) -> None:
        with self.arrived:
            (self.hurried if arrival.peer.has_deadline else self.patient).append(arrival)
            self.arrived.notify()

    def publish(self, exploration_rate: float, snapshot: weights.Snapshot | None, codec: layers.Version | None) -> None:
        if snapshot is not self.weights:
            self._weight_messages = []
        self.exploration_rate, self.weights, self.codec = exploration_rate, snapshot, codec
        for peer in self.actors:
            peer.send_status()
            peer.pump()

    def weights_message(self, known: weights.Snapshot | None) -> bytes:
        """Coded once for all the actors that know the same weights."""
        assert self.weights is not None
        message = next((message for base, message in self._weight_messages if base is known), None)
        if message is None:
            self._weight_messages.append((known, message := weights.encode(self.weights, known)))
        return message


class Peer(Channel):
    """One connection of one actor."""

    def __init__(self, server: Server, address: str) -> None:
        super().__init__(BEFORE_HELLO, _SLACK, server.timeout)
        self.name, self.has_deadline, self.faulty = "", False, False
        self._server, self._address, self._wants_weights = server, address, False
        self._decoder = ExactDecoder(server.schema)
        self._n_waiting = self._waiting_bytes = self._open_bytes = 0
        self._open_clips: dict[int, bytearray] = {}
        self._exact: Arrival | None = None  # The last exact clip with a deadline, which an END may follow.
        self._codecs: dict[int, Format] = {}
        self._codec: layers.Version | None = None
        self._weights: weights.Snapshot | None = None
        self._rate: float | None = None
        self._outgoing = {kind: Outgoing(kind, b"") for kind in (Kind.CODEC, Kind.WEIGHTS)}

    def on_message(self, kind: Kind, data: bytes) -> None:
        if kind == Kind.HELLO:
            self._greet(json.loads(data))
        elif kind == Kind.REPORT:
            with self._server.arrived:
                self._server.report.add(Report.unpack(data))
        elif kind == Kind.EXACT:
            arrival = Arrival(self, NUMBER.unpack_from(data)[0], self._decoder.parse(data[NUMBER.size :]), len(data))
            require(self.has_deadline or self._n_waiting < MAX_UNCONFIRMED_CLIPS, "too many clips are unconfirmed")
            self._exact = arrival if self.has_deadline else None
            self._deliver(arrival._replace(for_buffer=not self.has_deadline))
        elif kind == Kind.LAYER:
            self._open_clips.setdefault(NUMBER.unpack_from(data)[0], bytearray()).extend(data[NUMBER.size :])
            self._open_bytes += len(data) - NUMBER.size
            require(len(self._open_clips) <= MAX_OPEN_CLIPS and self._open_bytes <= _MAX_OPEN_BYTES, "too much is open")
        else:
            self._end_clip(*END.unpack(data))

    def _greet(self, hello: dict[str, object]) -> None:
        server = self._server
        if reason := disagreement(server.terms, hello):
            self.close(reason, "refused")
        elif len(server.actors) >= server.max_actors:
            self.close(f"The learner has all the {server.max_actors} actors that its max_actors allows.", "retry")
        else:
            self.name, self.has_deadline, self._wants_weights = (
                str(hello["name"])[:64],
                bool(hello["deadline"]),
                "network" in hello,
            )
            unused = () if self.has_deadline else (Kind.LAYER, Kind.END)
            self.limits = {kind: limit for kind, limit in TO_LEARNER.items() if kind not in unused}
            self.greeted = True
            self.send_status()
            log.info("The actor at %s has joined.", self._address)

    def _end_clip(self, number: int, outcome: int) -> None:
        data = bytes(self._open_clips.pop(number, b""))
        self._open_bytes -= len(data)
        if Outcome(outcome) == Outcome.EXACT:
            exact, self._exact = self._exact, None
            require(exact and exact.number == number, "a clip's exact codes are missing")
            assert exact is not None
            self._deliver(exact)
        elif outcome == Outcome.PROGRESSIVE:
            if clip := layers.parse(self._server.schema, data, self._codecs):
                self._deliver(Arrival(self, number, clip, len(data)))
            else:
                self._server.count(clips_dropped=1)

    def _deliver(self, arrival: Arrival) -> None:
        if self.has_deadline and (self._n_waiting >= _MAX_WAITING_CLIPS or self._waiting_bytes >= _MAX_WAITING_BYTES):
            self._server.count(clips_dropped=int(arrival.for_buffer))
            return
        self._n_waiting, self._waiting_bytes = self._n_waiting + 1, self._waiting_bytes + arrival.n_bytes
        self._server.deliver(arrival)

    def settle(self, arrival: Arrival, fault: str | None) -> None:
        self._n_waiting, self._waiting_bytes = self._n_waiting - 1, self._waiting_bytes - arrival.n_bytes
        if fault:
            self.close(f"A clip was malformed. {fault}", "refused")
        elif self.open and not self.has_deadline:
            self.send(Kind.STORED, NUMBER.pack(arrival.number))
            self.flush()

    def send_status(self) -> None:
        if (rate := round(self._server.exploration_rate, 3)) != self._rate:
            self._rate = rate
            self.send(Kind.STATUS, STATUS.pack(rate))

    def on_room(self, size: int) -> bool:
        """A codec goes before weights, and neither is queued: a slow link just skips versions."""
        server, outgoing = self._server, self._outgoing
        if self.has_deadline and outgoing[Kind.CODEC].done and (codec := server.codec) and codec is not self._codec:
            self._codec, outgoing[Kind.CODEC] = codec, Outgoing(Kind.CODEC, codec.message)
            self._codecs = dict([*self._codecs.items(), (codec.number, codec.format)][-_KEPT_CODECS:])
        if self._wants_weights and outgoing[Kind.WEIGHTS].done and server.weights is not self._weights:
            outgoing[Kind.WEIGHTS] = Outgoing(Kind.WEIGHTS, server.weights_message(self._weights))
            self._weights = server.weights
        for kind, message in outgoing.items():
            if not message.done:
                server.count(**{f"{kind.name.lower()}_bytes": self.send_piece(message, size)})
                return True
        return False

    def on_close(self, reason: str, verdict: str, by_peer: bool) -> None:
        if by_peer or (reason, verdict) == self._server.farewell:
            log.info("The actor at %s has left: %s", self._address, reason)
        else:
            log.warning("Turned away %s: %s", self._address, reason)
            self._server.count(turned_away=1)
