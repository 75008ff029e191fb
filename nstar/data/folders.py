"""A folder of data: which files count, its digest, and the one tar archive that it travels as."""

import hashlib
import os
import tarfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

from nstar.errors import InputError

MOST_FILES = 1_000_000
MOST_DEPTH = 32
MOST_HEADER_BYTES = 2**20
"""Of a long name, or of one member's attributes."""
CHUNK_BYTES = 2**22
"""Files are moved and stored in pieces of this size."""
_STRAY = ("__MACOSX", "__pycache__")


def _counts(name: str) -> bool:
    return not name.startswith(".") and name not in _STRAY


def members(
    folder: Path, on_link: Callable[[Path, str], object] | None = None
) -> list[tuple[str, os.stat_result]]:
    """The files at any depth but hidden ones, by their relative paths, in order.

    Links are followed, once ``on_link`` has seen them and their relative paths.
    """
    found: list[tuple[str, os.stat_result]] = []

    def walk(path: str, prefix: str, above: tuple[str, ...]) -> None:
        if (real := os.path.realpath(path)) in above or len(above) > MOST_DEPTH:
            raise InputError(f"the folder {folder.name!r} has a loop of links at {prefix!r}")
        with os.scandir(path) as listing:
            entries = [entry for entry in listing if _counts(entry.name)]
        for entry in entries:
            name = prefix + entry.name
            if on_link and entry.is_symlink() and (entry.is_file() or entry.is_dir()):
                on_link(Path(entry.path), name)
            if entry.is_file():
                found.append((name, entry.stat()))
            elif entry.is_dir():
                walk(entry.path, f"{name}/", (*above, real))
            if len(found) > MOST_FILES:
                raise InputError(f"the folder {folder.name!r} has more than {MOST_FILES:,} files")

    walk(str(folder), "", ())
    return sorted(found, key=lambda member: member[0])


def listing_digest(digests: Iterable[tuple[str, str]]) -> str:
    """A folder's digest, from the relative path and the SHA-256 of each of its files."""
    whole = hashlib.sha256()
    for name, sha256 in sorted(digests):
        # Escaped, or one file's name could pass for the lines of others.
        whole.update(os.fsencode(f"{sha256} {name.replace(chr(10), '//n')}\n"))
    return whole.hexdigest()


def packed(folder: Path) -> Iterator[bytes]:
    """The folder as a tar archive with no times, owners or modes, in pieces."""
    buffer = bytearray()
    for part in _parts(folder):
        buffer += part
        if len(buffer) >= CHUNK_BYTES:
            yield bytes(buffer)
            buffer.clear()
    yield bytes(buffer + bytes(2 * tarfile.BLOCKSIZE))


def packed_size(folder: Path) -> int:
    """A lower bound, which only long names exceed."""
    block = tarfile.BLOCKSIZE
    return sum(block + seen.st_size + -seen.st_size % block for _, seen in members(folder))


def _parts(folder: Path) -> Iterator[bytes]:
    for name, seen in members(folder):
        header = tarfile.TarInfo(name)
        header.size = left = seen.st_size
        yield header.tobuf(tarfile.GNU_FORMAT)
        with open(f"{folder}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
            while left:
                if not (part := file.read(min(left, CHUNK_BYTES))):
                    raise InputError(f"{name!r} changed while it was read")
                left -= len(part)
                yield part
        yield bytes(-seen.st_size % tarfile.BLOCKSIZE)


class BoundedHeader(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """tarfile's hook for subclasses. It goes on to read an extended header whole."""
        extends = self.type in (b"x", b"X", b"g", b"L", b"K")
        if self.size < 0 or (extends and self.size > MOST_HEADER_BYTES):
            raise ValueError(f"a header claims {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def unpack(archive: IO[bytes], into: Path | None = None) -> str:
    """The digest of the folder in an uncompressed tar archive. Its files are written ``into``."""
    digests: dict[str, str] = {}
    parents: set[str] = set()
    try:
        with tarfile.open(fileobj=archive, mode="r:", tarinfo=BoundedHeader) as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # it would keep them all
                if not (name := _checked_name(member)):
                    continue
                if name in digests or len(digests) >= MOST_FILES:
                    raise InputError(f"the archive has {name!r} twice, or too many files")
                if (parent := name.rpartition("/")[0]) not in parents:
                    parents |= {parent, *map(str, Path(parent).parents)}
                    if into:
                        (into / parent).mkdir(parents=True, exist_ok=True)
                archive.seek(member.offset_data)
                digests[name] = _copy(archive, member.size, f"{into}/{name}" if into else None)
    except InputError:
        raise
    except (tarfile.TarError, ValueError, RecursionError) as error:
        raise InputError(f"a folder must come as an uncompressed tar archive ({error})") from None
    if both := parents & digests.keys():
        raise InputError(f"the archive has {min(both)!r} as a file and as a folder")
    if not digests:
        raise InputError("the folder has no files")
    return listing_digest(digests.items())


def _checked_name(member: tarfile.TarInfo) -> str | None:
    """None for what does not count."""
    parts = [part for part in member.name.split("/") if part not in ("", ".")]
    too_long = len(parts) > MOST_DEPTH + 1 or any(len(os.fsencode(part)) > 255 for part in parts)
    if member.name.startswith("/") or ".." in parts or "\0" in member.name or too_long:
        raise InputError(f"{member.name[:200]!r} is no path inside the archive's folder")
    if member.isdir() or not all(map(_counts, parts)):
        return None
    if not member.isreg() or member.issparse():
        raise InputError(f"{member.name[:200]!r} in the archive is not a regular file")
    return "/".join(parts)


def _copy(source: IO[bytes], size: int, path: str | None) -> str:
    sha256 = hashlib.sha256()
    with open(path, "xb") if path else nullcontext() as target:  # noqa: PTH123
        while size > 0:
            if not (part := source.read(min(size, CHUNK_BYTES))):
                raise tarfile.ReadError("it is cut short")
            size -= len(part)
            sha256.update(part)
            if target:
                target.write(part)
    return sha256.hexdigest()
