"""Messages over a stream, in pieces small enough that little is ever queued beyond recall.

A frame is a u8 kind, whose top bit says that the message goes on, a u16 size, and that many bytes.
Messages of different kinds may interleave.
"""

import asyncio
import json
import struct
import time
from collections import deque
from collections.abc import Callable, Mapping

from ..checks import DamagedError, parsing, require
from .protocol import MAX_TEXT, NUMBER, Kind, pack_json

_HEADER = struct.Struct("<BH")
_MORE = 0x80
_LEAST_PIECE, _MOST_PIECE = 256, 16 << 10
_MAX_BYE_BYTES = 16 << 10
_MAX_UNREAD_BYTES = 64 << 20
_MAX_WINDOW = 16 << 20
_PULSE = 1.0  # Seconds between signs of life, short enough for the peer's timeout too.
_LINGER = 2.0  # Closing at once could reset the connection before the peer has read why.


class Window:
    """How much may be under way: what the peer has acknowledged within a round trip and ``slack`` seconds.

    So bytes queue for about ``slack`` seconds, whatever the link's rate.
    """

    def __init__(self, slack: float) -> None:
        self.sent = self.acknowledged = 0
        self._slack = slack
        self._recent: deque[tuple[float, int]] = deque()  # When an acknowledgement came, and the count before it.
        self._round_trips: deque[float] = deque(maxlen=8)
        self._timed: tuple[int, float] | None = None

    def send(self, n_bytes: int, now: float) -> None:
        if self.sent == self.acknowledged:  # Only bytes that meet no queue show the round trip.
            self._timed = self.sent + n_bytes, now
        self.sent += n_bytes

    def acknowledge(self, n_bytes: int, now: float) -> None:
        self._recent.append((now, self.acknowledged))
        self.acknowledged += n_bytes
        if self._timed and self._timed[0] <= self.acknowledged:
            self._round_trips.append(now - self._timed[1])
            self._timed = None

    def room(self, now: float) -> int:
        """The size of the next piece, or 0 to wait."""
        since = now - min(self._round_trips, default=0) - self._slack
        while self._recent and self._recent[0][0] < since:
            self._recent.popleft()
        delivered = self.acknowledged - self._recent[0][1] if self._recent else 0
        free = min(max(delivered, _LEAST_PIECE), _MAX_WINDOW) - (self.sent - self.acknowledged)
        return min(max(min(free, delivered // 8), _LEAST_PIECE), _MOST_PIECE) if free > 0 else 0


class Outgoing:
    """A long message, and how much of it has left."""

    def __init__(self, kind: Kind, data: bytes) -> None:
        self.kind, self.data, self.sent = kind, data, 0

    @property
    def done(self) -> bool:
        return self.sent == len(self.data)


class Channel(asyncio.Protocol):
    """One end of a connection. Subclasses handle messages, and send when there is room. Use it on its loop only.

    :param timeout: the seconds after which a peer that is silent, takes nothing in or has not been greeted is stalled.
    """

    def __init__(self, limits: Mapping[Kind, int], slack: float, timeout: float) -> None:
        self.limits, self.window, self._timeout = limits, Window(slack), timeout
        self.greeted = False
        self.open = False
        self.bytes_in = self.bytes_out = 0
        self._received = 0
        self._unparsed, self._unwritten = bytearray(), bytearray()
        self._lost = asyncio.Event()
        self._partial: dict[int, bytearray] = {}
        self._awaited: deque[tuple[int, Callable[[], None]]] = deque()

    def on_open(self) -> None:
        """The connection is made."""

    def on_message(self, kind: Kind, data: bytes) -> None:
        """Handle a whole message. Whatever a parser raises here turns the peer away."""

    def on_room(self, size: int) -> bool:
        """Send a piece of up to ``size`` bytes. Return whether there was one."""
        return False

    def on_data(self) -> None:
        """Some bytes have been handled, which may have made room."""
        self.pump()

    def on_close(self, reason: str, verdict: str, by_peer: bool) -> None:
        """Called once. See ``Kind.BYE`` for the verdict."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport, self._loop, self.open = transport, asyncio.get_running_loop(), True
        self._opened_at = self._heard_at = self._moved_at = time.monotonic()
        self._timer = self._loop.call_later(min(self._timeout / 4, _PULSE), self._check_pulse)
        self.on_open()
        self.pump()

    def connection_lost(self, error: Exception | None) -> None:
        self._end(f"the connection was lost{f' ({error})' if error else ''}", "retry", by_peer=True)
        self._timer.cancel()
        self._lost.set()

    async def drained(self) -> None:
        """Wait until the socket is closed, which is at most a moment after ``close``."""
        await self._lost.wait()

    def data_received(self, data: bytes) -> None:
        if not self.open:
            return
        self._unparsed += data
        self.bytes_in += len(data)
        self._heard_at, received = time.monotonic(), self._received
        try:
            with parsing():
                self._parse()
        except DamagedError as error:
            self.close(f"A message was malformed. {error}", "refused")
        if self.open and self._received != received:
            self._acknowledge()
        self.on_data()

    def _parse(self) -> None:
        while self.open and len(self._unparsed) >= _HEADER.size:
            first, size = _HEADER.unpack_from(self._unparsed)
            kind, end = first & ~_MORE, _HEADER.size + size
            limit = {Kind.ACK: NUMBER.size, Kind.BYE: _MAX_BYE_BYTES, **self.limits}.get(kind)
            require(limit is not None, f"no message of kind {kind} is expected now")
            message = self._partial.setdefault(kind, bytearray())
            require(len(message) + size <= (limit or 0), f"a {Kind(kind).name} message is over {limit:,} bytes")
            if len(self._unparsed) < end:
                return
            message += self._unparsed[_HEADER.size : end]
            del self._unparsed[:end]
            self._received += end if kind != Kind.ACK else 0
            if not first & _MORE:
                self._handle(Kind(kind), bytes(self._partial.pop(kind)))

    def _handle(self, kind: Kind, data: bytes) -> None:
        if kind == Kind.ACK:
            window = self.window
            count = (NUMBER.unpack(data)[0] - window.acknowledged) % 2**32
            require(count <= window.sent - window.acknowledged, "more was acknowledged than was sent")
            if count:
                self._moved_at = self._heard_at
                window.acknowledge(count, self._heard_at)
            while self._awaited and self._awaited[0][0] <= window.acknowledged:
                self._awaited.popleft()[1]()
        elif kind == Kind.BYE:
            bye = json.loads(data)
            reason = "".join(filter(str.isprintable, bye["reason"][:MAX_TEXT]))
            self._end(reason, str(bye["verdict"]), by_peer=True)
            self._transport.close()
        else:
            self.on_message(kind, data)

    def send(self, kind: Kind, data: bytes, more: bool = False) -> None:
        """Queue one frame, room or not. It leaves with the next ``flush``."""
        self._unwritten += _HEADER.pack(kind | _MORE * more, len(data)) + data
        if kind != Kind.ACK:
            now = time.monotonic()
            self._moved_at = now if self.window.sent == self.window.acknowledged else self._moved_at
            self.window.send(_HEADER.size + len(data), now)

    def send_piece(self, message: Outgoing, size: int) -> int:
        piece = message.data[message.sent : message.sent + size]
        message.sent += len(piece)
        self.send(message.kind, piece, more=not message.done)
        return len(piece)

    def when_received(self, callback: Callable[[], None]) -> None:
        """Call back once the peer has all that was sent so far."""
        self._awaited.append((self.window.sent, callback))

    def pump(self) -> None:
        """Send what there is room for."""
        while self.open and (size := self.window.room(time.monotonic())) and self.on_room(size):
            self.flush()  # Now, since the next piece may take a while to code.
        self.flush()

    def flush(self) -> None:
        if self._unwritten and not self._transport.is_closing():
            self.bytes_out += len(self._unwritten)
            self._transport.write(bytes(self._unwritten))
        self._unwritten.clear()
        if self._transport.get_write_buffer_size() > _MAX_UNREAD_BYTES:
            self._transport.abort()

    def _acknowledge(self) -> None:
        self.send(Kind.ACK, NUMBER.pack(self._received % 2**32))

    def _check_pulse(self) -> None:
        waited_since = self._moved_at if self.window.sent > self.window.acknowledged else self._heard_at
        if time.monotonic() - (waited_since if self.greeted else self._opened_at) > self._timeout:
            self.close(f"The connection stalled for over {self._timeout:g} seconds.", "retry")
        else:
            self._timer = self._loop.call_later(min(self._timeout / 4, _PULSE), self._check_pulse)
            self._acknowledge()
            self.pump()

    def close(self, reason: str, verdict: str) -> None:
        """Tell the peer why, and take in nothing more."""
        if self.open:
            self.send(Kind.BYE, pack_json(reason=reason[:MAX_TEXT], verdict=verdict))
            self.flush()
            self._end(reason, verdict, by_peer=False)

    def _end(self, reason: str, verdict: str, by_peer: bool) -> None:
        if self.open:
            self.open = False
            self._timer.cancel()
            self._timer = self._loop.call_later(_LINGER, self._transport.abort)
            self._partial.clear()
            self.on_close(reason, verdict, by_peer)
