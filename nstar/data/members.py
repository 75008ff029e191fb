"""The files in a folder, a tar or a zip, by their paths in it. Nothing is unpacked to disk."""

import posixpath
import tarfile
import unicodedata
import zipfile
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from pathlib import Path

from nstar.data import folders
from nstar.errors import InputError, TooLargeError

MOST_MEMBERS = 400_000
_LITTER = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"}
_ZIP_NAMES_ARE_UTF8, _ZIP_IS_ENCRYPTED = 0x800, 0x1


class Unread(Enum):
    UNWANTED = "unwanted"
    LOST = "a link to nothing in the archive"


Members = dict[str, bytes | Unread]
Wanted = Callable[[str], bool]


def read_members(path: Path, wanted: Wanted, *, max_bytes: int) -> Members:
    """Without hidden files and what desktops leave behind. Empty if it is no folder or archive."""
    budget = _Budget(max_bytes)
    if path.is_dir():
        found = _folder(path, wanted, budget)
    elif is_zip(path):
        found = _zip(path, wanted, budget)
    else:
        found = _tar(path, wanted, budget)
    return {name: content for name, content in found.items() if not _is_litter(name)}


def is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in (b"PK\3\4", b"PK\5\6")


def check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise TooLargeError(
            f"the images take over {max_bytes / 2**30:.2g} GiB unpacked; keep fewer, or shrink them"
        )


class _Budget:
    """Is told each member's size before the member is read."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self._bytes, self._members = max_bytes, 0, 0

    def spend(self, size: int) -> None:
        self._bytes, self._members = self._bytes + size, self._members + 1
        check_size(self._bytes, self.max_bytes)
        if self._members > MOST_MEMBERS:
            raise TooLargeError(f"there are over {MOST_MEMBERS:,} files; keep fewer")


def _plain(name: str) -> str:
    """One spelling, whichever system wrote it."""
    return posixpath.normpath(unicodedata.normalize("NFC", name).replace("\\", "/").lstrip("/"))


def _is_litter(name: str) -> bool:
    parts = name.lower().split("/")
    return any(part in _LITTER or (part.startswith(".") and part != "..") for part in parts)


def _folder(path: Path, wanted: Wanted, budget: _Budget) -> Members:
    listed = {_plain(name): (name, seen.st_size) for name, seen in folders.members(path)}
    chosen = {name: file for name, file in listed.items() if wanted(name) and not _is_litter(name)}
    for _, size in chosen.values():
        budget.spend(size)
    read = {name: (path / file).read_bytes() for name, (file, _) in chosen.items()}
    return {name: read.get(name, Unread.UNWANTED) for name in listed}


def _zip(path: Path, wanted: Wanted, budget: _Budget) -> Members:
    with zipfile.ZipFile(path) as archive:
        listed = {_zipped_name(info): info for info in archive.infolist() if not info.is_dir()}
        chosen = {n: info for n, info in listed.items() if wanted(n) and not _is_litter(n)}
        for info in chosen.values():
            budget.spend(info.file_size)
            if info.flag_bits & _ZIP_IS_ENCRYPTED:
                raise InputError("the zip has a password; unpack it, and name the folder")
            # With the other methods, zipfile unpacks all that there is, whatever size is declared.
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InputError("the zip is not a deflated one; unpack it, and name the folder")
        found: Members = dict.fromkeys(listed, Unread.UNWANTED)
        for name, info in chosen.items():
            with archive.open(info) as file:
                found[name] = file.read(info.file_size)
    return found


def _zipped_name(info: zipfile.ZipInfo) -> str:
    name = info.filename
    if not info.flag_bits & _ZIP_NAMES_ARE_UTF8:
        with suppress(UnicodeError):  # macOS writes UTF-8 without saying so
            name = name.encode("cp437").decode()
    return _plain(name)


def _tar(path: Path, wanted: Wanted, budget: _Budget) -> Members:
    try:
        archive = tarfile.open(path, tarinfo=folders.BoundedHeader, encoding="utf-8")  # noqa: SIM115
    except tarfile.ReadError:
        return {}
    found: Members = {}
    links: dict[str, str] = {}
    with archive:
        for member in archive:
            budget.spend(member.size)  # to pass over a member is to decompress it too
            check_size(member.offset_data // 2, budget.max_bytes)  # and so are the headers
            name = _plain(member.name)
            if member.issym() or member.islnk():
                start = posixpath.dirname(name) if member.issym() else ""
                links[name] = _plain(posixpath.join(start, member.linkname))
            elif member.isfile():
                file = archive.extractfile(member) if wanted(name) else None
                found[name] = file.read() if file else Unread.UNWANTED
        _check_end(archive)
    for name, target in links.items():
        for _ in range(8):
            target = links.get(target, target)
        content = found.get(target) if wanted(name) else Unread.UNWANTED
        found[name] = Unread.LOST if content is None else content
        budget.spend(len(content) if isinstance(content, bytes) else 0)
    return found


def _check_end(archive: tarfile.TarFile) -> None:
    """tarfile takes a damaged or missing header for the end, and stops short of the checksum."""
    assert archive.fileobj is not None
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it breaks off before its end")
    archive.fileobj.read(folders.MOST_HEADER_BYTES)
