"""Labelled images from a data file."""

from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nstar
from nstar.data import files
from nstar.data.images import ImageSet, read_images
from nstar.data.splits import Rows, Split
from nstar.errors import InputError
from nstar.spec.kernel_tasks import Images
from nstar_workers.labels import constant
from nstar_workers.streams import Purpose, stream
from nstar_workers.tasks.source import Facts, Floats, Samples, noisy

SHRUNK_NUMBERS = 2**20
"""Of the pixels that are shrunk at a time, since at full size all could take gigabytes."""


@nstar.task("images")
class ImageSource:
    """One shuffle of the images, the same at every d. Held-out images are never trained on.

    Rows are numbered as in the file, with its own test set last. ``train(n)`` serves
    ``train_rows[:n]``, and likewise ``test`` and ``validation``, in pilot trials too.
    """

    def __init__(self, task: Images, *, d: int, root_seed: int, seed: int, pilot: bool) -> None:
        shape = task.shape_at(d)
        if task.sha256 is None or task.rows is None or shape is None:
            raise InputError("the images task must be pinned to its file before it is run")
        fetch = partial(files.verified, task.file, task.sha256, allow_folder=True)
        self._images = read_images(task.sha256, fetch)
        self.shape, self._noise, self._root_seed, self._seed = shape, task.noise, root_seed, seed
        copied = self._images if task.split else None
        self._split = split = _split(task.rows, task.held_out_rows(), task.reserve, copied)
        rng = stream(root_seed, Purpose.TRAIN, seed)
        self.test_rows, rest = (split.pilot if pilot else split).draw(rng)
        self.validation_rows, self.train_rows = np.split(
            rest, [0 if pilot else task.validation_rows]
        )
        if not len(self.test_rows):
            own = stream(root_seed, Purpose.TEST, seed).permutation(task.own_test_rows)
            self.test_rows = task.rows + own
        self.labels = self._images.y.astype(np.int64)
        """The class of each of the file's rows, without noise."""
        guess = constant(self.labels[self.train_rows], classes=True)
        self.facts = Facts(classes=np.arange(self._images.classes), constant=guess)

    def images(self, rows: Rows | slice) -> Floats:
        """``[rows, height, width, channels]`` at the task's d, whatever the seed."""
        stored = self._images.x
        if stored.shape[1:] == self.shape:
            return self._shades(stored[rows])
        numbers, step = np.arange(len(stored))[rows], max(1, SHRUNK_NUMBERS // stored[0].size)
        parts = np.split(numbers, range(step, len(numbers), step))
        return np.concatenate([self._shades(stored[part]) for part in parts])

    def _shades(self, pixels: NDArray[Any]) -> Floats:
        x = pixels / 255.0 if pixels.dtype == np.uint8 else pixels.astype(np.float64)
        if x.shape[1:] != self.shape:
            means = _area_means(x.shape[1], self.shape[0])
            x = np.einsum("nhjc,ih->nijc", np.einsum("nhwc,jw->nhjc", x, means), means)
        return x

    def untested_rows(self) -> Rows:
        """The rows that no seed reports a test error on, in one random order for all seeds.

        With the file's own test set they are all the training images, and with ``reserve`` those
        outside its pool. Otherwise any image may be tested on, and there are none. Each seed still
        draws validation rows, and its pilot trials' test rows, from among them.
        """
        return np.random.Generator(np.random.SFC64(0)).permutation(self._split.untested())

    def train_labels(self, n: int) -> NDArray[np.int64]:
        """Those of ``train(n)``, with their noise, without reading an image."""
        if n > len(self.train_rows):
            raise InputError(f"n={n} is more than the {len(self.train_rows)} training images")
        rng = stream(self._root_seed, Purpose.NOISE, self._seed)
        return noisy(self.labels[self.train_rows[:n]], self._noise, self.facts, rng)

    def train(self, n: int) -> Samples:
        y = self.train_labels(n)
        return Samples(self._samples(self.train_rows[:n]).x, y)

    def test(self, count: int) -> Samples:
        return self._samples(self.test_rows[:count])

    def validation(self, count: int) -> Samples:
        return self._samples(self.validation_rows[:count])

    def _samples(self, rows: Rows) -> Samples:
        return Samples(self.images(rows).reshape(len(rows), -1), self.labels[rows])


@lru_cache(maxsize=1)
def _split(rows: int, test_rows: int, reserve: bool, copied: ImageSet | None) -> Split:
    of_copies = copied.split_of_copies(test_rows, reserve=reserve) if copied else None
    return of_copies or Split(np.arange(rows), test_rows, reserve=reserve)


def _area_means(side: int, smaller: int) -> Floats:
    """``[smaller, side]``: the share of each pixel in each pixel of the shrunk image."""
    edges = np.linspace(0, side, smaller + 1)
    covered = np.clip(edges[:, None] - np.arange(side), 0, 1)
    return np.diff(covered, axis=0) * smaller / side
