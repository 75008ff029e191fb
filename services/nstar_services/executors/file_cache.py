"""A machine's copies of the files and folders that its jobs need, each named by its digest.

Any number of processes share it, and any may be killed. An entry appears by a rename, once it has
been checked. It stays while a process holds it, and then until its room is needed.
"""

import fcntl
import math
import os
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nstar.data import files, folders
from nstar.errors import DiskFullError, InputError, NstarError
from nstar.settings import Settings
from nstar_services import disk
from nstar_services.sharing import locks
from nstar_services.sharing.mounts import is_shared

_CHECKED: set[tuple[Path, files.Version]] = set()
"""The entries that this process knows to be sound."""


class FileCache:
    """Beside the entry ``KEY`` lie ``KEY.held``, which its users lock and whose time is that of
    its last use, and while it arrives ``KEY.arriving`` and drafts."""

    def __init__(self, settings: Settings) -> None:
        self.folder, self._limit = settings.file_cache_folder, settings.file_cache_bytes
        self._job_seconds = settings.job_seconds

    @contextmanager
    def held(self, sha256: str) -> Iterator[Path]:
        """The entry's path. Meanwhile it is not removed, if it is there or once it is."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _locked(mark := self.folder / f"{sha256}.held", fcntl.LOCK_SH):
            os.utime(mark)
            yield self.folder / sha256

    def has(self, sha256: str) -> bool:
        """Each process reads an entry through once, since a disk or a user may have changed it."""
        path = self.folder / sha256
        with suppress(OSError, InputError):
            if (state := (path, files.version(path.stat()))) in _CHECKED:
                return True
            if files.digest(path) == sha256:
                _CHECKED.add(state)
                return True
        return False

    def put(self, sha256: str, pieces: Iterable[bytes], *, size: int, folder: bool) -> None:
        """Add an entry that this process holds, unless another does so first."""
        with self.arrival(sha256, size=size, folder=folder) as draft:
            if draft:
                for piece in pieces:
                    draft.write(piece)
                draft.finish()

    @contextmanager
    def arrival(
        self, sha256: str, *, size: int, folder: bool, wait: bool = True
    ) -> Iterator["Draft | None"]:
        """The turn to write an entry that this process holds. None if it is there by then.

        Without ``wait``, it raises ``TimeoutError`` while the turn is another's.
        """
        path = self.folder / sha256
        with locks.locked(path.with_suffix(".arriving"), wait=wait):
            if self.has(sha256):
                yield None
                return
            self._remove(sha256, f"{sha256}.draft*")
            path.with_suffix(".held").write_text(str(size))
            self.trim(self._limit)
            needed = size * (2 if folder else 1)  # a folder is unpacked beside its archive
            if disk.shortage(self.folder, needed):
                self.trim(0)
            if disk.shortage(self.folder, needed):
                raise DiskFullError(disk.message(self.folder, f"{needed:,} bytes are needed"))
            try:
                yield Draft(path, is_folder=folder)
            finally:
                self._remove(f"{sha256}.draft*")

    def trim(self, limit: int) -> None:
        """Remove what nobody holds, the longest unused first, until the rest takes ``limit``."""
        entries = []
        for mark in self.folder.glob("*.held"):
            with suppress(OSError, ValueError):
                entries.append((mark.stat().st_mtime, int(mark.read_text() or 0), mark))
        total = sum(size for _, size, _ in entries)
        # Another host's hold may not show here, but none outlasts its job.
        spared = time.time() - self._job_seconds if is_shared(self.folder) else math.inf
        for _, size, mark in sorted(entry for entry in entries if entry[0] < spared):
            # Without its entry, a mark is left from an arrival that was cut off.
            if total > limit or not limit or not mark.with_suffix("").exists():
                with suppress(BlockingIOError), _locked(mark, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    self._remove(mark.stem, f"{mark.stem}.[!h]*", mark.name)
                    total -= size

    def _remove(self, *patterns: str) -> None:
        for pattern in patterns:
            for path in list(self.folder.glob(pattern)):
                if path.is_dir():
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    path.unlink(missing_ok=True)


class Draft:
    def __init__(self, path: Path, *, is_folder: bool) -> None:
        self._path, self._is_folder = path, is_folder
        self._file = path.with_suffix(f".draft{secrets.token_hex(4)}")
        self._file.touch()

    def write(self, piece: bytes) -> None:
        with self._file.open("ab") as file:
            file.write(piece)

    def finish(self) -> None:
        whole = self._file
        if self._is_folder:
            with self._file.open("rb") as archive:
                found = folders.unpack(archive, whole := Path(f"{self._file}-folder"))
        else:
            found = files.digest(whole)
            whole.chmod(0o444)
        if found != self._path.name:
            raise NstarError("its content does not match its SHA-256")
        whole.replace(self._path)
        _CHECKED.add((self._path, files.version(self._path.stat())))


@contextmanager
def _locked(path: Path, mode: int) -> Iterator[None]:
    """The kernel frees the lock of a process that dies. Its file may be removed by its holder."""
    while True:
        with path.open("a+") as file:
            try:
                fcntl.flock(file, mode)
            except BlockingIOError:
                raise
            except OSError:  # this file system has no locks; renames and checks still hold
                pass
            try:
                current = os.path.samestat(os.fstat(file.fileno()), path.stat())
            except FileNotFoundError:
                continue
            if current:
                yield
                return
