"""Convolutional kernels on a ring."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nstar.maths.sphere import eigenvalues, multiplicity
from nstar.spec.conv_kernels import pooling_filter
from nstar.spec.kappas import Exp
from tests.support import plain_kernels as plain
from tests.support.kernels import KAPPAS, REFERENCE, gram, model

FILTERS = {"delta": "none", "box2": {"kind": "box", "width": 2}, "global": "global"}
POOLINGS = [
    *FILTERS.values(),
    {"kind": "gaussian", "sigma": 0.8},
    {"kind": "filter", "taps": [3, 0, 1]},
]
TABLE = [
    {"pooling": "none", "second_layer": {"pooling": "none"}},
    {"pooling": "none", "second_layer": {"pooling": "global"}},
    {"pooling": "global", "second_layer": {"pooling": "global"}},
    {"pooling": "global", "second_layer": {"patch": 1}},
]
DIAGONALS = REFERENCE["expected_diagonal"]
NARROW = Exp(kind="exp", sigma=0.5**0.5)


def on_patches(**fields):
    return model("conv_kernel", kappa=NARROW, patch=3, stride=3, **fields)


def test_values_match_the_reference():
    x, y = [REFERENCE["gram"]["x"]], [REFERENCE["gram"]["y"]]

    def value(**fields):
        return gram(model("conv_kernel", kappa=KAPPAS["exp"], patch=3, **fields), x, y).item()

    for name, expected in REFERENCE["conv_1d"]["one_layer"].items():
        assert value(pooling=FILTERS[name]) == pytest.approx(float(expected), rel=1e-12)
    for name, expected in REFERENCE["conv_1d"]["two_layer"].items():
        first, second, patch = (part.partition("=")[2] for part in name.split(","))
        layer = {"patch": int(patch), "pooling": FILTERS[second]}
        assert value(pooling=FILTERS[first], second_layer=layer) == pytest.approx(
            float(expected), rel=1e-12
        )


@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize(
    "second", [None, *({"patch": s, "pooling": p} for s in (2, "all") for p in POOLINGS)]
)
@settings(max_examples=3, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 2**32),
    stride=st.integers(1, 2),
    name=st.sampled_from(["exp", "ntk_2"]),
    centred=st.booleans(),
)
def test_every_kernel_meets_its_definition_and_is_positive_semidefinite(
    pooling, second, seed, stride, name, centred
):
    kernel = model(
        "conv_kernel",
        kappa=KAPPAS[name],
        patch=3,
        stride=stride,
        pooling=pooling,
        second_layer=second,
        centred=centred,
    )
    x = np.random.default_rng(seed).standard_normal((10, 7 * stride))
    matrix = gram(kernel, x)
    assert np.allclose(matrix, matrix.T, 1e-12, 1e-12)
    assert np.linalg.eigvalsh(matrix).min() > -1e-10

    mean = eigenvalues(3, kernel.kappa, max_degree=0)[0] if centred else 0
    layers = {"first": pooling_filter(kernel.pooling, 7)}
    if second:
        layers["second"] = pooling_filter(kernel.second_layer.pooling, 7)
        layers["second_patch"] = 7 if second["patch"] == "all" else second["patch"]
    expected = plain.convolutional(
        lambda t: (kernel.kappa(t, np) - mean) / (1 - mean),
        x[0],
        x[1],
        patch=3,
        stride=stride,
        **layers,
    )
    assert matrix[0, 1] == pytest.approx(expected, rel=1e-11, abs=1e-12)

    shifted = np.roll(x, stride, axis=1)
    assert np.allclose(gram(kernel, shifted), matrix, 1e-11, 1e-11)
    is_pooled = "global" in (pooling, second and second["pooling"])
    assert np.allclose(gram(kernel, shifted, x), matrix, 1e-11, 1e-11) == is_pooled


def test_filters_have_the_weights_that_they_name():
    def taps(pooling):
        return pooling_filter(model("conv_kernel", patch=1, pooling=pooling).pooling, 4)

    assert taps({"kind": "filter", "taps": [3, 0, 1]}).tolist() == pytest.approx([0.75, 0, 0.25, 0])
    bell = np.exp(-np.array([0, 1, 4, 1]) / 8)
    assert taps({"kind": "gaussian", "sigma": 2}) == pytest.approx(bell / bell.sum())


def test_the_mean_diagonal_matches_the_reference():
    mu = eigenvalues(3, NARROW, max_degree=30)
    e2 = sum(multiplicity(3, k) * mu[k] ** 2 for k in range(1, 31)) / (1 - mu[0]) ** 2
    assert [mu[0], e2] == pytest.approx([DIAGONALS["mu0"], DIAGONALS["e2"]], rel=1e-9)
    boxes = [{"pooling": {"kind": "box", "width": width}} for width in (1, 2, 4, 8)]
    cases = {
        "one_layer_raw": (boxes, False, [8 * (1 / w + mu[0] * (1 - 1 / w)) for w in (1, 2, 4, 8)]),
        "one_layer_centred": (boxes, True, [8, 4, 2, 1]),
        "two_layer_centred": (TABLE, True, [512, 64 + 64 * e2, 8 + 14 * e2, (8 + 14 * e2) / 64]),
    }
    x = np.random.default_rng(0).standard_normal((60, 32, 24))
    for key, (rows, centred, closed_forms) in cases.items():
        assert closed_forms == pytest.approx(DIAGONALS[key], rel=1e-9)
        for row, expected in zip(rows, DIAGONALS[key], strict=True):
            kernel = on_patches(centred=centred, **row)
            values = np.concatenate([np.diag(gram(kernel, part)) for part in x])
            assert abs(values.mean() - expected) < 4 * values.std() / len(values) ** 0.5 + 1e-9


def test_the_diagonal_on_orthogonal_patches_matches_the_reference():
    x = np.eye(8).reshape(1, 64)
    for row, expected in zip(TABLE, DIAGONALS["two_layer_orthogonal"], strict=True):
        kernel = model("conv_kernel", kappa=KAPPAS["lin"], patch=8, stride=8, **row)
        assert gram(kernel, x).item() == pytest.approx(float(Fraction(expected)), rel=1e-12)


def least_norm_fit(kernel, x, y):
    matrix = gram(kernel, x)
    coefficients = np.linalg.pinv(matrix, rcond=1e-10, hermitian=True) @ y
    return np.sqrt(coefficients @ y), np.linalg.norm(matrix @ coefficients - y) / np.linalg.norm(y)


@pytest.mark.parametrize("row", range(4))
def test_the_norm_of_the_interaction_target_grows_at_the_reference_power(row):
    # With a linear kappa the space is finite, so enough points give the norm exactly.
    kernel = model("conv_kernel", kappa=KAPPAS["lin"], patch=2, stride=2, **TABLE[row])
    norms = []
    for positions in (3, 6):
        patches = plain.unit(np.random.default_rng(0).standard_normal((150, positions, 2)))
        norm, residual = least_norm_fit(
            kernel, patches.reshape(150, -1), patches.sum(axis=1).prod(axis=1)
        )
        assert residual < 1e-9
        norms.append(norm)
    expected = float(Fraction(DIAGONALS["two_layer_norm_exponent_of_Omega"][row]))
    assert np.log2(norms[1] / norms[0]) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("pooling", "keeps"),
    [
        ("none", True),
        ({"kind": "filter", "taps": [0.7, 0.3]}, True),
        (FILTERS["box2"], False),
        ("global", False),
    ],
)
def test_pooling_keeps_every_local_function_only_if_its_spectrum_has_no_zero(pooling, keeps):
    patches = plain.unit(np.random.default_rng(0).standard_normal((60, 6, 2)))
    kernel = model("conv_kernel", kappa=KAPPAS["lin"], patch=2, stride=2, pooling=pooling)
    _, residual = least_norm_fit(kernel, patches.reshape(60, -1), patches[:, 0, 0])
    assert residual < 1e-9 if keeps else residual > 0.2
