"""An event loop in a thread of its own, so that neither stepping envs nor training holds up the link."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from typing import Any

_GRACE_SECONDS = 5.0  # For saying goodbye to peers, after which the loop stops whatever it waits for.


class NetworkThread:
    """Runs ``main`` until ``stop``, or until it or a callback fails. That error is kept for the owner to raise."""

    def __init__(self, main: Callable[[], Coroutine[Any, Any, None]], on_error: Callable[[], None]) -> None:
        self.error: BaseException | None = None
        self._on_error = on_error
        self._stopping = False
        # The standard loop, even if the program has installed another kind, as Ray does with uvloop.
        self.loop = asyncio.SelectorEventLoop()
        self.loop.set_exception_handler(self._on_callback_error)
        self._task = self.loop.create_task(main())
        self._thread = threading.Thread(target=self._run, name="compressed-replay link", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def call(self, function: Callable[..., Any], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            self.loop.call_soon_threadsafe(function, *arguments)

    def stop(self) -> None:
        self.call(self._wind_down)
        self._thread.join()

    def check(self) -> None:
        if self.error:
            raise self.error

    def _wind_down(self) -> None:
        if not self._stopping:
            self._stopping = True
            self._task.cancel()
            self.loop.call_later(_GRACE_SECONDS, self.loop.stop)

    def _run(self) -> None:
        try:
            self.loop.run_until_complete(self._task)
        except BaseException as error:
            if not self._stopping:
                self._fail(error)
        finally:
            self.loop.call_soon(self.loop.stop)
            self.loop.run_forever()  # One more turn lets aborted transports close their sockets.
            self.loop.close()

    def _on_callback_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        # An OSError of a transport ends that one connection, whose protocol is told.
        if error is not None and not (isinstance(error, OSError) and "transport" in context):
            self._fail(error)
            self._wind_down()

    def _fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self._on_error()
