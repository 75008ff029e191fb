"""Work done in order, on a thread that never holds up the end of the process."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

R = TypeVar("R")


class SerialThread(threading.Thread):
    """A `ThreadPoolExecutor` refuses work once the main thread has ended, and is waited for."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self._work: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self.start()

    def submit(self, work: Callable[[], R]) -> Future[R]:
        future: Future[R] = Future()
        self._work.put((work, future))
        return future

    def shutdown(self) -> None:
        """The thread ends after the work that it has."""
        self._work.put(None)

    def run(self) -> None:
        for work, future in iter(self._work.get, None):
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
