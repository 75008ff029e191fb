"""Locks on files, which end with their holder and hold between the hosts that share a folder.

On one host they are the system's. A network file system may refuse those, or quietly keep them to
each host, and not all its clients need agree. So there a lock is a lease.
"""

import fcntl
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from nstar_services.sharing import leases
from nstar_services.sharing.mounts import is_shared

_POLL_SECONDS = 0.02


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Create the file and hold its lock. Without ``wait``, a live holder gives ``TimeoutError``."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        if is_shared(path.parent):
            patience = math.inf if wait else 0 if is_locked(path) else 2 * leases.LEASE_SECONDS
            held.enter_context(leases.Lease(path).held(patience))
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
        if is_shared(path.parent):
            return leases.Lease(path).is_held()
        with path.open("rb") as file:
            return not _try(file.fileno(), fcntl.LOCK_SH)
    return False


def remove(path: Path) -> None:
    """Delete a file that will never be locked again."""
    leases.Lease(path).discard()
    path.unlink(missing_ok=True)


def _try(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
