"""Files and folders, known by their content, and a worker's way to those that it was sent."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path

from pydantic import ByteSize

from nstar.data import folders
from nstar.data.places import Places, unreadable
from nstar.errors import InputError, TooLargeError

Version = tuple[int, ...]

_GIVEN: dict[str, Path] = {}
"""By name, where the contents that came with this worker's request lie."""
_FOLDER_DIGESTS: dict[Path, tuple[int, str]] = {}


def receive(paths: Mapping[str, Path]) -> None:
    _GIVEN.clear()
    _GIVEN.update(paths)


def given(name: str) -> Path | None:
    """On a worker: where a content lies, if its request brought it. Never write to it."""
    return _GIVEN.get(name)


def verified(name: str, sha256: str | None, *, allow_folder: bool = False) -> Path:
    """On a worker: the content that ``name`` had when its sweep was submitted.

    A sweep of a release that stored no files is sent none, and reads this node's data folder.
    """
    if sha256 in _GIVEN:
        return _GIVEN[sha256]
    from nstar.settings import load_settings

    path = Places(load_settings().data_folder).find(name, allow_folder=allow_folder)
    if sha256 not in (None, digest(path)) and sha256 != _without_subfolders(path):
        raise InputError(
            f"{path} is not the {name!r} that the sweep was submitted with. "
            "Restore that file and retry, or submit the sweep again"
        )
    return path


def digest(path: Path) -> str:
    """The SHA-256 of a file, or of the paths and digests of the files in a folder."""
    try:
        if not path.is_dir():
            return _file_digest(path, version(path.stat()))
        if _GIVEN.get(path.name) == path:  # it was checked on arrival, and is named by its digest
            return path.name
        files = folders.members(path)
        state = hash(tuple((name, version(seen)) for name, seen in files))
        if (known := _FOLDER_DIGESTS.get(path)) is None or known[0] != state:
            digests = ((name, _sha256(f"{path}/{name}")) for name, _ in files)
            known = _FOLDER_DIGESTS[path] = state, folders.listing_digest(digests)
        return known[1]
    except OSError as error:
        raise unreadable(path.name, error) from None


def version(seen: os.stat_result) -> Version:
    """It differs between two files, and after any edit."""
    return seen.st_ino, seen.st_size, seen.st_mtime_ns, seen.st_ctime_ns


def pieces(path: Path) -> Iterator[bytes]:
    """The bytes of a file, or of a folder's archive, a few megabytes at a time."""
    try:
        if path.is_dir():
            yield from folders.packed(path)
            return
        with path.open("rb") as file:
            while piece := file.read(folders.CHUNK_BYTES):
                yield piece
    except OSError as error:
        raise unreadable(path.name, error) from None


def size(path: Path) -> int:
    """About how many bytes its ``pieces`` have."""
    try:
        return folders.packed_size(path) if path.is_dir() else path.stat().st_size
    except OSError as error:
        raise unreadable(path.name, error) from None


def check_size(name: str, count: int, limit: int) -> None:
    if count > limit:
        most = ByteSize(limit).human_readable(separator=" ")
        raise TooLargeError(f"{name!r} is larger than {most} (NSTAR_MAX_FILE_BYTES)")


def _without_subfolders(path: Path) -> str | None:
    """The digest that those releases gave a folder."""
    if not path.is_dir():
        return None
    names = (name for name, _ in folders.members(path) if "/" not in name)
    return folders.listing_digest((name, digest(path / name)) for name in names)


@lru_cache(maxsize=1024)
def _file_digest(path: Path, version: Version) -> str:
    return _sha256(str(path))


def _sha256(path: str) -> str:
    sha256 = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        while piece := file.read(2**16):  # `file_digest` clears a larger buffer for each small file
            sha256.update(piece)
    return sha256.hexdigest()
