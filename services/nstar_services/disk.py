"""A full disk: how it is noticed, worded and waited out, whatever was being written.

Work pauses before the disk is quite full. Another program can still take the rest, and a quota
shows only when a write fails. For those cases a folder has a reserve: a file that holds room, and
is given up so that the pause can be recorded and sweeps deleted. Until it is whole again, the disk
counts as full in every process, and none needs the database to know that.
"""

import errno
import io
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from nstar.errors import DiskFullError

R = TypeVar("R")

LEAST_FREE_BYTES = 16 * 2**20
RESERVE_BYTES = 8 * 2**20
RESERVE = "nstar.reserve"
LOOK_SECONDS = 1.0
"""Between two tries for room."""
_BORROWED_BYTES = 2**16
_CODES = (errno.ENOSPC, errno.EDQUOT)
_GOES_ON = "work goes on once there is room"
_WORDS = (
    "no space left on device",
    "disk quota exceeded",
    "disc quota exceeded",
    "database or disk is full",
    _GOES_ON,
)
_next_try: dict[Path, float] = {}


def is_full(cause: object) -> bool:
    """Whether an error comes of a full disk or quota. From another process, only words arrive."""
    if isinstance(cause, DiskFullError) or getattr(cause, "errno", None) in _CODES:
        return True
    return any(words in str(cause).lower() for words in _WORDS)


def message(what: object, why: str = "") -> str:
    return (
        f"The disk that holds {what} is full{why and f' ({why})'}. Nothing is lost, and {_GOES_ON}."
    )


def shortage(folder: Path, needed: int = 0) -> str | None:
    """Why work must wait, or why so many more bytes must not be written there. It is cheap."""
    with suppress(OSError):  # a folder that cannot be used is named by whoever uses it
        free = shutil.disk_usage(folder).free
        if free < LEAST_FREE_BYTES:
            return message(folder)
        if free < LEAST_FREE_BYTES + needed:
            return f"The disk that holds {folder} has no room for {needed / 2**20:,.1f} MiB more."
        if (missing := RESERVE_BYTES - (folder / RESERVE).stat().st_size) > 0:
            return None if _refill(folder, free, missing) else message(folder, "or its quota is")
    return None


def require(folder: Path, needed: int = 0) -> None:
    """For what can be refused, such as a new sweep or an upload."""
    if reason := shortage(folder, needed):
        raise DiskFullError(reason)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Raise ``DiskFullError`` in place of the system's error for a full disk or quota."""
    try:
        yield
    except OSError as error:
        if error.errno not in _CODES:
            raise
        raise DiskFullError(message(folder, os.strerror(error.errno))) from None


def patiently(work: Callable[[], R], say: Callable[[str], None]) -> R:
    """Try the work until there is room for it."""
    said = None
    while True:
        try:
            return work()
        except DiskFullError as error:
            if said != (said := str(error)):
                say(said)
        time.sleep(LOOK_SECONDS)


def refuses(folder: Path, size: int = 2**20) -> bool:
    """Whether a real write of that size fails for room, which is how a quota shows."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            _allocate(probe, size)
    except OSError as error:
        return is_full(error)
    return False


def keep_reserve(folder: Path) -> None:
    """Make the reserve, if there is none. Others never see it half made."""
    if not (folder / RESERVE).exists():
        draft = folder / f"{RESERVE}.new"
        with suppress(OSError):
            draft.touch()
            _fill(draft, 0)
            draft.replace(folder / RESERVE)


def spend_reserve(folder: Path, *, wholly: bool = False) -> bool:
    """After a write has failed. One half is kept for making room. True if anything was freed."""
    return _cut_reserve(folder, lambda _: 0 if wholly else RESERVE_BYTES // 2)


def borrow_reserve(folder: Path) -> bool:
    """Free a few blocks, for a lock without which nothing can be read or deleted either."""
    return _cut_reserve(folder, lambda size: max(0, size - _BORROWED_BYTES))


def _cut_reserve(folder: Path, keeping: Callable[[int], int]) -> bool:
    with suppress(OSError):
        if (size := (folder / RESERVE).stat().st_size) > (kept := keeping(size)):
            os.truncate(folder / RESERVE, kept)
            return True
    return False


def _refill(folder: Path, free: int, missing: int) -> bool:
    if free < LEAST_FREE_BYTES + missing or time.monotonic() < _next_try.get(folder, 0):
        return False
    if refuses(folder, LEAST_FREE_BYTES + missing):
        _next_try[folder] = time.monotonic() + LOOK_SECONDS
        return False
    return _fill(folder / RESERVE, RESERVE_BYTES - missing)


def _fill(path: Path, size_now: int) -> bool:
    try:
        with path.open("r+b", buffering=0) as file:
            _allocate(file, RESERVE_BYTES)
    except OSError:
        os.truncate(path, size_now)
        return False
    return True


def _allocate(file: IO[bytes], size: int) -> None:
    if hasattr(os, "posix_fallocate"):
        with suppress(OSError):  # not every file system can, and a write meets a real fault too
            os.posix_fallocate(file.fileno(), 0, size)
            return os.fsync(file.fileno())
    while (left := size - file.tell()) > 0:
        file.write(bytes(min(left, 2**20)))
    return os.fsync(file.fileno())  # NFS tells of a quota no sooner


class _Forgiving(io.FileIO):
    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError as error:
            if not is_full(error):
                raise
            return len(content)


def forgiving(stream: io.TextIOWrapper) -> io.TextIOWrapper:
    """The stream, but a full disk costs only the line. A job's stderr often lies on that disk."""
    raw = _Forgiving(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(
        io.BufferedWriter(raw), stream.encoding, stream.errors, line_buffering=True
    )
