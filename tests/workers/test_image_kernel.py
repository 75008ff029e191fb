"""The convolutional kernel for images."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nstar.spec.image_kernels import ImageLayer
from nstar_workers.kernels.image import pooling_matrix, whitened
from tests.support import plain_kernels as plain
from tests.support.kernels import KAPPAS, REFERENCE, gram, kappa, model

EXPECTED = REFERENCE["image_kernel"]
LAYERS = [
    [("exp", 3, 2)],
    [("ntk_2", 1, "none")],
    [("exp", 3, 2), ("poly2", 3, "global")],
    [("poly3", 5, "none"), ("exp", 3, 1), ("lin", 5, 2)],
]


def pattern(a, side):
    i, j, c = np.indices((side, side, 3))
    return ((a * i * i + 3 * j + 5 * c + i * j + a * j * c) % 11 - 5) / 5


def image_kernel(layers, **fields):
    specs = [
        {"kappa": KAPPAS[name], "patch": patch, "pooling": pool} for name, patch, pool in layers
    ]
    return model("image_kernel", layers=specs, **fields)


def plain_gram(layers, xs, ys):
    functions = [(lambda t, name=name: kappa(name)(t, np), *rest) for name, *rest in layers]
    return plain.image_kernel(functions, xs, ys)


@pytest.mark.parametrize("side", EXPECTED["values"])
@pytest.mark.parametrize("row", EXPECTED["values"]["32"])
def test_all_six_rows_match_the_reference(side, row):
    x, y = pattern(1, int(side)), pattern(2, int(side))
    layers = list(zip(row.split(","), (3, 3), (2, 5), strict=True))
    k_xy, k_xx = gram(image_kernel(layers, whiten=False), [x.ravel()], [y.ravel(), x.ravel()])[0]
    assert {"K_xy": k_xy, "K_xx": k_xx} == pytest.approx(EXPECTED["values"][side][row], rel=1e-9)
    if side == "22":
        assert plain_gram(layers, [x], [y]).item() == pytest.approx(k_xy, rel=1e-12)


def test_the_default_is_the_best_row_of_the_table():
    assert model("image_kernel") == image_kernel([("exp", 3, 2), ("exp", 3, 5)])


@pytest.mark.parametrize("factor", [2, 5])
def test_pooling_taps_match_the_reference(factor):
    taps = pooling_matrix(ImageLayer(pooling=factor), 32)[0, : 2 * factor + 1]
    assert taps == pytest.approx(EXPECTED[f"pool_taps_s{factor}"], rel=1e-9)


def test_whitening_matches_the_reference():
    image = whitened(torch.tensor(pattern(1, 32)).permute(2, 0, 1)[None])[0].numpy()
    assert (image**2).sum() == pytest.approx(EXPECTED["whitened_x_H32"]["sum_of_squares"], rel=1e-9)
    assert image[:, 5, 7] == pytest.approx(EXPECTED["whitened_x_H32"]["pixel_5_7"], rel=1e-9)


@pytest.mark.parametrize("layers", LAYERS)
@pytest.mark.parametrize("shape", [(8, 8, 1), (7, 10, 2)])
@settings(max_examples=3, derandomize=True, deadline=None)
@given(seed=st.integers(0, 2**32), whiten=st.booleans())
def test_it_meets_its_definition_and_is_positive_semidefinite(layers, shape, seed, whiten):
    images = np.random.default_rng(seed).random((6, *shape))
    images[0], images[1, :4] = 0, 0
    kernel, x = image_kernel(layers, shape=shape, whiten=whiten), images.reshape(6, -1)
    matrix = gram(kernel, x)
    assert np.allclose(matrix, matrix.T, 1e-12, 1e-12)
    assert np.linalg.eigvalsh(matrix).min() > -1e-10
    seen = [plain.whitened(image) if whiten else image for image in images]
    assert np.allclose(
        gram(kernel, x[:2], x[2:5]), plain_gram(layers, seen[:2], seen[2:5]), 1e-9, 1e-12
    )


def test_global_pooling_ignores_where_a_shape_lies():
    images = np.zeros((3, 9, 9))
    images[0, 2:5, 2:5] = images[1, 4:7, 3:6] = np.random.default_rng(0).random((3, 3))
    images[2] = np.random.default_rng(1).random((9, 9))
    pooled, local = (
        gram(image_kernel([("exp", 3, pooling)], whiten=False), images.reshape(3, -1))
        for pooling in ("global", "none")
    )
    assert np.allclose(pooled[0], pooled[1], 1e-12, 0)
    assert not np.allclose(local[0], local[1], 1e-3, 0)
