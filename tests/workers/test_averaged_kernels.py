"""Kernels averaged over groups and sets."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import plain_kernels as plain
from tests.support.kernels import KAPPAS, REFERENCE, gram, group, kappa, model

NAMED = {
    "trivial": None,
    "cyclic": group("cyclic"),
    "block_s2_r3": group("block", length=2),
    "block_s3_r2": group("block", length=3),
    "symmetric": group("symmetric"),
    "G2_linear": group("deformation", distance="linear"),
    "G2_cyclic": group("deformation", distance="cyclic"),
}
OTHERS = [
    group("cyclic", step=2),
    group("generated", permutations=[[5, 4, 3, 2, 1, 0], [1, 0, 2, 3, 4, 5]]),
]


def in_numpy(name):
    return lambda t: kappa(name)(t, np)


def assert_positive_semidefinite(matrix):
    assert np.allclose(matrix, matrix.T, 0, 1e-12)
    assert np.linalg.eigvalsh(matrix).min() > -1e-11


@pytest.mark.parametrize("name", NAMED)
@pytest.mark.parametrize("function", ["exp_sigma0.6", "arccos1"])
def test_values_match_the_reference(name, function):
    points = np.array([REFERENCE["gram"]["x"], REFERENCE["gram"]["y"]], dtype=float)
    expected = {
        key: float(text) for key, text in REFERENCE["gram"]["values"][name][function].items()
    }
    matrix = gram(model("kernel", kappa=KAPPAS[function], group=NAMED[name]), points)
    if "two_sided_xy" in expected:
        two_sided = expected.pop("two_sided_xy")
        assert [matrix[0, 1], matrix[1, 0]] == pytest.approx([two_sided] * 2, abs=1e-12)
        # The other values are one-sided, which nstar does not offer: they check its set and kappa.
        matrix = plain.group_average(in_numpy(function), NAMED[name].members(6), points, points)
    found = {"K_xy": matrix[0, 1], "K_yx": matrix[1, 0], "K_xx": matrix[0, 0]}
    assert found == pytest.approx(expected, abs=1e-12)


def test_a_set_is_a_kernel_only_if_averaged_on_both_sides():
    points, expected = (
        np.array(list(itertools.permutations([1.0, 2, 3, 4]))),
        REFERENCE["not_psd_certificate"],
    )
    kernel = model("kernel", kappa={"kind": "exp", "sigma": 0.2}, group=NAMED["G2_linear"])
    one_sided = plain.group_average(
        lambda t: kernel.kappa(t, np), kernel.group.members(4), points, points
    )
    assert np.linalg.eigvalsh(one_sided)[0] == pytest.approx(expected["one_sided"], abs=1e-10)
    assert np.linalg.eigvalsh(gram(kernel, points))[0] == pytest.approx(
        expected["two_sided"], abs=1e-10
    )


@pytest.mark.parametrize(
    "members", [*NAMED.values(), *OTHERS], ids=lambda g: g.kind if g else "none"
)
@pytest.mark.parametrize(
    "function", ["exp", "laplace_c1", "arccos0", "rf_2", "ntk_2", "offset", "lin"]
)
@settings(max_examples=3, derandomize=True, deadline=None)
@given(seed=st.integers(0, 2**32))
def test_every_kernel_is_symmetric_positive_semidefinite_and_invariant(members, function, seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((12, 6))
    x[0], x[1], x[2] = 0, x[3], np.roll(x[4], 1)
    kernel = model("kernel", kappa=KAPPAS[function], group=members)
    matrix = gram(kernel, x)
    assert_positive_semidefinite(matrix)
    assert np.allclose(gram(kernel, 7 * x, x), matrix, 0, 1e-12)
    if members is not None and members != NAMED["G2_linear"]:
        # Cyclic deformations are not a group, but they absorb the shifts.
        symmetries = (members if members.closed else NAMED["cyclic"]).members(6)
        assert np.allclose(gram(kernel, x[:, rng.choice(symmetries)], x), matrix, 0, 1e-12)


@pytest.mark.parametrize(
    ("method", "d", "members", "function"),
    [
        ("permanent", 7, group("symmetric"), "exp"),
        ("blocks", 12, group("block", length=3), "exp"),
        ("blocks", 5, group("block", length=5), "exp"),
        ("blocks", 4, group("block", length=1), "exp"),
        ("fourier", 201, group("cyclic"), "exp"),
        ("fourier", 600, group("cyclic", step=3), "ntk_2"),
        ("members", 5, group("symmetric"), "laplace_c1"),
    ],
)
def test_each_method_agrees_with_a_plain_average(method, d, members, function):
    x, y = np.split(np.random.default_rng(0).standard_normal((9, d)), [4])
    x[0] = 0
    kernel = model("kernel", kappa=KAPPAS[function], group=members)
    expected = plain.group_average(in_numpy(function), members.members(d), x, y)
    assert kernel.method(d) == method
    assert np.allclose(gram(kernel, x, y), expected, 0, 1e-12)
    assert np.allclose(gram(kernel, x, y, dtype=torch.float32), expected, 0, 1e-5)


def test_quotients_give_the_double_sum_for_a_set_without_inverses():
    members = group("deformation", epsilon=3, distance="linear")
    x = np.random.default_rng(0).standard_normal((4, 5))
    expected = plain.two_sided_average(in_numpy("exp"), members.members(5), x, x)
    assert np.allclose(
        gram(model("kernel", kappa=KAPPAS["exp"], group=members), x), expected, 0, 1e-12
    )


@pytest.mark.parametrize("kind", ["cyclic", "block", "symmetric"])
def test_a_narrow_kappa_does_not_overflow(kind):
    kernel = model("kernel", kappa={"kind": "exp", "sigma": 0.01}, group=group(kind))
    matrix = gram(kernel, np.random.default_rng(0).standard_normal((5, 6)))
    assert np.isfinite(matrix).all()
    assert (np.diag(matrix) >= 0.999 / kernel.group.size(6)).all()
