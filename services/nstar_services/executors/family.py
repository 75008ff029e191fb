"""A worker's process with all that it has started, even what has left its group or its session."""

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_ENDING_SECONDS = 5.0


class Family(NamedTuple):
    """The worker leads a process group. Its keeper is its parent."""

    keeper: int
    worker: int

    def members(self) -> list[psutil.Process]:
        """Slow, since it reads the whole table of processes."""
        with suppress(psutil.Error):
            return psutil.Process(self.keeper).children(recursive=True)
        return []

    def signal(self, number: int, strays: list[psutil.Process] | None = None) -> None:
        """To the group, and to those others."""
        with suppress(OSError):
            os.killpg(self.worker, number)
        for process in strays or ():
            with suppress(psutil.Error):
                process.send_signal(number)

    def memory(self) -> int:
        """Bytes. Pages that processes share are divided among them."""
        total = 0
        for process in self.members():
            with suppress(psutil.Error):
                linux = sys.platform == "linux"
                total += process.memory_full_info().pss if linux else process.memory_info().rss
        return total


def adopt_orphans() -> None:
    """Have descendants stay this process's when their parents end. Only Linux can."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def has_children() -> bool:
    if not hasattr(os, "waitid"):
        return bool(psutil.Process().children())
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def end_descendants() -> None:
    deadline = time.monotonic() + _ENDING_SECONDS
    with suppress(ChildProcessError):  # none is left
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for process in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        process.send_signal(signal.SIGKILL)
                time.sleep(0.005)
