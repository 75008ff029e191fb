"""Child processes that are restarted when they die and leave nothing behind."""

import json
import logging
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import takewhile
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import IO

from nstar.errors import InputError
from nstar.settings import Settings
from nstar_services.restarts import Restarted
from nstar_services.supervisor import reaper

Announce = Callable[[str], None]

_REFUSED = 2
"""The exit code of a child whose settings are at fault, so that a restart would not help."""
_LOG_LINE = re.compile(r"\W*\d{4}[-/]\d\d[-/]\d\d|(INFO|WARNING|ERROR)\b")


def module(name: str, *arguments: str) -> list[str]:
    """The command that runs a module, which no file in the working directory can shadow."""
    return [sys.executable, "-P", "-m", name, *arguments]


class _Log(RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk costs the line, and is reported elsewhere."""


class Child(Restarted):
    """One supervised command. It runs from the first `ensure_running` until `stop`."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        settings: Settings,
        *,
        announce: Announce | None = None,
    ) -> None:
        self.name = name
        self.log_path: Path = settings.home / "logs" / f"{name}.log"
        self._environment = settings.environment()
        self._announce = announce or (lambda line: None)
        self._process: subprocess.Popen[bytes] | None = None
        self._reader = threading.Thread()
        self._tail: deque[str] = deque(maxlen=20)
        self._told = [json.dumps(list(command))]
        """The reaper's line of the standard input, and then the command's."""
        self._starts = 0

    def ensure_running(self) -> None:
        """Start the command unless it runs. Raises if it refused its settings on first start."""
        if self._process is not None and self._process.poll() is not None:
            self._note_exit(self._collect(self._process))
        if self._process is None and time.monotonic() >= self._due_at:
            self._start()

    def tell(self, line: str) -> None:
        """Write a line to its standard input, now and after every restart."""
        self._told.append(line)
        self._write([line])

    def _write(self, lines: list[str]) -> None:
        if self._process and self._process.stdin:
            with suppress(BrokenPipeError):
                self._process.stdin.write("".join(f"{line}\n" for line in lines).encode())

    def last_output(self) -> str:
        """What it printed last, without the traceback or the log lines that led up to it."""
        lines = list(self._tail)
        plain = takewhile(lambda x: not (_LOG_LINE.match(x) or x.startswith("  ")), lines[::-1])
        return "\n".join(list(plain)[::-1] or lines[-1:])

    def _start(self) -> None:
        self._tail.clear()
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", reaper.__file__],
            env=self._environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,  # Ctrl-C reaches the supervisor alone, which keeps order
        )
        self._write(self._told)
        self._reader = threading.Thread(target=self._read, args=[process.stdout], daemon=True)
        self._reader.start()
        self._starts += 1
        self._started_at = time.monotonic()

    def _read(self, pipe: IO[bytes]) -> None:
        with suppress(OSError):
            self.log_path.parent.mkdir(parents=True, exist_ok=True)
        log = _Log(self.log_path, maxBytes=10 * 2**20, backupCount=1, encoding="utf-8", delay=True)
        with pipe, open(pipe.fileno(), errors="replace", closefd=False) as lines:
            for line in filter(None, map(str.rstrip, lines)):
                self._tail.append(line)
                # Keep reading whatever happens, or the child blocks on a full pipe.
                with suppress(OSError):
                    log.emit(logging.makeLogRecord({"msg": line}))
                    self._announce(f"{self.name}: {line}")
        with suppress(OSError):
            log.close()

    def _note_exit(self, code: int) -> None:
        if code == _REFUSED and self._starts == 1:
            raise InputError(self.last_output())
        killed = code in (-signal.SIGKILL, 128 + signal.SIGKILL)
        self._ended(failed=not killed and code != 0)
        how = "was killed" if killed else f"exited with code {code}"
        self._announce(f"The {self.name} process {how}, and is being restarted.")

    def ask_to_stop(self) -> None:
        if self._process is not None and self._process.stdin:
            self._process.stdin.close()
            self._process.terminate()  # a fork of this process may hold the pipe open

    def stop(self) -> None:
        """End it, and wait until nothing of it is left."""
        if self._process is not None:
            self._collect(self._process)

    def _collect(self, process: subprocess.Popen[bytes]) -> int:
        self.ask_to_stop()
        with suppress(subprocess.TimeoutExpired):
            process.wait(3 * reaper.GRACE_SECONDS)
        if process.returncode is None or process.returncode < 0:
            reaper.kill_remains(process.pid)  # the reaper itself was killed, or is stuck
        code = process.wait()
        self._reader.join(reaper.GRACE_SECONDS)
        self._process = None
        return code


def stop(children: Sequence[Child]) -> None:
    """End the children all at once."""
    for child in children:
        child.ask_to_stop()
    for child in children:
        child.stop()
