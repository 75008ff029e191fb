"""The rows of a user's file, split and scaled for one seed."""

from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

import nstar
from nstar.data.files import verified
from nstar.errors import InputError
from nstar.spec.table import TableTask
from nstar_workers.labels import encode
from nstar_workers.streams import Purpose, stream
from nstar_workers.tasks.source import Floats, Samples

if TYPE_CHECKING:
    from nstar.data.dataset import TableData


@nstar.task("table")
class Rows:
    """The split depends on the seed alone, so that every d and arm is tested on the same rows.

    Means and scales come from all the training rows, whatever n is, so that training sets nest.
    """

    def __init__(self, task: TableTask, *, d: int, root_seed: int, seed: int) -> None:
        path = verified(task.file, task.sha256)
        if task.shape is None:
            raise InputError(f"{task.file!r} has not been measured; admit the spec first")
        data = _read(task.model_copy(update={"noise": 0.0}), path)
        self._task, self._data, self._d = task, data, d
        self._root_seed, self._seed = root_seed, seed
        split = stream(root_seed, Purpose.TARGET, 0, seed)
        order = split.permutation(len(data.y))
        self._test_rows, self._train_rows = np.split(order, [task.default_test_samples()])
        count = data.x.shape[1]
        features = split.permutation(count) if task.take == "random" else np.arange(count)
        self._features = features[:d]

    def train(self, n: int) -> Samples:
        if n > len(self._train_rows):
            raise InputError(f"n={n}, but the data has {len(self._train_rows)} training rows")
        x, y = self._samples(self._train_rows[:n], Purpose.TRAIN)
        if self._task.noise:
            y = y + self._task.noise * self._stream(Purpose.NOISE).standard_normal(n)
        return Samples(x, y)

    def test(self, count: int) -> Samples:
        return self._samples(self._test_rows[:count], Purpose.TEST)

    def validation(self, count: int) -> Samples:
        raise InputError("a table has no rows set aside for an oracle's choice")

    def _samples(self, rows: NDArray[np.intp], purpose: Purpose) -> Samples:
        x = self._data.x[np.ix_(rows, self._features)]
        mean, scale = self._feature_moments
        x = np.where(np.isnan(x), mean, x)
        if self._task.standardize:
            x = (x - mean) / scale
        noise = self._stream(purpose).standard_normal((len(rows), self._d - x.shape[1]))
        return Samples(np.hstack([x, noise]), self._labels(self._data.y[rows]))

    def _labels(self, y: Floats) -> Floats:
        classes = self._data.classes
        if classes is None:
            mean, scale = _moments(self._data.y[self._train_rows, None])
            return (y - mean) / scale
        return encode(y, classes)

    @cached_property
    def _feature_moments(self) -> tuple[Floats, Floats]:
        return _moments(self._data.x[np.ix_(self._train_rows, self._features)])

    def _stream(self, purpose: Purpose) -> np.random.Generator:
        return stream(self._root_seed, purpose, self._d, self._seed)


@lru_cache(maxsize=2)
def _read(task: TableTask, path: Path) -> "TableData":
    return task.read(path)


def _moments(x: Floats) -> tuple[Floats, Floats]:
    """Each column's mean and standard deviation over its known values; 1 for one that is flat."""
    known = ~np.isnan(x)
    count = np.maximum(known.sum(axis=0), 1)
    mean = x.sum(axis=0, where=known) / count
    scale = np.sqrt(np.square(x - mean).sum(axis=0, where=known) / count)
    return mean, np.where(scale > 1e-12 * np.abs(mean), scale, 1.0)
