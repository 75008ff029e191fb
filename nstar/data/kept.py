"""Arrays that are slow to make, kept on disk so that processes make them once and share them."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nstar.atomic import replacing

logger = logging.getLogger(__name__)

MOST_BYTES = 8 * 2**30
"""In one folder. Past it, the files that were opened longest ago are deleted."""

Arrays = Sequence[NDArray[Any]]


def kept(path: Path, make: Callable[[], Arrays]) -> Arrays:
    """What ``make`` returns, read-only. The first array is mapped into memory, and not read.

    A file that is cut short is made again. Where none can be written, every process makes its own.
    """
    if found := _open(path):
        return found
    from filelock import FileLock

    with ExitStack() as stack:
        with suppress(OSError):  # the lock only saves work
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock"), fallback_to_soft=False))
        if found := _open(path):
            return found
        made = make()
        try:
            _make_room(path.parent, sum(array.nbytes for array in made))
            _write(path, made)
        except OSError as error:
            logger.warning("%s cannot be written, so it will be made again: %s", path, error)
    for array in made:
        array.flags.writeable = False
    return _open(path) or made


def _open(path: Path) -> Arrays | None:
    try:
        first = np.lib.format.open_memmap(path, mode="r")
        with path.open("rb") as file:
            file.seek(first.offset + first.nbytes)
            others = [np.load(file) for _ in range(np.load(file))]
    except (OSError, ValueError, EOFError):
        return None
    with suppress(OSError):
        os.utime(path)
    for array in others:
        array.flags.writeable = False
    return [np.asarray(first), *others]


def _write(path: Path, arrays: Arrays) -> None:
    """As ``.npy`` files end to end: the first array, the number of others, and those."""
    with replacing(path) as file:
        for array in (arrays[0], np.array(len(arrays) - 1), *arrays[1:]):
            np.save(file, array, allow_pickle=False)


def _make_room(folder: Path, size: int) -> None:
    """A process that has mapped a deleted file keeps its pages."""
    seen = {}
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            seen[path] = path.stat()
    for path in sorted(seen, key=lambda path: seen[path].st_mtime, reverse=True):
        size += seen[path].st_size
        if size > MOST_BYTES:
            path.unlink(missing_ok=True)
