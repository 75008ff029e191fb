"""The three initialisations."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nstar.spec.networks import Cnn, Fcn, Lcn
from nstar_workers.models import _initialisation as initialisation
from nstar_workers.models import _layers as layers
from tests.support import reference
from tests.support.networks import architectures, seeded, seeds

D = 32
X = np.random.default_rng(0).standard_normal((300, D), dtype=np.float32)
SQUARES = {"first": "square", "middle": "identity", "last": "square"}
THEOREM = {
    "channels": {"first": 4, "middle": 2, "last": 4},
    "activations": {"first": "relu2", "middle": "relu", "last": "relu2"},
}


def parts(architecture, params):
    _, weights, biases = zip(
        *layers.blocks(architecture, params := params.astype(float)), strict=True
    )
    named = {"weights": weights, "biases": biases, "readout": params[architecture.readout]}
    named["predict"] = partial(reference.outputs, architecture, params)
    return SimpleNamespace(architecture=architecture, params=params, **named)


def start(model, restarts=1, x=X):
    net = model.architecture(D)
    drawn = initialisation.initialise(model, net, x, restarts, np.random.default_rng(1))
    assert drawn.dtype == np.float32
    return [parts(net, params) for params in drawn]


def pre_activations(net, x):
    state = x.astype(np.float64).T[:, None]
    for layer, weights, biases in layers.blocks(net.architecture, net.params[None]):
        affine = layers.convolve(layer, weights, state) + biases[..., None]
        yield affine[0]
        state = layers.activate(layer, affine)


@seeded
@given(architectures(), st.sampled_from(["balanced", "pooling"]), seeds)
def test_later_layers_start_with_a_root_mean_square_of_one(architecture, init, seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((200, architecture.d), dtype=np.float32)
    [params] = initialisation.initialise(Cnn(kind="cnn", init=init), architecture, x, 1, rng)
    net = parts(architecture, params)
    assert not any(biases.any() for biases in net.biases)
    np.testing.assert_allclose(np.linalg.norm(net.weights[0], axis=-1), 1, rtol=1e-5)
    for affine in list(pre_activations(net, x[:128]))[1:]:
        power = np.square(affine).mean(axis=(0, 2))
        if any(layer.channels == 1 and "relu" in layer.activation for layer in architecture.layers):
            assert (power < 1.001).all()  # A lone ReLU has no mirror, and can start dead.
        else:
            np.testing.assert_allclose(power, 1, rtol=1e-3)


def test_an_lcn_draws_a_uniform_rotation_at_each_position():
    nets = start(Lcn(kind="lcn", channels=2, activations=SQUARES), restarts=100)
    rotations = np.concatenate([net.weights[0] for net in nets])
    assert np.abs(rotations @ rotations.swapaxes(1, 2) - np.eye(2)).max() < 1e-4
    angles = np.arctan2(rotations[:, 0, 1], rotations[:, 0, 0])
    assert len(np.unique(angles)) > 1590
    assert np.abs(np.histogram(angles, 8, (-np.pi, np.pi))[0] - 200).max() < 55


def test_layer_two_cancels_the_mean_of_the_squares():
    [net] = start(Lcn(kind="lcn", channels=3, activations=SQUARES))
    assert np.abs(net.weights[1].reshape(-1, 3).sum(axis=1)).max() < 1e-5


def test_an_fcn_starts_with_independent_gaussians_of_variance_one_over_d():
    [net] = start(Fcn(kind="fcn", widths=(400, 400), activations="square"))
    first = net.weights[0][0] * D**0.5
    assert np.abs(np.cov(first.T) - np.eye(D)).max() < 0.3
    assert np.square(first).sum(axis=1).var() == pytest.approx(2 * D, rel=0.3)
    assert net.readout.var() == pytest.approx(0.01 / 400, rel=0.3)


@pytest.mark.parametrize("init", ["balanced", "pooling"])
def test_mirrored_relus_start_as_squares_and_identities_would(init):
    [quartic] = start(Lcn(kind="lcn", init=init, **THEOREM))
    [linear] = start(Cnn(kind="cnn", init=init))
    a, b = X[:20].astype(np.float64), X[20:40].astype(np.float64)
    np.testing.assert_allclose(linear.predict(a - b), linear.predict(a) - linear.predict(b))
    along = np.array([quartic.predict(a + t * b) for t in range(6)])
    assert np.abs(np.diff(along, 5, axis=0)).max() < 1e-9 < np.abs(np.diff(along, 4, axis=0)).min()


def test_pooling_sums_over_positions_in_the_middle_layers_only():
    [net] = start(Cnn(kind="cnn", init="pooling", channels=3, activations=SQUARES))
    _, second, *middle, last = (w[0].reshape(3, 2, -1) for w in net.weights)
    np.testing.assert_array_equal(second[:, 0], second[:, 1])
    assert second.all()
    assert len(middle) == 2
    for weights in middle:
        np.testing.assert_allclose(
            weights / weights.max(axis=(1, 2), keepdims=True), np.eye(3)[:, None].repeat(2, 1)
        )
    assert (last[:, 0] != last[:, 1]).all()


def test_uniform_has_the_ranges_of_torch():
    nets = start(Cnn(kind="cnn", init="uniform", channels=8), restarts=100)
    for part, fan_in in [
        ([net.weights[0] for net in nets], 2),
        ([net.weights[2] for net in nets], 16),
        ([net.biases[2] for net in nets], 16),
        ([net.readout for net in nets], 8),
    ]:
        assert (np.min(part), np.max(part)) == pytest.approx(
            (-(fan_in**-0.5), fan_in**-0.5), rel=0.02
        )


@pytest.mark.parametrize("init", ["balanced", "pooling", "uniform"])
def test_initial_bias_sets_the_biases_and_nothing_else(init):
    [plain], [biased] = (start(Cnn(kind="cnn", init=init, initial_bias=b)) for b in (None, 0.5))
    assert all((biases == 0.5).all() for biases in biased.biases)
    assert all(map(np.array_equal, plain.weights, biased.weights))


@pytest.mark.parametrize("init", ["balanced", "pooling", "uniform"])
@pytest.mark.parametrize("kind", [Cnn, Lcn])
def test_more_restarts_leave_the_first_ones_as_they_were(kind, init):
    model = kind(kind=kind.__name__.lower(), init=init, **THEOREM)
    few, many = start(model, 3), start(model, 200)
    np.testing.assert_array_equal([n.params for n in few], [n.params for n in many[:3]])
    assert len({net.params.tobytes() for net in many}) == 200


@pytest.mark.parametrize("scale", [0, 1e30])
def test_degenerate_inputs_give_finite_weights(scale):
    [net] = start(Cnn(kind="cnn", **THEOREM), x=X * scale)
    assert np.isfinite(net.params).all()
