"""The outside of a worker: the class that each slot's process runs."""

import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ONE_THREAD = dict.fromkeys(
    (
        "OMP_NUM_THREADS",
        "MKL_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "VECLIB_MAXIMUM_THREADS",
        "NUMBA_NUM_THREADS",
    ),
    "1",
)


def actor_class(node_id: Callable[[], str]) -> type:
    """Defined in a function so that it travels by value, and can greet from a node whose nstar
    is another version or missing."""

    class NstarWorker:
        def __init__(self, gpus: float, folders: dict[str, str]) -> None:
            os.environ.update(ONE_THREAD)
            if not gpus:
                os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray would leave them all in sight
            for variable, folder in folders.items():
                if Path(folder).is_dir():  # a node's own setting comes first
                    os.environ.setdefault(variable, folder)
            threading.Thread(target=self._exit_when_orphaned, daemon=True).start()

        def _exit_when_orphaned(self) -> None:
            parent = os.getppid()
            while os.getppid() == parent:
                time.sleep(1)
            os._exit(1)

        def greet(self) -> dict[str, Any]:
            greeting = {
                "host": socket.gethostname(),
                "pid": os.getpid(),
                "node": node_id(),
                "version": None,
                "problem": None,
            }
            try:
                import nstar

                greeting["version"] = nstar.__version__
                from threadpoolctl import threadpool_limits

                import nstar_services.dispatcher.worker  # noqa: F401

                threadpool_limits(1)  # for libraries that were loaded before this class
            except Exception as error:
                greeting["problem"] = f"{type(error).__name__}: {error}"
            return greeting

        def answer(self, request: bytes) -> bytes:
            from nstar_services.dispatcher.worker import answer

            return answer(request)

    return NstarWorker
