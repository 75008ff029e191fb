"""The warm parent and its workers, from the side that starts them."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from io import FileIO
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import IO, TYPE_CHECKING

import psutil

from nstar.errors import UnavailableError
from nstar.settings import plain_environment
from nstar_services.executors.family import Family
from nstar_services.executors.output import Origin, Sink, Tap

if TYPE_CHECKING:
    from nstar_services.executors.messages import Aftermath

_THREAD_POOLS = ("OMP", "MKL", "OPENBLAS", "NUMBA")
WORKER_VARIABLES = {f"{pool}_NUM_THREADS": "1" for pool in _THREAD_POOLS} | {
    "VECLIB_MAXIMUM_THREADS": "1",
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",  # or macOS aborts a fork that uses its frameworks
    "PYTHONIOENCODING": "utf-8:backslashreplace",  # no locale may make a `print` fail
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # to ask for a GPU must not initialise CUDA before a fork
}


class WorkerLostError(UnavailableError):
    """A worker's process is gone."""

    code: int | None = None
    """Its exit code, or the signal that ended it, negated."""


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
        with ours, requests, theirs, lifeline, Path(os.devnull).open("wb") as stacks:
            theirs.send(modules)
            self.fork([requests.fileno(), lifeline.fileno(), stacks.fileno()])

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
                    env=plain_environment() | WORKER_VARIABLES,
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
    """It has the given environment, and this process's working directory and import path.

    One that is ``audited`` says after each job what the job has done to it.
    """

    family: Family
    """Known once it has begun a job."""

    def __init__(
        self,
        parent: WarmParent,
        preload: tuple[str, ...],
        environment: Mapping[str, str],
        sink: Sink | None = None,
        *,
        audited: bool = False,
    ) -> None:
        self._requests, requests = Pipe()
        self._lifeline, lifeline = Pipe()
        self._stacks, stacks = map(FileIO, os.pipe(), "rw")
        for pipe in (self._stacks, stacks):
            os.set_blocking(pipe.fileno(), False)
        paths = [str(Path(path).absolute()) for path in sys.path]
        self._context: object = (dict(environment), Path.cwd(), paths, audited)
        self._closing = threading.Lock()
        self._killed = self.worn = self.has_children = False
        self._paused: list[psutil.Process] | None = None
        """While it is paused, those of its descendants that were paused one by one."""
        self._lifeline.send(preload)
        self._tap = sink and Tap(sink)
        with ExitStack() as ours:
            ends: list[Connection | FileIO] = [requests, lifeline, stacks]
            ends += [self._tap.writing_end] if self._tap else []
            parent.fork([ours.enter_context(closing(end)).fileno() for end in ends])

    def died_idle(self) -> bool:
        return self._requests.poll()

    def begin(self, call: bytes, origin: Origin | None = None) -> None:
        """It first waits for the warm parent, which may have modules to import."""
        if self._tap:
            self._tap.origin = origin
        try:
            if self._context:
                if not isinstance(news := self._lifeline.recv(), Family):
                    raise news
                self.family = news
                self._requests.send(self._context)
                self._context = None
            self._requests.send_bytes(call)
        except (EOFError, OSError):
            raise self._ending() from None

    def wait(self, seconds: float | None) -> bool:
        """Whether it has replied, or ended."""
        return self._requests.poll(seconds)

    def receive(self) -> "tuple[bytes, Aftermath]":
        try:
            reply, aftermath = self._requests.recv()
        except (EOFError, OSError):
            raise self._ending() from None
        finally:
            if self._tap:
                self._tap.flush()
        self.worn, self.has_children = aftermath.worn, aftermath.children
        return reply, aftermath

    def has_written_stacks(self) -> bool:
        return bool(wait([self._stacks.fileno()], 0))

    def stacks(self) -> str:
        """Those that it has written since the last call."""
        return (self._stacks.read(2**16) or b"").decode(errors="replace")

    def pause(self, *, strays: bool) -> None:
        """Stop its process group, and with ``strays`` also descendants that have left it."""
        self._signal(signal.SIGSTOP)
        self._paused = self.family.members() if strays else []
        if strays:
            self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        if self._paused is not None:
            self._signal(signal.SIGCONT)
            self._paused = None

    def _signal(self, number: int) -> None:
        with self._closing:
            if not self._killed:  # until then its keeper holds on to its id
                self.family.signal(number, self._paused)

    def kill(self) -> None:
        """End it and its descendants, from any thread and without waiting."""
        with self._closing, suppress(OSError):
            self._killed = True
            self._lifeline.send_bytes(b"")

    def _ending(self) -> UnavailableError:
        self.kill()
        with suppress(EOFError, OSError):
            while isinstance(news := self._lifeline.recv(), Family):
                pass
            return news
        return WorkerLostError("its process has gone")

    def close(self) -> None:
        """End it and its descendants, and wait for that."""
        self._ending()
        if self._tap:
            self._tap.flush()
        with self._closing:
            for end in (self._requests, self._lifeline, self._stacks):
                end.close()
