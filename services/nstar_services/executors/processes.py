"""Worker processes, from the side that starts them. Both executors run their jobs through these."""

import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from multiprocessing import Pipe
from pathlib import Path
from typing import IO, TYPE_CHECKING

from nstar.errors import UnavailableError
from nstar_services.executors.output import Origin, Sink, Tap

if TYPE_CHECKING:
    from nstar_services.executors.messages import WorkerRequest

_THREAD_POOLS = ("OMP", "MKL", "OPENBLAS", "NUMBA")
WORKER_VARIABLES = {f"{pool}_NUM_THREADS": "1" for pool in _THREAD_POOLS} | {
    "VECLIB_MAXIMUM_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # to ask for a GPU must not initialise CUDA before a fork
}

GPU_CHECK_SECONDS = 120
"""It may include the import of torch."""
WARM_PER_CPU, WARM_PER_GPU = 4, 2
"""How many processes a slot keeps. Each holds its arm's data and code, and on a GPU a context."""


class WorkerLostError(UnavailableError):
    """A worker's process is gone."""


class WorkerImportError(UnavailableError):
    """The warm parent cannot import what a job needs, so another try would not help."""


class WarmParent:
    """Starts on first use, and again if it has died. Workers without a sink print to ``output``."""

    def __init__(self, output: IO[bytes] | None = None) -> None:
        self._output = output
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    @property
    def pid(self) -> int:
        with self._lock:
            return self._ensure_running()[0].pid

    def preload(self, *modules: str) -> None:
        """Have it import these, without waiting. The worker that it then forks ends at once."""
        (ours, requests), (theirs, lifeline) = Pipe(), Pipe()
        with ours, requests, theirs, lifeline:
            theirs.send(modules)
            self.fork([requests.fileno(), lifeline.fileno()])

    def fork(self, descriptors: list[int]) -> None:
        with self._lock:
            socket.send_fds(self._ensure_running()[1], [b"."], descriptors)

    def _ensure_running(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        if self._running is None or self._running[0].poll() is not None:
            self.close()
            control, theirs = socket.socketpair()
            for end in (control, theirs):
                end.setblocking(True)  # whatever `socket.setdefaulttimeout` was given
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-Pum", f"{__package__}.parent", str(theirs.fileno())],
                    env=os.environ | WORKER_VARIABLES,
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=self._output,
                    stderr=self._output,
                    start_new_session=True,  # Ctrl-C is for the caller to act on
                )
            self._running = process, control
        return self._running

    def close(self) -> None:
        if self._running:
            (process, control), self._running = self._running, None
            control.close()
            process.kill()
            process.wait()


class WorkerProcess:
    """It has the given environment, and this process's working directory and import path."""

    def __init__(
        self,
        parent: WarmParent,
        preload: tuple[str, ...],
        environment: Mapping[str, str],
        sink: Sink | None = None,
    ) -> None:
        self._requests, requests = Pipe()
        self._lifeline, lifeline = Pipe()
        paths = [str(Path(path).absolute()) for path in sys.path]
        self._context: object = (dict(environment), Path.cwd(), paths)
        self._closing = threading.Lock()
        self._lifeline.send(preload)
        self._tap = sink and Tap(sink)
        with ExitStack() as ours:
            ends = [requests, lifeline, *([self._tap.writing_end] if self._tap else [])]
            parent.fork([ours.enter_context(closing(end)).fileno() for end in ends])

    def died_idle(self) -> bool:
        return self._requests.poll()

    def answer(self, call: bytes, origin: Origin | None = None) -> bytes:
        if self._tap:
            self._tap.origin = origin
        try:
            if self._context:  # not sooner, since the warm parent may have modules to import first
                self._requests.send(self._context)
                self._context = None
            self._requests.send_bytes(call)
            return self._requests.recv_bytes()
        except (EOFError, OSError):
            raise self._ending() from None
        finally:
            if self._tap:
                self._tap.flush()

    def kill(self) -> None:
        """End it and its children, from any thread and without waiting."""
        with self._closing, suppress(OSError):
            self._lifeline.send_bytes(b"")

    def _ending(self) -> UnavailableError:
        self.kill()
        with suppress(EOFError, OSError):
            return self._lifeline.recv()
        return WorkerLostError("its process has gone")

    def close(self) -> None:
        """End it and its children, and wait for that."""
        self._ending()
        with self._closing:
            self._requests.close()
            self._lifeline.close()


class SlotProcesses:
    """The processes of one slot: one for each recent owner, of which one works at a time."""

    def __init__(
        self,
        parent: WarmParent,
        environment: Mapping[str, str],
        *,
        gpus: str,
        sink: Sink | None = None,
    ) -> None:
        """``gpus`` are the devices that its processes may see. ``sink`` gets what they print."""
        self._parent, self._sink = parent, sink
        self._environment = {**environment, **WORKER_VARIABLES, "CUDA_VISIBLE_DEVICES": gpus}
        self._most = WARM_PER_GPU if gpus else WARM_PER_CPU
        self._warm: dict[object, WorkerProcess] = {}
        """The least recently used first."""
        self._lock = threading.Lock()
        self._killed = False

    def answer(self, request: "WorkerRequest") -> bytes:
        with self._lock:
            if self._killed:
                raise WorkerLostError("The worker was stopped.")
            key = request.owner, request.preload
            if key in self._warm and self._warm[key].died_idle():
                self._warm.pop(key).close()
            process = self._warm.pop(key, None)
            if len(self._warm) >= self._most:
                self._warm.pop(next(iter(self._warm))).close()
            process = process or WorkerProcess(
                self._parent, request.preload, self._environment, self._sink
            )
            self._warm[key] = process
        return process.answer(request.call, request.origin)

    @cached_property
    def gpu_fault(self) -> str | None:
        """Why its GPU is of no use, by a real product in a process that then frees its context."""
        from nstar_services.executors.messages import GPU_CHECK

        if not self._environment["CUDA_VISIBLE_DEVICES"]:
            return None
        with closing(WorkerProcess(self._parent, GPU_CHECK.preload, self._environment)) as process:
            deadline = time.monotonic() + GPU_CHECK_SECONDS
            (timer := threading.Timer(GPU_CHECK_SECONDS, process.kill)).daemon = True
            timer.start()
            try:
                error = pickle.loads(process.answer(GPU_CHECK.call)).error
            except UnavailableError as ending:
                error = "it does not answer" if time.monotonic() > deadline else str(ending)
            finally:
                timer.cancel()
        return error and error.partition("\n")[0].partition(". ")[0].rstrip(".")

    def warm_up(self, preload: tuple[str, ...]) -> None:
        """Raises if no job could run here. Any reply will do."""
        with closing(WorkerProcess(self._parent, preload, self._environment)) as process:
            process.answer(b"")

    def kill(self) -> None:
        """From any thread. `close` must follow."""
        with self._lock:
            self._killed = True
            for process in self._warm.values():
                process.kill()

    def close(self) -> None:
        self.kill()
        while self._warm:
            self._warm.popitem()[1].close()
