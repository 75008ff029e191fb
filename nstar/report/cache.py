"""Figures as files. Each is drawn once for what it shows, whichever sweep or process asks."""

import hashlib
import os
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from nstar.atomic import replacing
from nstar.report.content import FIGURES, Content, File, Format

MOST_BYTES = 100 * 2**20
"""The figures of about eighty sweeps. Past this, those that were used least recently go."""
_NOTHING = b"nothing to show"


def figure_files(
    content: Content, formats: Sequence[Format], home: Path | None, names: Sequence[str] = ()
) -> dict[str, bytes]:
    """By names such as ``n_star.png``, for the figures that have something to show.

    They are kept in ``home``, unless there is none or it cannot be written.
    """
    names = names or (*FIGURES, *content.metric_figures)
    wanted = [(name, format) for name in names for format in formats]
    found = None
    if home is not None:
        with suppress(OSError):
            found = _kept(content, wanted, home / "figures")
    found = found or _drawn(content, wanted)
    return {".".join(file): found[file] for file in wanted if found[file]}


def load_for_drawing() -> None:
    """Import what drawing takes, ahead of the results."""
    backends = (f"matplotlib.backends.backend_{name}" for name in ("agg", "pdf", "svg"))
    for name in ("nstar.report.files", "nstar.report.figures", "PIL.PngImagePlugin", *backends):
        import_module(name)


def _drawn(content: Content, wanted: Sequence[File]) -> dict[File, bytes]:
    from nstar.report.figures import saved  # Matplotlib loads only when it is needed

    return saved(content, wanted)


def _kept(content: Content, wanted: Sequence[File], folder: Path) -> dict[File, bytes]:
    keys = {
        name: hashlib.sha256(_look() + content.shown_in(name)).hexdigest() for name, _ in wanted
    }
    paths = {(name, format): folder / f"{keys[name]}.{format}" for name, format in wanted}
    if len(found := _read(paths)) == len(paths):
        return found
    folder.mkdir(exist_ok=True)
    # One for each host that shares the home: its file system may have no locks between them.
    host = hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]
    with FileLock(folder / f"lock-{host}", fallback_to_soft=False):
        found = _read(paths)  # whoever held the lock may have drawn them
        if missing := [file for file in wanted if file not in found]:
            found |= _drawn(content, missing)
            for file in missing:
                with replacing(paths[file], durable=False) as draft:
                    draft.write(found[file] or _NOTHING)
            _trim(folder)
    return found


def _read(paths: dict[File, Path]) -> dict[File, bytes]:
    found = {}
    for file, path in paths.items():
        with suppress(FileNotFoundError):
            os.utime(path, ns=(time.time_ns(),) * 2)
            if content := path.read_bytes():  # a power cut can leave a file empty
                found[file] = content.removeprefix(_NOTHING)
    return found


def _trim(folder: Path) -> None:
    room = MOST_BYTES
    files = [(path.stat(), path) for path in folder.glob("*.*")]
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
        if (room := room - max(status.st_size, 4096)) < 0:
            path.unlink()


@cache
def _look() -> bytes:
    """Changes with the code that draws."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(version("matplotlib").encode() + b"".join(sources)).digest()
