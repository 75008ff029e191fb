"""The data of recent trials, kept between jobs.

A search returns to the same seeds at every n, and drawing a test set can cost a tenth of a trial.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from nstar.spec.kinds import Plugged
from nstar.spec.recipe import Recipe
from nstar_workers import labels
from nstar_workers.definitions import Definition
from nstar_workers.tasks._sampled import sampled
from nstar_workers.tasks.source import Floats, Samples, Source

CACHE_BYTES = 128 * 2**20
ENTRY_OVERHEAD_BYTES = 1024

_CACHE: LRUCache[Hashable, Samples] = LRUCache(
    CACHE_BYTES, getsizeof=lambda kept: kept.x.nbytes + kept.y.nbytes + ENTRY_OVERHEAD_BYTES
)


class Dataset:
    """A recipe's data at one seed. Arms with the same task share it. The arrays are read-only."""

    def __init__(self, recipe: Recipe, seed: int) -> None:
        task, model, d = recipe.task, recipe.model, recipe.d
        definition = Definition(task, d)
        self._source: Source
        if definition.takes("rng"):
            self._source, self.signature = sampled(task, d, recipe.root_seed, seed)
        else:
            self._source = definition(root_seed=recipe.root_seed, seed=seed)
            self.signature = task.signature(d)
        shape = self.signature.shape
        if shape != (d,) and not (
            isinstance(model, Plugged) or Definition(model, d).takes("shape")
        ):
            raise definition.fault(
                f"has inputs of shape {shape}, but model {model.kind!r} needs rows of {d} numbers; "
                "flatten them, or use a model of your own"
            )
        self._test_samples = recipe.test_samples
        self._key = (type(task), task.model_dump_json(), d, recipe.root_seed, seed)

    def train(self, n: int) -> Samples:
        """Training sets nest, so the largest drawn so far serves every smaller n."""
        x, y = _cached((*self._key, "train"), lambda: self._source.train(n), at_least=n)
        return Samples(x[:n], y[:n])

    def test(self, count: int | None = None) -> Samples:
        """As many as the recipe says, unless told otherwise."""
        size = count or self._test_samples
        return _cached((*self._key, "test", size), lambda: self._source.test(size))

    def test_is_kept(self) -> bool:
        return (*self._key, "test", self._test_samples) in _CACHE

    def validation(self, count: int) -> Samples:
        return self._source.validation(count)

    def error(self, predicted: Floats, y: Floats) -> float:
        """The task's metric. It is infinite if any prediction is not finite."""
        return labels.error(self.signature, predicted, y)


def _cached(key: Hashable, draw: Callable[[], Samples], *, at_least: int = 0) -> Samples:
    samples = _CACHE.get(key)
    if samples is None or len(samples.x) < at_least:
        samples = Samples(*map(_frozen, draw()))
        with suppress(ValueError):  # more than the whole budget
            _CACHE[key] = samples
    return samples


def _frozen(array: NDArray[Any]) -> NDArray[Any]:
    # A small view of a large array is copied, or it would hold memory that the budget does not see.
    whole = array.base.nbytes if isinstance(array.base, np.ndarray) else array.nbytes
    tight = array.flags.c_contiguous and whole <= array.nbytes + ENTRY_OVERHEAD_BYTES
    array = array.view() if tight else array.copy()
    array.flags.writeable = False
    return array
