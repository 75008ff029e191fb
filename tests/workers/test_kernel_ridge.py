"""Kernel ridge regression for a whole curve, against scikit-learn and brute force."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge

from nstar.errors import InputError
from nstar.spec.ridge import RIDGE_GRID, VALIDATION_SAMPLES
from nstar.trials import Job
from nstar_workers.datasets import Dataset
from nstar_workers.jobs import fit, run_job
from nstar_workers.kernels import cholesky, curve
from nstar_workers.kernels import gram as tiles
from tests.support.kernels import KAPPAS, REFERENCE, build_kernel, gram, model, recipe, task

TASK = task("invariant", noise=0.3)
PLAIN = model("kernel", kappa=KAPPAS["exp"])
CYCLIC = model("kernel", kappa=KAPPAS["exp"], group={"kind": "cyclic"})
LINEAR = model("kernel", kappa=KAPPAS["lin"])


def triangle_of(kernel, x):
    x = torch.tensor(x, dtype=torch.float64)
    function = build_kernel(kernel, x.shape[1], x)
    return tiles.lower_triangle(function, tiles.embed(function, x), len(x))


def trials(recipe, sizes, seed=0):
    return run_job(Job(recipe=recipe, trials=tuple((n, seed) for n in sizes)))


def fitted(matrix, y, ridge):
    return KernelRidge(kernel="precomputed", alpha=ridge).fit(matrix, y)


def test_predictions_match_the_reference():
    case = REFERENCE["krr"]
    triangle, y = triangle_of(CYCLIC, case["X"]), torch.tensor(case["y"]).double()[:, None]
    for n, expected in ((int(n), float(text)) for n, text in case["prediction"].items()):
        fit = curve.fixed_fits(triangle, y, [n], scale=1, ridge=0.01 * n)[n]
        prediction = fit.coefficients.numpy() @ gram(CYCLIC, case["X"][:n], [case["query"]])
        assert prediction.item() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("outputs", [1, 3])
def test_predictions_agree_with_scikit_learn_at_every_n_and_ridge(outputs):
    rng = np.random.default_rng(0)
    x, queries, y = (
        rng.normal(size=(750, 5)),
        rng.normal(size=(40, 5)),
        rng.normal(size=(750, outputs)),
    )
    matrix, cross = gram(CYCLIC, x), gram(CYCLIC, x, queries)
    ridges = [
        np.diag(matrix).mean() * multiple for multiple in (RIDGE_GRID[0], 1e-2, RIDGE_GRID[-1])
    ]
    sizes = [1, 2, 64, 65, 100, 256, 257, 750]
    solutions = cholesky.solve(triangle_of(CYCLIC, x), torch.tensor(y), ridges, sizes)
    assert list(solutions) == sizes
    for n in sizes:
        for ridge, coefficients in zip(ridges, solutions[n].coefficients.numpy(), strict=True):
            expected = fitted(matrix[:n, :n], y[:n], ridge).predict(cross[:n].T)
            assert np.abs(coefficients @ cross[:n] - expected.T).max() < 1e-8


def leave_one_out_by_refitting(matrix, y, ridge):
    errors = []
    for left_out in range(len(y)):
        kept = np.arange(len(y)) != left_out
        coefficients = np.linalg.solve(matrix[kept][:, kept] + ridge * np.eye(len(y) - 1), y[kept])
        errors.append(matrix[left_out, kept] @ coefficients - y[left_out])
    return np.mean(np.square(errors))


def test_leave_one_out_agrees_with_refitting():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(40, 4)), rng.normal(size=(40, 2))
    solutions = cholesky.solve(triangle_of(PLAIN, x), torch.tensor(y), RIDGE_GRID, [2, 17, 40])
    for n, solution in solutions.items():
        expected = [leave_one_out_by_refitting(gram(PLAIN, x[:n]), y[:n], r) for r in RIDGE_GRID]
        assert curve.leave_one_out(solution) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("rule", ["loo", "oracle", 0.02])
def test_a_trial_reports_what_scikit_learn_finds_under_the_same_rule(rule):
    arm = recipe(TASK, CYCLIC, 5, ridge=rule)
    source = Dataset(arm, 3)
    test, validation = source.test(arm.test_samples), source.validation(VALIDATION_SAMPLES)
    ridges = np.diag(gram(CYCLIC, source.train(64).x)).mean() * np.array(RIDGE_GRID)
    for record in trials(arm, [45, 12, 70], seed=3):
        x, y = source.train(record.n)
        matrix = gram(CYCLIC, x)

        def error(ridge, samples, x=x, y=y, matrix=matrix):
            return np.mean(
                (fitted(matrix, y, ridge).predict(gram(CYCLIC, samples[0], x)) - samples[1]) ** 2
            )

        if rule == "loo":
            ridge = ridges[np.argmin([leave_one_out_by_refitting(matrix, y, r) for r in ridges])]
        else:
            ridge = (
                ridges[np.argmin([error(r, validation) for r in ridges])]
                if rule == "oracle"
                else rule
            )
        coefficients, spectrum = fitted(matrix, y, ridge).dual_coef_, np.linalg.eigvalsh(matrix)
        assert (record.state, record.seed) == ("done", 3)
        assert [record.train_error, record.test_error] == pytest.approx(
            [error(ridge, (x, y)), error(ridge, test)], abs=1e-8
        )
        assert record.param_norm == pytest.approx(math.sqrt(coefficients @ matrix @ coefficients))
        freedom = np.sum(spectrum / (spectrum + ridge))
        assert record.extras == pytest.approx(
            {"ridge": ridge, "degrees_of_freedom": freedom, "failed_ridges": 0}
        )


each_kernel = pytest.mark.parametrize(
    ("kernel", "d", "rule", "largest"),
    [
        (PLAIN, 6, "loo", 760),
        (CYCLIC, 6, "oracle", 100),
        (LINEAR, 6, 0, 100),
        (model("kernel", group={"kind": "symmetric"}), 5, "loo", 100),
        (model("kernel", group={"kind": "block"}), 6, 0.1, 100),
        (model("kernel", group={"kind": "cyclic"}), 200, "loo", 50),
        (model("conv_kernel", patch=3, second_layer={"patch": 2}), 6, "loo", 100),
        (model("image_kernel", layers=[{"pooling": 2}, {}]), 36, "loo", 50),
    ],
)


@each_kernel
def test_a_fitted_predictor_pickles_and_has_its_trials_test_error(kernel, d, rule, largest):
    arm = recipe(TASK, kernel, d, ridge=rule)
    record, _ = trials(arm, [37, 50], seed=2)
    predictor = pickle.loads(fit(arm, 37, 2))
    x, y = Dataset(arm, 2).test()
    assert predictor.predict(x).shape == y.shape
    assert np.mean((predictor.predict(x) - y) ** 2) == pytest.approx(record.test_error, rel=1e-12)
    with pytest.raises(InputError, match=rf"not \(n, {d}\)"):
        predictor.predict(x[:, 1:])


@each_kernel
def test_a_trial_is_the_same_bit_for_bit_whatever_else_is_in_its_job(kernel, d, rule, largest):
    arm = recipe(TASK, kernel, d, ridge=rule)
    sizes = [1, 5, 16, 19, 20, largest * 7 // 10, largest]
    together = run_job(Job(recipe=arm, trials=((9, 1), *((n, 0) for n in reversed(sizes)))))
    for record in together[2:]:
        (alone,) = trials(arm, [record.n])
        assert vars(alone) | {"seconds": 0} == vars(record) | {"seconds": 0}


def test_a_ridge_that_cannot_be_factorised_is_raised_and_reported():
    # A linear kernel at d = 6 has rank 6, so 6 points can be interpolated, and 7 cannot.
    arm = recipe(TASK, LINEAR, 6, ridge=0)
    within, *beyond = trials(arm, [6, 7, 30])
    assert (within.extras["ridge"], within.extras["failed_ridges"], within.train_error) == (0, 0, 0)
    for record in beyond:
        x, y = Dataset(arm, 0).train(record.n)
        assert record.extras["failed_ridges"] >= 1
        assert 0 < record.extras["ridge"] < 1e-7
        assert record.train_error == pytest.approx(
            np.linalg.lstsq(x, y)[1].item() / record.n, rel=1e-2
        )


def test_ridges_that_fail_are_left_out_of_the_choice():
    triangle, y = triangle_of(PLAIN, np.eye(20)), torch.ones(20, 1).double()
    triangle[0][12, 12] = -0.5  # the 13th diagonal entry, which only a large ridge can mend
    fits = curve.best_fits(triangle, y, [12, 13, 20], scale=1, oracle=None)
    assert [fit.failed_ridges for fit in fits.values()] == [0, 10, 10]
    assert fits[20].ridge >= 1


def test_a_curve_ends_where_the_kernel_is_not_finite():
    x = np.random.default_rng(0).normal(size=(30, 4))
    x[12] = np.nan
    fits = curve.best_fits(
        triangle_of(PLAIN, x),
        torch.ones(30, 1).double(),
        [12, 13, 30],
        scale=1,
        oracle=None,
    )
    assert list(fits) == [12]
    assert fits[12].coefficients.isfinite().all()


def test_a_trial_that_no_ridge_can_solve_has_diverged():
    overflowing = task("invariant").model_copy(update={"noise": 1e200})  # past what a spec allows
    (record,) = trials(replace(recipe(task("invariant"), PLAIN, 4), task=overflowing), [9])
    assert (record.state, record.test_error, record.param_norm) == ("diverged", math.inf, None)


def test_float32_is_close_to_float64():
    single, double = (
        trials(recipe(TASK, CYCLIC, 6, dtype=t), [128])[0] for t in ("float32", "float64")
    )
    assert single.test_error == pytest.approx(double.test_error, rel=1e-3)
    assert single.test_error != double.test_error


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("kernel", "d"),
    [
        *(
            (model("kernel", group={"kind": kind}), 6)
            for kind in ("block", "symmetric", "deformation")
        ),
        (model("kernel", group={"kind": "cyclic"}), 200),
        (model("conv_kernel", patch=3, second_layer={"patch": 2}), 6),
        (model("image_kernel", layers=[{"pooling": 2}, {}]), 36),
    ],
)
def test_a_gpu_agrees_with_the_cpu(kernel, d):
    arm = recipe(TASK, kernel, d)
    on_cpu, on_gpu = (trials(each, [20, 600]) for each in (arm, replace(arm, device="cuda")))
    assert [r.test_error for r in on_gpu] == pytest.approx([r.test_error for r in on_cpu], abs=1e-8)
