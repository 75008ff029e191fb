"""The data of recent trials, kept between jobs.

A search returns to the same seeds at every n, and drawing a test set can cost a tenth of a trial.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

import numpy as np

from nstar.trials import Recipe
from nstar_workers import catalog
from nstar_workers.tasks.source import Floats, Samples

CACHE_BYTES = 128 * 2**20
ENTRY_OVERHEAD_BYTES = 1024


class SampleCache:
    """Read-only samples within a budget of bytes. The least recently used go first."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._entries: OrderedDict[Hashable, Samples] = OrderedDict()
        self._lock = threading.Lock()
        self.held_bytes = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable, draw: Callable[[], Samples], *, at_least: int = 0) -> Samples:
        """What is kept under ``key`` if it has enough rows, and otherwise a fresh draw."""
        with self._lock:
            if (kept := self._entries.get(key)) is not None and len(kept.x) >= at_least:
                self._entries.move_to_end(key)
                return kept
        samples = Samples(*map(_frozen, draw()))
        if _size(samples) <= self._budget:
            with self._lock:
                if (replaced := self._entries.pop(key, None)) is not None:
                    self.held_bytes -= _size(replaced)
                self._entries[key] = samples
                self.held_bytes += _size(samples)
                while self.held_bytes > self._budget:
                    self.held_bytes -= _size(self._entries.popitem(last=False)[1])
        return samples


def _frozen(array: Floats) -> Floats:
    # A small view of a large array is copied, or it would hold memory that the budget does not see.
    whole = array.base.nbytes if isinstance(array.base, np.ndarray) else array.nbytes
    tight = array.flags.c_contiguous and whole <= array.nbytes + ENTRY_OVERHEAD_BYTES
    array = array.view() if tight else array.copy()
    array.flags.writeable = False
    return array


def _size(samples: Samples) -> int:
    return samples.x.nbytes + samples.y.nbytes + ENTRY_OVERHEAD_BYTES


_CACHE = SampleCache(CACHE_BYTES)


class Dataset:
    """A recipe's data at one seed. Arms with the same task share it. The arrays are read-only."""

    def __init__(self, recipe: Recipe, seed: int) -> None:
        self._source = catalog.source(recipe, seed)
        self._test_samples = recipe.test_samples
        task = recipe.task
        self._key = (type(task), task.model_dump_json(), recipe.d, recipe.root_seed, seed)
        self._test_key = (*self._key, "test", recipe.test_samples)

    def train(self, n: int) -> Samples:
        """Training sets nest, so the largest drawn so far serves every smaller n."""
        x, y = _CACHE.get((*self._key, "train"), lambda: self._source.train(n), at_least=n)
        return Samples(x[:n], y[:n])

    def test(self) -> Samples:
        return _CACHE.get(self._test_key, lambda: self._source.test(self._test_samples))

    def test_is_kept(self) -> bool:
        return self._test_key in _CACHE

    def error(self, predicted: Floats, labels: Floats) -> float:
        return self._source.error(predicted, labels)
