"""A TCP relay on loopback whose rate follows a trace, to stand in for a thin and changing link."""

import asyncio
import bisect
import itertools
import socket
import time
from collections import deque
from collections.abc import Sequence
from typing import Self

from compressed_replay.remote.network_thread import NetworkThread

Trace = Sequence[tuple[float, float]]  # Seconds, and bytes a second during them. The last rate lasts for ever.

_TICK = 0.005


class ShapedLink:
    """Each direction carries the trace's rate, shared by all connections, after ``delay`` seconds.

    Its queue has no limit, the worst case for a deadline: whatever a sender lets go holds up all that follows.
    """

    def __init__(self, learner_address: str, trace: Trace, delay: float = 0.01) -> None:
        self._port, self._delay = int(learner_address.rpartition(":")[2]), delay
        self.follow(trace)
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._socket.getsockname()[1]}"
        self._queues: list[deque[tuple[float, bytes, asyncio.StreamWriter]]] = [deque(), deque()]
        self._writers: set[asyncio.StreamWriter] = set()
        self._thread = NetworkThread(self._run, lambda: None)

    def follow(self, trace: Trace) -> None:
        """Start a trace now."""
        ends = list(itertools.accumulate((seconds for seconds, _ in trace), initial=time.monotonic()))[1:-1]
        self._schedule = ends, [rate for _, rate in trace]

    def rate(self, when: float) -> float:
        ends, rates = self._schedule
        return rates[bisect.bisect(ends, when)]

    def cut(self) -> None:
        """Break every connection, losing what is under way."""
        self._thread.call(self._cut)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.stop()
        self._thread.check()

    def _cut(self) -> None:
        while self._writers:
            self._writers.pop().transport.abort()

    async def _run(self) -> None:
        server = await asyncio.start_server(self._relay, sock=self._socket)
        allowances, then = [0.0, 0.0], time.monotonic()
        try:
            while True:
                await asyncio.sleep(_TICK)
                now = time.monotonic()
                for direction, queue in enumerate(self._queues):
                    allowances[direction] = _carry(queue, allowances[direction] + self.rate(now) * (now - then), now)
                then = now
        finally:
            server.close()
            self._cut()
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writers.add(writer)
        try:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        except OSError:
            writer.close()
            return
        self._writers.add(far_writer)
        for each in (writer, far_writer):
            each.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.gather(self._take(reader, far_writer, 0), self._take(far_reader, writer, 1))

    async def _take(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, direction: int) -> None:
        data = b"?"
        while data:
            try:
                data = await reader.read(1 << 16)
            except OSError:
                data = b""
            self._queues[direction].append((time.monotonic() + self._delay, data, writer))


def _carry(queue: deque[tuple[float, bytes, asyncio.StreamWriter]], allowance: float, now: float) -> float:
    """Deliver what the allowance covers, and return what may be carried over: an idle link saves nothing up."""
    while queue and queue[0][0] <= now:
        if allowance < 1:
            return allowance
        ready, data, writer = queue.popleft()
        if not data:
            writer.close()
        elif not writer.is_closing():
            count = int(min(allowance, len(data)))
            writer.write(data[:count])
            allowance -= count
            if count < len(data):
                queue.appendleft((ready, data[count:], writer))
    return 0.0
