"""A kernel with anchors, and ridge regression on features."""

import pickle
from itertools import pairwise

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from nstar.spec.ridge import LEFT_OUT, RIDGE_GRID
from nstar.trials import Job
from nstar_workers import jobs
from nstar_workers.datasets import Dataset
from nstar_workers.kernels import primal
from nstar_workers.kernels.anchors import Projection
from tests.support.kernels import KAPPAS, build_kernel, gram, model, recipe, task

TASK = task("invariant", group={"kind": "cyclic"}, degree=2, noise=0.3)
KERNELS = [
    {"kappa": KAPPAS["exp"]},
    {"kappa": KAPPAS["laplace_c1"]},
    {"kappa": KAPPAS["poly2"]},  # of low rank, so its anchors are dependent
    {"kappa": KAPPAS["exp"], "group": {"kind": "cyclic"}},
]


def projection(spec, anchors):
    return Projection(build_kernel(spec, anchors.shape[1], anchors), anchors)


def fits(features, y, sizes, ridge):
    def block(start, stop):
        return torch.nn.functional.pad(features, (0, 0, 0, stop))[start:stop]

    return primal.fits(block, y, sizes, scale=1.0, ridge=ridge)


def trials(spec, sizes, **training):
    job = Job(recipe=recipe(TASK, spec, 6, **training), trials=tuple((n, 0) for n in sizes))
    return {record.n: record for record in jobs.run_job(job)}


@pytest.mark.parametrize("fields", KERNELS)
def test_the_gram_matrix_converges_as_the_anchors_grow(fields):
    x, spec = (
        torch.tensor(np.random.default_rng(0).normal(size=(260, 6))),
        model("kernel", **fields),
    )
    exact, misses = gram(spec, x.numpy()), []
    for count in (2, 6, 18, 260):
        features = projection(spec, x[:count])(x).numpy()
        misses.append(np.abs(features @ features.T - exact).mean())
    assert misses == sorted(misses, reverse=True)
    assert misses[-1] < 1e-9 < misses[1]


@pytest.mark.parametrize("kappa", ["laplace_c1", "arccos0", "ntk_2"])
@pytest.mark.parametrize(("dtype", "mean"), [(torch.float32, 500), (torch.float64, 1e7)])
def test_anchors_may_be_all_but_parallel(kappa, dtype, mean):
    x = torch.tensor(np.random.default_rng(0).normal(mean, size=(400, 3)), dtype=dtype)
    spec = model("kernel", kappa=KAPPAS[kappa])
    features = projection(spec, x)(x).numpy()
    assert np.abs(features @ features.T - gram(spec, x.numpy())).max() < 0.05


@pytest.mark.parametrize("fields", KERNELS)
@pytest.mark.parametrize("ridge", [0.01, "loo"])
def test_with_all_points_as_anchors_features_give_the_exact_fit(fields, ridge):
    spec, n = model("kernel", **fields), 300
    exact, data = trials(spec, [n], ridge=ridge)[n], Dataset(recipe(TASK, spec, 6), 0)
    x, y, x_test = map(torch.tensor, (*data.train(n), data.test().x))
    features, scale = projection(spec, x.double()), np.diag(gram(spec, x[:64].numpy())).mean()
    given = None if ridge == "loo" else ridge / scale
    fit = fits(features(x.double()) / scale**0.5, y.double()[:, None], [n], given)[n]
    predicted = (features(x_test.double()) / scale**0.5 @ fit.coefficients[0]).numpy()
    assert data.test_error(predicted) == pytest.approx(exact.test_error, rel=1e-7)
    assert fit.ridge * scale == pytest.approx(exact.extras["ridge"])
    assert fit.degrees_of_freedom == pytest.approx(exact.extras["degrees_of_freedom"], rel=1e-7)
    assert fit.rkhs_norm / scale**0.5 == pytest.approx(exact.param_norm, rel=1e-7)


def test_a_curve_is_exact_up_to_its_anchors_and_then_goes_on_learning():
    exact, anchored = model("kernel"), model("kernel", anchors=200)
    expected, found = trials(exact, [50, 200, 400]), trials(anchored, [50, 200, 400, 5000])
    assert [found[n].test_error for n in (50, 200)] == [expected[n].test_error for n in (50, 200)]
    assert found[400].test_error != expected[400].test_error
    assert found[400].test_error == pytest.approx(expected[400].test_error, rel=0.05)
    assert found[5000].test_error < found[400].test_error / 3


@pytest.mark.parametrize("training", [{}, {"ridge": "oracle"}, {"dtype": "float32"}])
def test_a_trial_does_not_depend_on_the_sizes_beside_it(training):
    spec = model("kernel", anchors=150)
    together = trials(spec, [100, 700, 1024, 1025, 2500], **training)
    for n in (700, 1024, 1025, 2500):
        alone = trials(spec, [n], **training)[n]
        assert (alone.test_error, alone.extras) == (together[n].test_error, together[n].extras)


def test_the_model_of_a_trial_gives_its_error():
    arm = recipe(TASK, model("kernel", anchors=40), 6)
    fitted, data = pickle.loads(jobs.fit(arm, 1500, 0)), Dataset(arm, 0)
    error = data.test_error(fitted.predict(data.test().x))
    assert error == pytest.approx(trials(arm.model, [1500])[1500].test_error, rel=1e-9)


def test_fits_on_features_equal_scikit_learns_at_every_size():
    rng = np.random.default_rng(1)
    features, y = rng.normal(size=(2300, 300)), rng.normal(size=(2300, 3))
    for n, fit in fits(*map(torch.tensor, (features, y)), [90, 1024, 2300], 0.7).items():
        expected = Ridge(alpha=0.7, fit_intercept=False).fit(features[:n], y[:n])
        assert np.allclose(fit.coefficients, expected.coef_, rtol=0, atol=1e-10)
        assert np.allclose(fit.fitted.T, expected.predict(features[: min(n, LEFT_OUT)]))


def test_a_curve_reads_each_block_of_features_once():
    asked = []

    def block(start, stop):
        asked.append((start, stop))
        return torch.randn(stop - start, 5)

    primal.fits(block, torch.randn(4000, 1), [10, 1500, 1600, 4000], scale=1.0, ridge=None)
    assert asked == list(pairwise(range(0, 5000, primal.BLOCK)))


@pytest.mark.parametrize("noise", [0.003, 0.1, 1.0])
def test_the_ridge_has_the_least_error_on_points_left_out_by_refitting(noise):
    rng = np.random.default_rng(2)
    features = rng.normal(size=(40, 25)) * 0.7 ** np.arange(25)
    y = features @ rng.normal(size=(25, 1)) + noise * rng.normal(size=(40, 1))

    def error(ridge):
        others = (np.delete(np.arange(40), i) for i in range(40))
        grams = ((features[o].T @ features[o], features[o].T @ y[o]) for o in others)
        weights = np.array([np.linalg.solve(g + ridge * np.eye(25), b) for g, b in grams])
        return np.square(np.einsum("nf,nfo->no", features, weights) - y).mean()

    chosen = fits(*map(torch.tensor, (features, y)), [40], None)[40].ridge
    assert chosen == min(RIDGE_GRID, key=error)


def test_a_ridge_that_cannot_be_factorised_is_raised():
    features = torch.ones(50, 4, dtype=torch.float64)
    fit = fits(features, features[:, :1], [50], 0.0)[50]
    assert fit.failed_ridges > 0
    assert fit.ridge > 0
    assert np.allclose(fit.fitted, 1)


def test_memory_grows_with_the_data_alone():
    arm = recipe(TASK, model("kernel", anchors=1000), 6)
    assert arm.memory_bytes(200_000) - arm.memory_bytes(2000) == 198_000 * 2 * 6 * 8
