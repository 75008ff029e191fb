"""MLflow's client, in a process that imports nothing else.

Importing MLflow takes longer than all the rest of a cached sweep. In a process of its own it runs
beside the exporter's other work, and can leave out what only MLflow's other uses need.
"""

import gc
import os
import select
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from functools import partial
from importlib import metadata
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any

from nstar_services.memory import keep_lean
from nstar_services.tracking.backend import Backend, MlflowError, RefusedError, configure
from nstar_services.tracking.location import Location, without_logins

_UNNEEDED = ("numpy", "pandas", "polars", "scipy")
"""MLflow imports these if they are there, and works without them, as `mlflow-skinny` does."""


class BackendProcess:
    """Has the methods of :class:`Backend`, and runs each call in the child process.

    The child starts at once, is started again if it dies, and ends when this process does.
    """

    def __init__(self, log: IO[bytes] | None = None) -> None:
        self.cpu_seconds = 0.0
        """What the calls have cost the child."""
        self.closed = threading.Event()
        self._log = log
        self._turn = threading.Lock()
        self._start()

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__]
            # In a group of its own, since after Ctrl-C what finished is still exported.
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=self._log, stderr=self._log, process_group=0
            )

    def open(self, location: Location) -> None:
        """Before any call, say where the store is. This does not wait."""
        self.location = location
        with suppress(OSError):  # the next call finds that the child has died
            self._pipe.send(location)

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        with self._turn:
            if self._pipe.closed and not self.closed.is_set():
                self._start()
                self.open(self.location)
            try:
                self._pipe.send((method, args, kwargs))
                result, seconds = self._pipe.recv()
            except (EOFError, OSError):
                self._kill()
                self._pipe.close()
                raise MlflowError("the process of MLflow's client has stopped") from None
            self.cpu_seconds += seconds
        if isinstance(result, MlflowError):
            raise result
        return result

    def close(self) -> None:
        """From any thread. An export may be cut at any point."""
        self.closed.set()
        self._kill()

    def _kill(self) -> None:
        self._process.kill()
        self._process.wait()


def _import_mlflow() -> None:
    configure()
    # MLflow looks for plug-ins ten times, and each look would read every installed package.
    metadata.entry_points = metadata.entry_points().select
    sys.modules.update(dict.fromkeys(_UNNEEDED))  # type: ignore[arg-type]
    import pydantic

    pydantic.BaseModel.model_config["defer_build"] = True
    import mlflow  # noqa: F401

    for name in _UNNEEDED:
        del sys.modules[name]


def _portable(error: BaseException) -> MlflowError:
    """MLflow's errors quote the whole tracking URI, which may hold a password."""
    whole = without_logins("".join(traceback.format_exception(error)))
    kind = type(error) if isinstance(error, MlflowError) else MlflowError
    if getattr(error, "error_code", None) == "PERMISSION_DENIED":
        kind = RefusedError
    while cause := error.__cause__ or error.__context__:
        error = cause
    portable = kind(
        without_logins(str(error).strip().partition("\n")[0] or type(error).__name__)[:300]
    )
    portable.add_note(whole)
    return portable


def _end_with_parent(pipe: Connection) -> None:
    """Also in the middle of an import, or of a call to a server that does not answer."""
    hang_up = select.poll()
    hang_up.register(pipe, select.POLLHUP)
    while not hang_up.poll():  # macOS also wakes for a message
        time.sleep(0.05)
    os._exit(0)


def _serve(pipe: Connection) -> None:
    threading.Thread(target=_end_with_parent, args=[pipe], daemon=True).start()
    gc.set_threshold(200_000)  # the default would spend a sixth of the imports on collecting
    os.nice(5)  # training and the report come first
    _import_mlflow()
    backend = Backend(pipe.recv())
    with suppress(Exception):  # the first call will meet the same fault, and report it
        backend.connect()
    gc.freeze()
    keep_lean()
    while True:
        method, args, kwargs = pipe.recv()
        started = time.process_time()
        try:
            result = getattr(backend, method)(*args, **kwargs)
        except Exception as error:
            result = _portable(error)
        pipe.send((result, time.process_time() - started))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _serve(Connection(0))
