"""A lock between hosts, of nothing but `mkdir`, `rename` and `rmdir`.

The lock is a folder with one entry, named for its holder, who keeps touching it. A folder can be
renamed only onto none or an empty one, so one taker wins. A stale entry is removed by its own name,
so no successor's ever is. filelock's leases will not do: to take one over they exchange two names,
which NFS, Lustre and many FUSE file systems cannot.
"""

import errno
import math
import os
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, unquote

from nstar_services import disk
from nstar_services.sharing.holders import known_dead, new_holder
from nstar_services.sharing.mounts import MARK

LEASE_SECONDS = 20.0
"""A lock of another host is taken over once it has been seen untouched for so long."""
_ABANDONED_SECONDS = 3 * LEASE_SECONDS
"""For those who cannot wait and see. It leaves room for clocks that differ."""
_POLL_SECONDS = 0.04
_CHANGED = (errno.ENOENT, errno.ESTALE, errno.EEXIST, errno.ENOTEMPTY)
"""What another process's move looks like."""
_JITTER = random.SystemRandom()  # the global generator is the user's


class Lease:
    """The lock of a file, beside it. It has no state of its own, so any thread may use it."""

    def __init__(self, path: Path) -> None:
        self._folder = path.with_name(f"{path.name}.lease")

    @contextmanager
    def held(self, patience: float = math.inf) -> Iterator[Path]:
        """Gives the entry, for `renew`. Raises ``TimeoutError`` after so many seconds."""
        entry, done = self._folder / quote(new_holder(), safe=""), threading.Event()

        def keep() -> None:
            while not done.wait(LEASE_SECONDS / 5):
                renew(entry)

        try:
            self._take(entry, time.monotonic() + patience)
            threading.Thread(target=keep, name="nstar lease", daemon=True).start()
            yield entry
        finally:
            done.set()
            with suppress(OSError):
                entry.rmdir()
                self._folder.rmdir()

    def _take(self, entry: Path, deadline: float) -> None:
        if not (mark := self._folder.with_name(MARK)).exists():
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
        watched, since = None, 0.0
        while (present := self._holder()) is None or present[0] != entry:
            now = time.monotonic()
            if present != watched:
                watched, since = present, now
            if present is None:
                if self._try(entry):
                    return
            elif known_dead(unquote(present[0].name)) or now - since > LEASE_SECONDS:
                with _despite_others():
                    present[0].rmdir()
                continue
            if now > deadline:
                raise TimeoutError(self._folder)
            time.sleep(_JITTER.uniform(0, _POLL_SECONDS))

    def _try(self, entry: Path) -> bool:
        """False also where NFS has lost the reply. The caller then finds its own entry."""
        draft = self._folder.with_name(f"{self._folder.name}.{os.urandom(8).hex()}")
        try:
            draft.mkdir()
            (draft / entry.name).mkdir()
            with _despite_others():
                self._folder.rmdir()  # not every file system renames onto an empty one
            with _despite_others():
                draft.rename(self._folder)
                return True
            return False
        except OSError as error:  # a folder takes a block, which a full quota refuses
            if disk.is_full(error) and disk.borrow_reserve(self._folder.parent):
                return self._try(entry)
            raise
        finally:
            for left in (draft / entry.name, draft):
                with suppress(OSError):
                    left.rmdir()

    def _holder(self) -> tuple[Path, float] | None:
        """The entry, and when it was last touched."""
        with _despite_others():
            for entry in self._folder.iterdir():
                descriptor = os.open(entry, os.O_RDONLY)  # NFS answers `stat` from its cache
                try:
                    return entry, os.fstat(descriptor).st_mtime
                finally:
                    os.close(descriptor)
        return None

    def is_held(self) -> bool:
        if (present := self._holder()) is None or known_dead(unquote(present[0].name)):
            return False
        return time.time() - present[1] < _ABANDONED_SECONDS

    def discard(self) -> None:
        """Remove what a dead holder has left of a lock that will never be taken again."""
        with _despite_others():
            if present := self._holder():
                present[0].rmdir()
            self._folder.rmdir()


def renew(entry: Path) -> bool:
    """Whether the lock is still held. If so, it is for another `LEASE_SECONDS`."""
    with suppress(OSError):
        os.utime(entry)
        return True
    return False


@contextmanager
def _despite_others() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _CHANGED:
            raise
