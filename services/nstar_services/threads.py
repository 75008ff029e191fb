"""Work done in order, on a thread that never holds up the end of the process."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

R = TypeVar("R")


class SerialThread:
    """A `ThreadPoolExecutor` refuses work once the main thread has ended, and is waited for."""

    def __init__(self, name: str) -> None:
        self._queue: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self.thread.start()

    def submit(self, work: Callable[[], R]) -> Future[R]:
        future: Future[R] = Future()
        self._queue.put((work, future))
        return future

    def shutdown(self) -> None:
        """The thread ends after the work that it has."""
        self._queue.put(None)

    def _serve(self) -> None:
        for work, future in iter(self._queue.get, None):
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
