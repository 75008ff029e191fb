"""The Nyström approximation of the image kernel, against the exact kernel and a plain version."""

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from nstar_workers.kernels.anchors import spherical_means
from nstar_workers.kernels.cosines import unit
from nstar_workers.kernels.image_features import ImageFeatures, find_anchors
from tests.support.gpus import needs_gpu
from tests.support.kernels import KAPPAS, REFERENCE, gram, model
from tests.support.plain_features import PlainFeatures

ROWS = [row.split(",") for row in REFERENCE["image_kernel"]["values"]["32"]]
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def images(count, *shape):
    """Smooth, as photographs are, and one of them half blank."""
    x = gaussian_filter(np.random.default_rng(0).random((count, *shape)), (0, 1, 1, 0.5))
    x[0, : shape[0] // 2] = 0
    return torch.tensor(x.reshape(count, -1))


def kernel(layers, **fields):
    specs = [{"kappa": KAPPAS[k], "patch": patch, "pooling": pool} for k, patch, pool in layers]
    return model("image_kernel", layers=specs, **fields)


def products(features):
    return (features.double() @ features.double().T).cpu().numpy()


def miss(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("first", sorted({first for first, _ in ROWS}))
def test_every_row_of_the_table_converges_to_the_exact_kernel(first):
    x, rows = images(3, 10, 10, 3), [row for row in ROWS if row[0] == first]
    layers = [[(a, 3, 2), (b, 3, 2)] for a, b in rows]
    exact, misses = [gram(kernel(each), x.numpy()) for each in layers], []
    for counts in ((4, 4), (16, 12), (64, 24), (300, 48)):  # the last are all the patches
        models = [kernel(each, anchors=counts) for each in layers]
        anchors = find_anchors(models[0], x.shape[1], x, np.random.default_rng(0))
        found = map(products, ImageFeatures(models, x.shape[1], anchors)(x))
        misses.append(list(map(miss, found, exact)))
    assert (np.diff(misses, axis=0) < 0).all()
    assert max(misses[-1]) < 1e-3 < min(misses[1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("shape", "layers", "counts"),
    [
        ((32, 32, 3), [("exp", 3, 2), ("exp", 3, 5)], (32, 40)),
        ((13, 18, 2), [("poly2", 3, 1), ("exp", 5, 2), ("ntk_2", 3, "global")], (33, 35, 20)),
        ((9, 7, 1), [("exp", 1, "none"), ("lin", 7, "none")], (32, 24)),
    ],
)
def test_features_have_the_products_of_a_plain_version_in_float64(shape, layers, counts, device):
    x, spec = images(35, *shape), kernel(layers, shape=shape, anchors=counts)
    anchors = find_anchors(spec, x.shape[1], x[:3].to(device), np.random.default_rng(0))
    found = ImageFeatures([spec], x.shape[1], anchors).first(x)
    plain = PlainFeatures(spec, x.shape[1], [each.cpu() for each in anchors], torch.float64)
    assert found.shape == (35, spec.rank(x.shape[1]))
    assert miss(products(found), products(plain(x))) < 1e-4


def test_features_made_together_are_those_made_alone_bit_for_bit():
    x = images(40, 12, 12, 3)
    models = [kernel([("exp", 3, 2), (k, 3, 2)], anchors=(32, 48)) for k in ("exp", "lin", "poly3")]
    anchors = find_anchors(models[0], x.shape[1], x[:4], np.random.default_rng(0))
    for one, together in zip(models, ImageFeatures(models, x.shape[1], anchors)(x), strict=True):
        assert torch.equal(ImageFeatures([one], x.shape[1], anchors).first(x), together)


def test_blank_images_have_zero_features():
    x, spec = torch.zeros(2, 144, dtype=torch.float64), kernel([("exp", 3, 2)] * 2, anchors=(32, 4))
    anchors = find_anchors(spec, 144, x, np.random.default_rng(0))
    assert not ImageFeatures([spec], 144, anchors).first(x).any()


def test_k_means_finds_the_directions_of_clusters():
    generator, centres = torch.Generator().manual_seed(0), torch.eye(8)[:3]
    noises = (0.2 * torch.randn(3000, 8, generator=generator) for _ in range(5))
    found = spherical_means((unit(centres.repeat(1000, 1) + noise) for noise in noises), 3)
    assert (found * centres).sum(dim=1).min() > 0.999
