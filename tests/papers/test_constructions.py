"""Wang and Wu's exact results, on random shapes and weights."""

import itertools
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nstar.errors import InputError
from nstar_papers.wang_wu import bounds, checks, constructions, equivariance
from nstar_papers.wang_wu.architectures import can_interact, local_architecture
from nstar_papers.wang_wu.checks import mixed_difference, random_net
from tests.support import reference
from tests.support.networks import architectures, recipe, seeded, seeds, trials

filters, depths = st.integers(2, 4), st.integers(1, 4)


def assert_exact(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-12)


@seeded
@given(architectures(), seeds)
def test_a_net_computes_what_the_reference_does(architecture, seed):
    rng = np.random.default_rng(seed)
    net, x = random_net(architecture, rng), rng.standard_normal((5, architecture.d))
    expected = reference.outputs(architecture, net.params, x)
    assert_exact(net.predict(x), expected)
    assert_exact(net(torch.tensor(x)).detach(), expected)
    assert sum(p.numel() for p in net.parameters()) == architecture.parameter_count
    assert_exact(net.p_norm, reference.p_norm(architecture, torch.tensor(net.params)).item())


def dense_operator_norm(net):
    """From each layer's matrix, written out in full."""
    total = net.readout.norm().item()
    for layer, weights, biases in zip(
        net.architecture.layers, net.weights, net.biases, strict=True
    ):
        weights, biases = weights.detach().numpy(), biases.detach().numpy()
        step = layer.taps if layer.downsample == "stride" else 1
        size = layer.in_length * layer.in_channels
        matrix = np.zeros((layer.windows, layer.channels, size + layer.fan_in))
        for window in range(layer.windows):
            start = window * step * layer.in_channels
            matrix[window, :, start : start + layer.fan_in] = weights[window % layer.filters]
        total += np.linalg.norm(matrix[..., :size].reshape(-1, size), 2)
        total += np.linalg.norm(np.broadcast_to(biases, (layer.windows, layer.channels)))
    return total


@seeded
@given(architectures(), seeds)
def test_the_operator_norm_is_that_of_the_layers_matrices(architecture, seed):
    net = random_net(architecture, np.random.default_rng(seed))
    assert net.operator_norm == pytest.approx(dense_operator_norm(net), rel=1e-4)
    assert net.operator_norm <= net.p_norm + 1e-12 or not architecture.strided


def test_the_operator_norm_of_a_long_sliding_layer_is_close():
    net = random_net(
        local_architecture("cnn", 200, depth=2, downsample="none"), np.random.default_rng(0)
    )
    assert 0.999 < net.operator_norm / dense_operator_norm(net) <= 1 + 1e-12


@pytest.mark.parametrize("d", [8, 16, 64, 1024])
def test_the_separation_cnn_is_exact(d):
    x = np.random.default_rng(d).standard_normal((100, d))
    q1, q2 = (half.sum(axis=1) for half in np.hsplit(x[:, ::2] ** 2 - x[:, 1::2] ** 2, 2))
    net = constructions.separation_cnn(d)
    assert np.abs(net.predict(x) - q1 * q2 / (d / 4)).max() < 1e-12
    assert_exact(net.p_norm, 10 + 8**0.5 * (np.log2(d) - 3) + 2 / d)


def test_the_separation_cnn_has_the_known_norm_and_size():
    net = constructions.separation_cnn(16)
    assert_exact(net.p_norm, 12.95342712474619)
    assert (net.params.size, constructions.as_lcn(net).params.size) == (64, 212)


@seeded
@given(architectures(kinds=["cnn"]), seeds)
def test_any_cnn_is_an_lcn(architecture, seed):
    rng = np.random.default_rng(seed)
    cnn, x = random_net(architecture, rng), rng.standard_normal((5, architecture.d))
    lcn = constructions.as_lcn(cnn)
    assert not any(layer.shared for layer in lcn.architecture.layers)
    assert_exact(lcn.predict(x), cnn.predict(x))


@seeded
@given(filters, depths, st.integers(1, 5), st.integers(1, 6), seeds)
def test_a_cnn_selects_any_coordinates_and_any_two_layer_net_on_them(filter, depth, k, m, seed):
    rng, d = np.random.default_rng(seed), filter**depth
    chosen, x = rng.integers(-d, d, k).tolist(), rng.standard_normal((9, d))
    selected = constructions.selection_cnn(d, chosen, filter=filter).features(torch.tensor(x))
    assert_exact(selected.detach(), x[:, chosen])
    u, c, a = rng.standard_normal((m, k)), *rng.standard_normal((2, m))
    net = constructions.sparse_cnn(d, chosen, weights=u, biases=c, readout=a, filter=filter)
    assert_exact(net.predict(x), np.maximum(x[:, chosen] @ u.T + c, 0) @ a)
    shape = [(layer.channels, layer.activation) for layer in net.architecture.layers]
    assert shape == [(2 * k, "relu")] * (depth - 1) + [(m, "relu")]


@seeded
@given(filters, depths, st.integers(1, 6), seeds)
def test_a_cnn_of_logarithmic_depth_is_any_two_layer_net(filter, depth, m, seed):
    rng, d = np.random.default_rng(seed), filter**depth
    u, c, a = rng.standard_normal((m, d)), *rng.standard_normal((2, m))
    x = rng.standard_normal((9, d))
    net = constructions.universal_cnn(weights=u, biases=c, readout=a, filter=filter)
    assert_exact(net.predict(x), np.maximum(x @ u.T + c, 0) @ a)
    channels = [layer.channels for layer in net.architecture.layers]
    assert channels == [2 * filter**level for level in range(1, depth)] + [m]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: constructions.separation_cnn(24), "16 and 32"),
        (lambda: constructions.separation_cnn(4), "8 or more"),
        (lambda: constructions.selection_cnn(8, [8]), "coordinate 8"),
        (lambda: constructions.selection_cnn(8, []), "channels"),
        (lambda: constructions.selection_cnn(8, [1], filter=1), "filter"),
        (lambda: constructions.universal_cnn(weights=[[1, 2]], biases=[], readout=[1]), "biases"),
        (
            lambda: constructions.sparse_cnn(4, [0], weights=[[1, 2]], biases=[0], readout=[1]),
            "2 columns",
        ),
        (lambda: constructions.separation_cnn(8).predict(np.zeros((3, 9))), r"\(n, 8\)"),
    ],
)
def test_impossible_constructions_are_refused(build, cause):
    with pytest.raises(InputError, match=cause):
        build()


@seeded
@given(architectures(), seeds)
def test_inputs_that_no_unit_sees_together_have_no_mixed_difference(architecture, seed):
    rng = np.random.default_rng(seed)
    net = random_net(architecture, rng)
    for first, second in (rng.choice(architecture.d, 2, replace=False) for _ in range(8)):
        assert (
            can_interact(architecture, first, second)
            or mixed_difference(net, first, second) < 1e-12
        )


@pytest.mark.parametrize("downsample", ["stride", "none", "average", "max"])
def test_inputs_that_one_unit_sees_do_interact(downsample):
    architecture = local_architecture(
        "lcn", 12, activations="square", depth=2, downsample=downsample
    )
    net = random_net(architecture, np.random.default_rng(0))
    for pair in itertools.combinations(range(12), 2):
        assert (mixed_difference(net, *pair) > 1e-9) == can_interact(architecture, *pair)


def test_the_best_additive_fit_to_a_product_leaves_a_seventh():
    grid = (np.arange(500) + 0.5) / 500
    product = np.outer(grid, grid)
    additive = product.mean(0) + product.mean(1)[:, None] - product.mean()
    assert np.square(product - additive).mean() / product.var() == pytest.approx(1 / 7, rel=1e-4)


def test_a_cnn_one_layer_short_settles_on_the_floor_and_a_full_one_goes_below():
    errors = {}
    for depth in (3, 4):
        model = {"kind": "cnn", "depth": depth, "init": "uniform", "initial_bias": 0.5}
        given = recipe(model, task={"kind": "sparse"}, restarts=12, test_samples=4096)
        errors[depth] = np.median([record.test_error for record in trials(given, 4096)])
    assert 0.135 < errors[3] < 0.16
    assert errors[4] < 0.03


@pytest.mark.parametrize(
    "check",
    [
        checks.check_constructions,
        checks.check_limits,
        checks.check_packing,
        equivariance.check_equivariance,
    ],
)
@pytest.mark.parametrize(("d", "seed"), [(8, 1), (16, 0), (32, 2)])
def test_every_claim_and_every_negative_control_holds(check, d, seed):
    results = check(d, seed=seed)
    assert results
    assert [result for result in results if not result.holds] == []


def test_a_check_fails_outside_its_range():
    check = checks.Check(source="", claim="", measured=1.0, low=0.5, high=2.0)
    assert check.holds
    assert not any(replace(check, measured=value).holds for value in (0.4, 2.1, np.nan))


@seeded
@given(architectures(downsamples=["stride"]), seeds)
def test_outputs_change_no_faster_with_the_parameters_than_the_covering_bound_assumes(net, seed):
    rng = np.random.default_rng(seed)
    one, other = (random_net(net, rng) for _ in range(2))
    x = rng.standard_normal((20, net.d))
    norm = max(one.operator_norm, other.operator_norm)
    slope = np.exp(bounds.log_lipschitz(net, norm=norm, input_norms=np.linalg.norm(x, axis=1)))
    distance = deepcopy(one).load(one.params - other.params).operator_norm
    assert (np.abs(one.predict(x) - other.predict(x)) <= slope * distance).all()
