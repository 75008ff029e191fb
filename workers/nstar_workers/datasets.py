"""The data of recent trials, kept between jobs.

A search returns to the same seeds at every n, and drawing a test set can cost a tenth of a trial.
"""

import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from cachetools import Cache, TLRUCache
from numpy.typing import NDArray

from nstar.data.copies import row_keys
from nstar.spec.findings import Survey
from nstar.spec.inputs import ShapedModel
from nstar.spec.kinds import Plugged
from nstar.spec.recipe import Recipe
from nstar.spec.training import PAGE
from nstar_workers import labels
from nstar_workers.definitions import Definition
from nstar_workers.scaling import Scaling
from nstar_workers.tasks import _population, _sampled
from nstar_workers.tasks._paged import Paged
from nstar_workers.tasks._tails import HeavyTailed
from nstar_workers.tasks.source import Floats, Samples, Source, Synthetic

CACHE_BYTES = 128 * 2**20
ENTRY_OVERHEAD_BYTES = 1024
FAR = 5
"""A target this many times larger or smaller than usual can be why a model fails."""
UNUSED_SECONDS = 60
"""Built-in tasks' data goes after so long, as their process serves one sweep after another."""


def _expiry(key: Any, samples: Samples, now: float) -> float:
    return math.inf if issubclass(key[0], Plugged) else now + UNUSED_SECONDS


_CACHE: Cache[Hashable, Samples] = TLRUCache(
    CACHE_BYTES,
    _expiry,
    getsizeof=lambda kept: kept.x.nbytes + kept.y.nbytes + ENTRY_OVERHEAD_BYTES,
)
_LAST_TEST: dict[Hashable, Samples] = {}


def forget() -> None:
    """Free the samples that are kept."""
    _CACHE.clear()
    _LAST_TEST.clear()


class Dataset:
    """A recipe's data at one seed, in the task's own units. The arrays are read-only.

    Classes are indices. Arms with the same task share it. What a model gets is :meth:`at`.
    """

    def __init__(self, recipe: Recipe, seed: int) -> None:
        task, d = recipe.task, recipe.d
        definition = Definition(task, d)
        self._source: Source
        self._population = None
        if task.declared().finite:
            self._source = points = _population.Points(recipe, seed)
            self.signature, self._population = points.signature, points.rows
        elif definition.takes("rng"):
            self._source, self.signature = _sampled.sampled(recipe, seed)
        else:
            self._source = definition(root_seed=recipe.root_seed, seed=seed, pilot=recipe.pilot)
            self.signature = task.signature(d)
        self._tails = self._source if isinstance(self._source, HeavyTailed) else None
        if getattr(recipe.training, "one_pass", False) and isinstance(self._source, Synthetic):
            self._source = Paged(**{f.name: getattr(self._source, f.name) for f in fields(Paged)})
        if recipe.classes:
            self.signature = replace(self.signature, classes=recipe.classes)
        loss = getattr(recipe.training, "loss", None)
        self.by_sign = bool(loss and loss.fits == "signs" and not self.signature.classes)
        """Whether the targets are -1 and 1, and a model's output is a score for their sign."""
        self._recipe, self._test_samples = recipe, recipe.test_samples
        # The label noise may follow the test set's variance.
        draws = d, recipe.root_seed, seed, recipe.pilot, recipe.reserve, recipe.test_samples
        self._key: tuple[Hashable, ...]
        self._key = (type(task), task.model_dump_json(), type(self._source), *draws)
        self.most_samples = task.most_pilot_samples() if recipe.pilot else task.most_samples()
        if rows := self._population:
            self.most_samples = rows.pilot_train if recipe.pilot else rows.train
        self.shares_test_rows = bool(rows or task.shared_test_rows())

    def served_by(self, source: Source) -> Self:
        """The same samples in another form."""
        other = copy(self)
        other._source, other._key = source, (*self._key, type(source))
        return other

    def at(self, n: int, *, indices: bool = False, columns: int | None = None) -> "TrialSamples":
        """With ``indices``, the model takes its integer inputs as such, and they stay whole.

        ``columns`` is how many scores it gives for classes, if that is not the fewest.
        """
        task, model, train = self._recipe.task, self._recipe.model, self.train(n)
        asked, facts = task.standardized(), self._source.facts
        in_own_units = facts.constant is not None or (facts.mean, facts.variance) != (0, 1)
        sees_to_it = in_own_units and not isinstance(model, Plugged)
        indices |= isinstance(model, ShapedModel) and bool(model.samples(self._recipe.d).vocabulary)
        scaling = Scaling.of(
            train,
            gaps=facts.gaps,
            x=asked is True and not indices,
            y=not (self.signature.classes or self.by_sign) and bool(asked or sees_to_it),
            centred=bool(asked) or model.centres_target(),
        )
        return TrialSamples(self, train, scaling, columns or self.signature.columns)

    def train(self, n: int) -> Samples:
        """Training sets nest, so the largest drawn so far serves every smaller n."""
        x, y = _cached((*self._key, "train"), lambda: self._source.train(n), at_least=n)
        return Samples(x[:n], y[:n])

    def pages(self, n: int) -> Callable[[int], Samples]:
        """The first n training samples, by the number of their page. A law's are drawn as asked."""
        if isinstance(self._source, Paged) and n > PAGE:
            return partial(self._source.page, n=n)
        whole = self.train(n)
        return lambda index: Samples(*(part[index * PAGE :][:PAGE] for part in whole))

    def test(self, count: int | None = None) -> Samples:
        """Without a count, those that ``test_error`` is taken on.

        These are as many as the recipe says, and then any that are drawn from a target's tails.
        """
        size = count or self._test_samples
        draw = self._tails.with_tails if self._tails and not count else self._source.test
        key = (*self._key, "test", count)
        # The last one is held whatever its size, as a trial asks for it several times.
        if (found := _LAST_TEST.get(key)) is None:
            _LAST_TEST.clear()
            found = _LAST_TEST[key] = _cached(key, lambda: draw(size))
        return found

    def test_is_kept(self) -> bool:
        return (*self._key, "test", None) in _CACHE

    def validation(self, count: int) -> Samples:
        return self._source.validation(count)

    def error(self, predicted: Floats, y: Floats) -> float:
        """The task's metric. It is infinite if any prediction is not finite."""
        if self.by_sign and np.isfinite(predicted).all():
            predicted = np.where(predicted > 0, 1.0, -1.0)
        variance = float(np.mean(self._source.facts.variance))
        return labels.error(self.signature, predicted, y) / variance

    def test_error(self, predicted: Floats) -> float:
        if not (source := self._tails):
            return self.error(predicted, self.test().y)

        def weighed() -> Samples:
            return Samples(np.sqrt(source.weights(self.test().x, self._test_samples)), np.empty(0))

        roots = _cached((*self._key, "test weights"), weighed).x
        return self.error(roots * predicted, roots * self.test().y)

    def checks(self, n: int, scaling: Scaling) -> dict[str, float]:
        """The columns by which the analysis tells an n* that does not mean what it seems to."""
        facts, found = self._source.facts, {}
        if facts.constant is not None:
            y = self.test().y
            misses = y != facts.constant if self.signature.classes else (y - facts.constant) ** 2
            found["constant_error"] = float(np.mean(misses) / np.mean(facts.variance))
        if self._population:
            found["shared_test_rows"] = float(self._population.shared)
            found["most_samples"] = float(self._population.train)
        if facts.repeats:
            found["seen_in_training"] = self._share_seen(n)
        mean = float(max(np.ravel(facts.mean), key=abs))
        deviation = math.sqrt(np.mean(facts.variance))
        if scaling.y is None and not self.by_sign and far_from_unit_scale(mean, deviation):
            found |= {"target_mean": mean, "target_std": deviation}
        return found

    def _share_seen(self, n: int) -> float:
        def keys(samples: Samples) -> Samples:
            return Samples(row_keys(samples.x), np.empty(0))

        test = _cached((*self._key, "test keys"), lambda: keys(self.test()))
        train = _cached((*self._key, "train keys"), lambda: keys(self.train(n)), at_least=n)
        known = np.sort(train.x[:n])
        return float(np.mean(known[np.searchsorted(known, test.x) % n] == test.x))


@dataclass(frozen=True)
class TrialSamples:
    """One trial's samples as its model gets them, and the errors of what that model puts out."""

    dataset: Dataset
    own: Samples
    """The training set in the task's units."""
    scaling: Scaling
    columns: int
    """How many numbers the model predicts for each sample."""

    @cached_property
    def train(self) -> Samples:
        return self.scaled(self.own)

    def test(self) -> Samples:
        return self.scaled(self.dataset.test())

    def split(self, count: int) -> tuple["TrialSamples", "TrialSamples"]:
        """The first so many and the rest, both scaled as all of them are."""
        first, rest = zip(*((part[:count], part[count:]) for part in self.own), strict=True)
        return replace(self, own=Samples(*first)), replace(self, own=Samples(*rest))

    def scaled(self, samples: Samples) -> Samples:
        """With labels that are shaped as the model's predictions are."""
        x, y = samples
        coded = labels.encode(y, self.columns) if self.dataset.signature.classes else y
        return Samples(self.scaling.inputs(x), self.scaling.labels(coded))

    def predictions(self, outputs: Floats) -> Floats:
        """``[n]`` or ``[n, columns]``: amounts in the task's units, or the scores of classes."""
        return self.scaling.predictions(outputs.reshape(-1, *[self.columns] * (self.columns > 1)))

    def error(self, outputs: Floats, y: Floats) -> float:
        """``y`` is in the task's units."""
        return self.dataset.error(self.predictions(outputs), y)

    def train_error(self, outputs: Floats) -> float:
        return self.error(outputs, self.own.y)

    def test_error(self, outputs: Floats) -> float:
        return self.dataset.test_error(self.predictions(outputs))

    def row_spread(self, outputs: Floats) -> dict[str, float]:
        """Where all seeds share test rows: how much a row's squared error varies, over its mean."""
        if self.dataset.signature.classes or not self.dataset.shares_test_rows:
            return {}
        y, predicted = self.dataset.test().y, self.predictions(outputs)
        with np.errstate(all="ignore"):
            squares = np.square((np.sign(predicted) if self.dataset.by_sign else predicted) - y)
            by_row = squares.reshape(len(y), -1).mean(axis=1)
            spread = float(by_row.std() / by_row.mean())
        return {"row_spread": spread} if math.isfinite(spread) else {}

    def checks(self) -> dict[str, float]:
        return self.dataset.checks(len(self.own.x), self.scaling)


def survey(recipe: Recipe) -> Survey | None:
    """What a task that is a function turns out to return."""
    if recipe.task.declared().finite:
        return _population.survey(recipe)
    return _sampled.survey(recipe) if Definition(recipe.task, recipe.d).takes("rng") else None


def far_from_unit_scale(mean: float, deviation: float) -> bool:
    return max(math.hypot(mean, deviation), max(abs(mean), 1) / deviation) >= FAR


def _cached(key: Hashable, draw: Callable[[], Samples], *, at_least: int = 0) -> Samples:
    samples = _CACHE.get(key)
    if samples is None or len(samples.x) < at_least:
        samples = Samples(*map(_frozen, draw()))
    with suppress(ValueError):  # more than the whole budget
        _CACHE[key] = samples  # each use puts off its expiry
    return samples


def _frozen(array: NDArray[Any]) -> NDArray[Any]:
    # A small view of a large array is copied, or it would hold memory that the budget does not see.
    whole = array.base.nbytes if isinstance(array.base, np.ndarray) else array.nbytes
    tight = array.flags.c_contiguous and whole <= array.nbytes + ENTRY_OVERHEAD_BYTES
    array = array.view() if tight else array.copy()
    array.flags.writeable = False
    return array
