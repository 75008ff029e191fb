"""Runs one command, and ends everything that the command started.

The supervisor writes the command to standard input, and any further lines are the command's to
read. Closing that pipe, which also happens when the supervisor is killed, stops the command. This
file is run by its path and imports nothing of nstar, so that each reaper stays a few megabytes.
"""

import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

GRACE_SECONDS = 5.0

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def kill_remains(session: int) -> None:
    """Kill the members of a session and their descendants, this process excepted."""
    deadline = time.monotonic() + GRACE_SECONDS
    # A process may fork between the listing and the signal, so list until nobody is left.
    while (remains := _remains(session)) and time.monotonic() < deadline:
        for process in remains:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)


def _remains(session: int) -> list[psutil.Process]:
    family: set[psutil.Process] = set()
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getsid(pid) == session and (member := psutil.Process(pid)) not in family:
                family.update([member, *member.children(recursive=True)])
    alive = []
    for process in family:
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _reap() -> dict[int, int]:
    """The exit code of each child, adopted or not, that has ended since the last call."""
    codes = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def main() -> int:
    with open(0, "rb", buffering=0, closefd=False) as unbuffered:
        if not (line := unbuffered.readline()):
            return 0
    hang_up = select.poll()
    hang_up.register(0, select.POLLHUP)
    # Orphans are then adopted by this process, even those that left the session.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a caller that ignores it would hide each exit
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: signals.append(received))
    child = subprocess.Popen(
        json.loads(line),
        preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
    )
    deadline = None
    while (code := _reap().get(child.pid)) is None:
        if deadline is not None:
            time.sleep(0.02)
            if time.monotonic() > deadline:
                os.kill(child.pid, signal.SIGKILL)
        elif signals or hang_up.poll(100):
            os.kill(child.pid, signal.SIGTERM)
            deadline = time.monotonic() + GRACE_SECONDS
    child.returncode = code
    kill_remains(os.getpid())
    _reap()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main())
