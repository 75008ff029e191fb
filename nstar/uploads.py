"""What a service says of uploaded files, and the names that they may have."""

import posixpath
from datetime import datetime

from nstar.errors import InputError
from nstar.status import Reply

LONGEST_NAME = 1000
"""In bytes."""


class StoredFile(Reply):
    name: str
    """What its owner's specs write in `file`."""
    owner: str
    sha256: str
    size: int
    """In bytes."""
    folder: bool
    stored_at: datetime


class FilePage(Reply):
    items: tuple[StoredFile, ...]
    total: int
    limit: int
    offset: int
    max_file_bytes: int
    """The largest file, or archive of a folder, that the service takes."""


def upload_name(name: str) -> str:
    """In the one spelling that it is stored under. It never becomes a path on any disk."""
    parts = name.replace("\\", "/").split("/")
    plain = posixpath.normpath("/".join(parts))
    if not parts[0] or ".." in parts or plain == ".":
        raise InputError(
            f"{name[:200]!r} cannot name a file: it must be relative, and have no '..'"
        )
    unseen = any(ord(c) < 32 or 127 <= ord(c) < 160 or "\ud800" <= c <= "\udfff" for c in plain)
    if unseen or len(plain.encode()) > LONGEST_NAME:
        raise InputError(
            f"{name[:200]!r} cannot name a file: use up to {LONGEST_NAME} bytes, "
            "and no control characters"
        )
    return plain
