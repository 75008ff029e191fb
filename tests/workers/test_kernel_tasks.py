"""The synthetic tasks for kernels."""

import numpy as np
import pytest

from nstar_workers.datasets import Dataset
from nstar_workers.definitions import Definition
from tests.support.kernels import group, model, recipe, task

TASKS = [
    (task("invariant"), 6),
    (task("invariant", degree=5), 2),
    (task("invariant", group=group("block", length=3), degree=4), 6),
    (task("invariant", group=group("symmetric")), 4),
    (task("invariant", group=group("deformation", distance="linear", epsilon=3)), 5),
    (task("invariant", target="rough"), 6),
    (task("invariant", target="rough", threshold=0), 3),
    (task("invariant", target="rough"), 2),
    (task("invariant", target="rough", group=group("deformation", distance="linear")), 5),
    (task("local"), 3),
    (task("local"), 12),
    (task("interaction"), 3),
    (task("interaction", patch=4), 16),
]


def source(task, d, seed=0):
    return Dataset(recipe(task, model("kernel"), d), seed)


@pytest.mark.parametrize(("spec", "d"), TASKS)
def test_targets_have_mean_0_and_variance_1(spec, d):
    y = source(spec, d).test(40_000).y
    assert abs(y.mean()) < 4 / 200
    assert abs(np.mean(y**2) - 1) < 4 * np.std(y**2) / 200 + 1e-9


def target(spec, d, seed=0):
    """The noise-free target as a function, by handing its law chosen inputs."""

    class Given:
        def __init__(self, x):
            self.standard_normal = lambda shape: x.reshape(shape)

    drawn = Definition(recipe(spec, model("kernel"), d).task, d)(root_seed=0, seed=seed)
    return lambda x: drawn.law(len(x), Given(x)).y


@pytest.mark.parametrize("shape", ["polynomial", "rough"])
@pytest.mark.parametrize(
    "members", [group("cyclic"), group("block"), group("symmetric"), group("deformation")]
)
def test_a_target_has_its_symmetries_and_no_others(members, shape):
    f = target(task("invariant", group=members, target=shape), 6)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((50, 6))
    for member in rng.choice((members if members.closed else group("cyclic")).members(6), 3):
        assert np.allclose(f(x[:, member]), f(x), 0, 1e-12)
    assert np.allclose(f(x[:, [2, 1, 0, 3, 4, 5]]), f(x), 0, 1e-9) == (members.kind == "symmetric")


def test_each_seed_has_its_own_target():
    x = np.random.default_rng(0).standard_normal((5, 6))
    first, again, other = (target(task("invariant"), 6, seed)(x) for seed in (0, 0, 1))
    assert (first == again).all()
    assert not np.allclose(first, other)


def test_a_polynomial_target_has_exactly_its_degree():
    f, angles = (
        target(task("invariant", degree=4), 5),
        np.linspace(0, 2 * np.pi, 32, endpoint=False),
    )
    plane, _ = np.linalg.qr(np.random.default_rng(0).standard_normal((5, 2)))
    spectrum = abs(np.fft.rfft(f(np.stack([np.cos(angles), np.sin(angles)], axis=1) @ plane.T)))
    assert spectrum[5:].max() < 1e-12 < 1e-3 < spectrum[4]


def test_the_local_target_sums_products_of_neighbours():
    x, y = source(task("local"), 9).test(20)
    assert set(x.ravel()) == {-1, 1}
    assert y == pytest.approx(sum(x[:, u] * x[:, (u + 1) % 9] for u in range(9)) / 3)


def test_the_interaction_target_pairs_every_two_patches():
    x, y = source(task("interaction"), 12).test(20)
    assert np.linalg.norm(x.reshape(20, 4, 3), axis=2) == pytest.approx(1)
    assert y == pytest.approx(
        3 * x[:, 0::3].sum(axis=1) * x[:, 1::3].sum(axis=1) / (16 - 1.6) ** 0.5
    )
