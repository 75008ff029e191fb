"""The files that a spec may read: those inside the data folder, known by their content."""

import hashlib
import os
import stat
from functools import lru_cache
from pathlib import Path

from nstar.errors import InputError

MOST_FILES = 256
"""In a folder that a spec names."""


def locate(data_folder: Path, name: str, *, allow_folder: bool = False) -> Path:
    """The real path of ``name``, which must lie in the data folder once links are followed."""
    root = Path(os.path.realpath(data_folder))
    try:
        # A spec written on Windows must mean the same file.
        path = _confined(root, root / name.replace("\\", "/"), name)
        mode = path.stat().st_mode
    except InputError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"there is no {name!r} in the data folder, {root}. Put it there, or set NSTAR_DATA_DIR"
        ) from None
    except (OSError, ValueError) as error:
        raise _unreadable(name, error) from None
    if stat.S_ISREG(mode):
        return path
    if not (allow_folder and stat.S_ISDIR(mode)):
        raise InputError(f"{name!r} is not a regular file")
    for member in _members(path):
        _confined(root, member, f"{name}/{member.name}")
    return path


def digest(path: Path) -> str:
    """The SHA-256 of a file, or of the names and digests of the files directly in a folder."""
    try:
        if path.is_dir():
            listing = "".join(f"{digest(file)} {file.name}\n" for file in _members(path))
            return hashlib.sha256(os.fsencode(listing)).hexdigest()
        seen = path.stat()
        return _file_digest(path, (seen.st_ino, seen.st_size, seen.st_mtime_ns, seen.st_ctime_ns))
    except OSError as error:
        raise _unreadable(path.name, error) from None


def verified(name: str, sha256: str | None, *, allow_folder: bool = False) -> Path:
    """On a worker: its own copy of ``name``, which must hold what was submitted."""
    from nstar.settings import load_settings

    path = locate(load_settings().data_folder, name, allow_folder=allow_folder)
    if sha256 is not None and digest(path) != sha256:
        raise InputError(
            f"{path} is not the {name!r} that the sweep was submitted with. "
            "Restore that file and retry, or submit the sweep again"
        )
    return path


def _confined(root: Path, path: Path, name: str) -> Path:
    real = Path(os.path.realpath(path))
    if not real.is_relative_to(root):
        # The same words whether or not the target exists, so a refusal reveals nothing outside.
        raise InputError(
            f"{name!r} leads out of the data folder, {root}. "
            "Copy the file there, or set NSTAR_DATA_DIR"
        )
    return real


def _members(folder: Path) -> list[Path]:
    files: list[Path] = []
    try:
        for path in folder.iterdir():
            if path.is_file() and not path.name.startswith("."):
                files.append(path)
            if len(files) > MOST_FILES:
                raise InputError(f"the folder {folder.name!r} has more than {MOST_FILES} files")
    except OSError as error:
        raise _unreadable(folder.name, error) from None
    return sorted(files)


@lru_cache(maxsize=1024)
def _file_digest(path: Path, version: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _unreadable(name: str, error: Exception) -> InputError:
    return InputError(f"cannot read {name!r}: {getattr(error, 'strerror', None) or error}")
