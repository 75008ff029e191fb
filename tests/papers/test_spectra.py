"""Each kappa and its eigenvalues."""

import math

import numpy as np
import pytest
import torch
from scipy.special import gammaln, ive

from nstar.maths.sphere import eigenvalues, multiplicity, surface_ratio
from nstar.spec.kappas import Exp
from nstar_papers.bietti.harmonics import degrees_of_freedom, invariant_counts
from tests.support.kernels import KAPPAS, REFERENCE, gram, group, kappa, model, numbers


@pytest.mark.parametrize("name", REFERENCE["kappa"]["values"])
def test_kappas_match_the_reference_in_numpy_and_in_torch(name):
    t, expected = np.array([-1, -0.5, 0, 0.3, 1]), numbers(REFERENCE["kappa"]["values"][name])
    assert np.allclose(kappa(name)(t, np), expected, 0, 1e-12)
    assert np.allclose(kappa(name)(torch.tensor(t), torch).numpy(), expected, 0, 1e-12)


@pytest.mark.parametrize("name", REFERENCE["mu"]["values"])
def test_eigenvalues_match_the_reference(name):
    for d, values in REFERENCE["mu"]["values"][name].items():
        assert surface_ratio(int(d)) == pytest.approx(float(REFERENCE["mu"]["c_d"][d]), abs=1e-12)
        mu, expected = eigenvalues(int(d), kappa(name), max_degree=6), numbers(values)
        assert np.allclose(mu, expected, 0, 1e-12)
        assert list(mu == 0) == list(expected == 0)


@pytest.mark.parametrize("d", [3, 5])
@pytest.mark.parametrize(("name", "offset"), REFERENCE["mu_decay"]["offset"].items())
def test_eigenvalues_decay_at_the_reference_power_whatever_the_depth(name, offset, d):
    low, high = (31, 61) if name == "arccos0" else (30, 60)
    mu = eigenvalues(d, kappa(name), max_degree=high)
    slope = math.log(mu[low] / mu[high]) / math.log((high + d / 2 - 1) / (low + d / 2 - 1))
    assert slope == pytest.approx(d + offset, abs=0.05)


@pytest.mark.parametrize(("d", "sigma"), [(2, 1), (3, 0.01), (40, 0.3), (200, 0.5)])
def test_eigenvalues_of_exp_agree_with_their_closed_form(d, sigma):
    a, k = sigma**-2, np.arange(8)
    exact = np.exp(gammaln(d / 2) + (d / 2 - 1) * math.log(2 / a) + np.log(ive(k + d / 2 - 1, a)))
    assert np.allclose(
        eigenvalues(d, Exp(kind="exp", sigma=sigma), max_degree=7), exact, 1e-10, 1e-15
    )


@pytest.mark.parametrize("name", ["poly2", "poly3", "offset", "lin"])
def test_a_polynomial_is_all_in_its_first_degrees(name):
    mu = eigenvalues(9, kappa(name), max_degree=8)
    assert not mu[4:].any()
    assert mu @ [multiplicity(9, k) for k in range(9)] == pytest.approx(1, abs=1e-12)


def test_degrees_of_freedom_agree_with_a_large_gram_matrix():
    n, penalty, shifts = 600, 3e-3, group("cyclic")
    x = np.random.default_rng(0).standard_normal((n, 4))
    spectrum = np.linalg.eigvalsh(gram(model("kernel", kappa=KAPPAS["exp"], group=shifts), x)) / n
    mu, counts = (
        eigenvalues(4, kappa("exp"), max_degree=20),
        invariant_counts(4, shifts, max_degree=20),
    )
    expected = np.sum(spectrum / (spectrum + penalty))
    assert degrees_of_freedom(mu, counts, penalty=penalty) == pytest.approx(expected, rel=0.03)
