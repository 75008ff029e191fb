"""A file's labelled images, which are decoded once for each content and kept in the cache."""

import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from nstar.data.copies import are_expected, equal_rows
from nstar.data.kept import Arrays, kept
from nstar.data.splits import Rows, Split
from nstar.errors import InputError

MOST_BYTES = 2**30
"""Of the files once unpacked, and of the pixels once decoded."""
MOST_CLASSES = 1000
DECODING = 2
"""Names the cache's files. Raise it with any change to what they would hold."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ImageSet:
    x: NDArray[Any]
    """``[images, height, width, channels]``, in the file's own type, and mapped from disk."""
    y: NDArray[np.intp]
    """Classes, numbered from 0."""
    classes: int
    test_rows: int
    """This many images, at the end, are the file's own test set."""
    units: Rows
    """Equal for identical images."""
    notes: tuple[str, ...]

    def split_of_copies(self, test_rows: int, *, reserve: bool) -> Split | None:
        """One that keeps identical images on one side. None if there are none to keep so.

        With no ``test_rows`` the file's own test set is used, and its images are not trained on.
        """
        units, own = np.split(self.units, [len(self.x) - self.test_rows])
        rows = np.flatnonzero(~np.isin(units, [] if test_rows else own))
        if len(np.unique(units[rows])) == len(units):
            return None
        if not len(rows):
            raise InputError("every training image is also in the test set; set `test_rows`")
        return Split(units[rows], test_rows, reserve=reserve, rows=rows)


def read_images(sha256: str, verified: Callable[[], Path]) -> ImageSet:
    """The images of that content. ``verified`` is asked for its file only if they are not cached.

    Raises ``InputError`` for a file that is damaged, too large or of another kind.
    """
    from nstar.settings import load_settings

    return _opened(load_settings().cache_folder / "images" / f"{sha256}-{DECODING}.npy", verified)


@cached(LRUCache(2), key=lambda path, verified: path, lock=threading.Lock())
def _opened(path: Path, verified: Callable[[], Path]) -> ImageSet:
    stored, axes, y, test_rows, units, notes = kept(path, lambda: _decoded(verified))
    x = stored.transpose(np.argsort(axes))
    classes, said = int(y.max()) + 1, tuple(notes.tolist())
    return ImageSet(x=x, y=y, classes=classes, test_rows=int(test_rows), units=units, notes=said)


def _decoded(verified: Callable[[], Path]) -> Arrays:
    from nstar.data.image_formats import read_any

    x, labels, test_rows, notes = read_any(verified(), max_bytes=MOST_BYTES)
    verified()  # what was edited meanwhile must not be kept under the hash of what it was
    if x.dtype.kind == "f" and not np.isfinite(x).all():
        raise InputError("some pixels are NaN or infinite")
    if labels.dtype.kind == "f" and not (labels == np.round(labels)).all():
        raise InputError("labels must be classes; for a numeric target use the `table` task")
    names, y = np.unique(labels, return_inverse=True)
    if not 2 <= len(names) <= MOST_CLASSES:
        raise InputError(f"there must be 2 to {MOST_CLASSES} classes, not {len(names)}")
    # Channels that came first stay so in memory, since the rounding of a shrunk image follows that.
    axes = np.argsort(np.negative(x.strides), kind="stable")
    return x.transpose(axes), axes, y, np.array(test_rows), _units(x), np.array(notes, dtype=str)


def _units(x: NDArray[Any]) -> Rows:
    """Equal for copies. Images of so few pixels and shades that they must repeat are none."""
    which = equal_rows(x)
    _, first, counts = np.unique(which, return_index=True, return_counts=True)
    pixels = (x[:, *place].astype(np.float64) for place in np.ndindex(x.shape[1:]))
    if len(counts) == len(x) or are_expected(counts, pixels):
        return np.arange(len(x))
    # Each seed's split follows the units' numbers, and stored trials have them in this order.
    digests = [hashlib.sha256(x[row].tobytes()).digest() for row in first]
    return np.unique(digests, return_inverse=True)[1][which]
