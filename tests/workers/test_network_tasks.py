"""The separation and sparse tasks."""

from typing import get_args

import numpy as np
import pytest
from scipy import stats

from nstar.spec.tasks import Separation, Sparse, SparseFunction
from nstar_workers.streams import standard_normal
from nstar_workers.tasks import separation, sparse

PLACE = {"d": 16, "root_seed": 0, "seed": 0}


def test_normal_draws_are_normal_and_independent():
    x = standard_normal(np.random.default_rng(0), 333, 999)
    assert (x.shape, x.dtype) == ((333, 999), np.float32)
    assert stats.kstest(x.ravel(), "norm").pvalue > 0.01
    assert stats.kurtosis(x, axis=None) == pytest.approx(0, abs=0.03)
    for values in (x.ravel(), x.ravel() ** 2 - 1):
        spectrum = np.abs(np.fft.rfft(values.astype(float))) ** 2
        at_every_lag = np.fft.irfft(spectrum)
        assert np.abs(at_every_lag[1:]).max() < 0.015 * at_every_lag[0]


def test_separation_is_the_clipped_product_of_two_sums():
    x, y = separation.separation(Separation(kind="separation", truncation=2), **PLACE).test(200)
    for row, label in zip(x.astype(float), y, strict=True):
        q1, q2 = (sum(row[i] ** 2 - row[i + 1] ** 2 for i in range(s, s + 8, 2)) for s in (0, 8))
        assert label == pytest.approx(min(2, max(-2, q1 * q2 / 16)), abs=1e-5)
    assert np.abs(y).max() == 2


SOURCES = [
    (separation.separation, Separation(kind="separation", noise=0.5)),
    *(
        (sparse.sparse, Sparse(kind="sparse", function=f, coordinates=c, noise=0.5))
        for f in get_args(SparseFunction)
        for c in ((3,), (0, "random", -1))
    ),
]


@pytest.mark.parametrize(("source", "task"), SOURCES)
def test_inputs_and_targets_are_standardised(source, task):
    x, y = source(task, **PLACE).test(100_000)
    assert (x.dtype, y.dtype) == (np.float32, np.float32)
    assert [x.mean(), x.var(), y.mean(), y.var()] == pytest.approx([0, 1, 0, 1], abs=0.04)


@pytest.mark.parametrize(("source", "task"), SOURCES[:2])
def test_training_sets_nest_and_only_they_are_noisy(source, task):
    noisy, clean = source(task, **PLACE), source(task.model_copy(update={"noise": 0}), **PLACE)
    small, large = noisy.train(77), noisy.train(5000)
    assert all(np.array_equal(part, whole[:77]) for part, whole in zip(small, large, strict=True))
    assert (large.y - clean.train(5000).y).std() == pytest.approx(0.5, rel=0.05)
    np.testing.assert_array_equal(noisy.test(50).y, clean.test(50).y)
    held_out = [noisy.test(50).x, noisy.validation(50).x]
    others = [
        source(task, **PLACE | change).train(50).x for change in ({"seed": 1}, {"root_seed": 1})
    ]
    rows = np.concatenate([large.x, *held_out, *others])
    assert len(np.unique(rows, axis=0)) == len(rows)


def test_sparse_reads_the_named_coordinates():
    task = Sparse(kind="sparse", coordinates=(3, "middle", -2))
    x, y = sparse.sparse(task, **PLACE).test(100)
    product = np.prod(x[:, [3, 8, 14]] / 12**0.5 + 0.5, axis=1)
    np.testing.assert_allclose(y, (product - 1 / 8) / (1 / 27 - 1 / 64) ** 0.5, atol=1e-5)


def test_random_coordinates_are_distinct_and_vary_with_the_seed():
    task = Sparse(kind="sparse", coordinates=("random", 2, "random"))
    drawn = [sparse.coordinates(task, d=5, root_seed=0, seed=seed) for seed in range(60)]
    assert all(len(set(chosen)) == 3 and 2 in chosen for chosen in drawn)
    assert len(set(map(frozenset, drawn))) == 6
