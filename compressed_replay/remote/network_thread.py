"""An event loop in a thread of its own, so that neither stepping envs nor training holds up the link."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from typing import Any


class NetworkThread:
    """Runs ``main`` until ``stop``. An error of ``main`` or of a callback is kept for the owner to raise."""

    def __init__(self, main: Callable[[], Coroutine[Any, Any, None]], on_error: Callable[[], None]) -> None:
        self.error: BaseException | None = None
        self._on_error, self.loop = on_error, asyncio.new_event_loop()
        self.loop.set_exception_handler(self._on_callback_error)
        self._task = self.loop.create_task(main())
        self._thread = threading.Thread(target=self._run, name="compressed-replay link", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def call(self, function: Callable[..., Any], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            self.loop.call_soon_threadsafe(function, *arguments)

    def stop(self) -> None:
        self.call(self._task.cancel)
        self._thread.join()

    def check(self) -> None:
        if self.error:
            raise self.error

    def _run(self) -> None:
        try:
            self.loop.run_until_complete(self._task)
        except asyncio.CancelledError:
            pass
        except Exception as error:
            self._fail(error)
        finally:
            self.loop.run_until_complete(asyncio.sleep(0))  # Lets aborted transports close their sockets.
            self.loop.close()

    def _on_callback_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if error is not None and not isinstance(error, OSError):  # Those end one connection, which is told.
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self._on_error()
