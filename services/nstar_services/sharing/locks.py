"""Locks on files, which end with their holder and hold between the hosts that share a folder.

On one host they are the system's. A network file system may refuse those, or quietly keep them to
each host, and not all its clients need agree. So there a lock is a file that its holder created
and keeps touching, which takes only what every such file system gives.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from nstar_services.sharing.mounts import MARK, is_shared

if TYPE_CHECKING:
    from filelock import SoftFileLease

LEASE_SECONDS = 20.0
"""A lock of another host is taken over once it has been seen untouched for so long."""
_ABANDONED_SECONDS = 3 * LEASE_SECONDS
"""For those who cannot wait and see. It leaves room for clocks that differ."""
_POLL_SECONDS = 0.02


def lease(path: Path, *, by_thread: bool = False) -> "SoftFileLease":
    """The lock of a file in a shared folder. ``by_thread``, each thread holds it on its own."""
    from filelock import SoftFileLease

    if not (mark := path.with_name(MARK)).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
    return SoftFileLease(
        _marker(path),
        lease_duration=LEASE_SECONDS,
        poll_interval=_POLL_SECONDS,
        thread_local=by_thread,
    )


def _marker(path: Path) -> Path:
    return path.with_name(f"{path.name}.lease")


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Create the file and hold its lock. Without ``wait``, a live holder gives ``TimeoutError``."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        if is_shared(path.parent):
            patience = -1 if wait else 0 if is_locked(path) else LEASE_SECONDS + 5
            held.enter_context(lease(path).acquire(patience))
            path.touch()
        elif wait:
            fcntl.flock(held.enter_context(path.open("ab")), fcntl.LOCK_EX)
        else:
            file = held.enter_context(path.open("ab"))
            deadline = time.monotonic() + 0.5  # `is_locked` holds it for an instant
            while not _try(file.fileno(), fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise TimeoutError(path)
                time.sleep(_POLL_SECONDS)
        yield


def is_locked(path: Path) -> bool:
    with suppress(OSError):
        if not is_shared(path.parent):
            with path.open("rb") as file:
                return not _try(file.fileno(), fcntl.LOCK_SH)
        with _marker(path).open("rb") as marker:  # NFS answers `stat` from its cache
            if time.time() - os.fstat(marker.fileno()).st_mtime > _ABANDONED_SECONDS:
                return False
        try:
            with lease(path).acquire(0):  # it is free at once if its holder has died on this host
                return False
        except TimeoutError:
            return _marker(path).exists()
    return False


def remove(path: Path) -> None:
    """Delete a file that will never be locked again."""
    for spent in (_marker(path), path):
        spent.unlink(missing_ok=True)


def _try(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
