"""Parameter counts, packings and bounds."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nstar.errors import InputError
from nstar_papers.wang_wu import bounds, packing
from nstar_papers.wang_wu.architectures import (
    can_interact,
    local_architecture,
    receptive_field,
    theorem_architecture,
)
from tests.support.networks import seeded

NET = theorem_architecture("cnn", 16)


def test_the_nets_of_the_theorems_have_the_known_sizes():
    assert (NET.parameter_count, theorem_architecture("lcn", 16).parameter_count) == (64, 212)


@seeded
@given(st.lists(st.integers(1, 9), min_size=1, max_size=8), st.integers(1, 3))
def test_parameter_counts_follow_the_papers_formulas(channels, positions):
    d, widths = positions * 2 ** len(channels), [1, *channels]
    terms = [(2 * below + 1) * above for below, above in itertools.pairwise(widths)]
    cnn, lcn = (
        local_architecture(kind, d, channels=channels, depth=len(channels)).parameter_count
        for kind in ("cnn", "lcn")
    )
    assert cnn == channels[-1] * positions + sum(terms)
    assert lcn == channels[-1] * positions + sum(t * (d >> i) for i, t in enumerate(terms, 1))


def test_stride_doubles_the_receptive_field_where_sliding_adds_one():
    strided, sliding = (
        local_architecture("cnn", 64, depth=5, downsample=s) for s in ("stride", "none")
    )
    assert (receptive_field(strided), receptive_field(sliding)) == (32, 6)
    assert can_interact(strided, 0, 31)
    assert not can_interact(strided, 31, 32)
    assert can_interact(sliding, -1, -6)
    assert not can_interact(sliding, -1, -7)


@pytest.mark.parametrize("bits", [1, 4, 9])
def test_a_greedy_code_is_as_large_as_the_packing_bound_says(bits):
    for radius, log_size in enumerate(packing.hamming_log_packing(bits)):
        ball = sum(math.comb(bits, j) for j in range(radius + 1))
        assert log_size == pytest.approx(math.log(2**bits / ball))
        code = []
        for word in range(2**bits):
            if all((word ^ other).bit_count() > radius for other in code):
                code.append(word)
        assert math.log(len(code)) >= log_size - 1e-12
        assert np.mean([(a ^ b).bit_count() for a in code for b in code]) <= bits / 2


def fano_bound(n, *, noise, log_packing, least_distance, mean_distance):
    """Proposition B.20, as printed."""
    information = n * mean_distance / (2 * noise**2)
    return least_distance / 4 * (1 - (information + math.log(2)) / log_packing)


def test_the_lower_bound_for_an_lcn_is_where_fanos_bound_meets_the_target():
    bound = packing.lcn_lower_bound(1024, noise=0.1, target_error=0.1)
    assert 0.1 < bound.n < 1
    error = fano_bound(
        bound.n,
        noise=0.1,
        log_packing=bound.log_packing,
        least_distance=packing.swap_distance(1024, bound.swaps) / 16,
        mean_distance=packing.swap_distance(1024, 128) / 16,
    )
    assert error == pytest.approx(0.1)


def test_the_lower_bound_grows_as_d_times_the_noise_squared():
    base = packing.lcn_lower_bound(2**14, noise=1).n
    assert packing.lcn_lower_bound(2**16, noise=3).n == pytest.approx(36 * base, rel=0.01)
    assert packing.lcn_lower_bound(64, target_error=1).n == 0


def test_the_covering_number_of_a_relu_net_is_the_papers_formula():
    net, lengths = local_architecture("lcn", 8), np.array([1.0, 3.0])
    size = 2**3 * np.sqrt(np.mean((lengths + 1) ** 2)) * 5 * 6**3
    found = bounds.log_covering_number(net, norm=5, input_norms=lengths, radius=0.1)
    assert found == pytest.approx(net.parameter_count * math.log(3 * size / 0.1))
    assert bounds.log_covering_number(net, norm=5, input_norms=lengths, radius=2 * size) == 0


def test_the_excess_risk_shape_is_the_papers_formula():
    net, n, noise, a = local_architecture("cnn", 8), 400, 0.5, 2.0
    b, size = 2 * a + noise * math.sqrt(math.log(n)), 2**3 * 4 * 5 * 6**3
    shape = bounds.excess_risk_shape(net, norm=5, input_norms=3, n=n, noise=noise, output_bound=a)
    assert shape.total == pytest.approx(
        noise**3 * b / (b - 2 * a) ** 2 * math.exp(-((b - 2 * a) ** 2) / (2 * noise**2))
        + 5 / 20
        + b**2 * math.sqrt(net.parameter_count * math.log(b * size + 3) / n)
        + b**2 * math.sqrt(math.log(80) / n)
    )


def test_the_shapes_grow_as_log_d_for_a_cnn_and_as_d_for_an_lcn():
    def growth(kind):
        small, large = (
            bounds.excess_risk_shape(
                theorem_architecture(kind, d), norm=20, input_norms=d**0.5, n=1000, noise=0
            ).capacity
            for d in (2**10, 2**20)
        )
        return (large / small) ** 2

    assert 2 < growth("cnn") < 4
    assert 1024 < growth("lcn") < 2048


@pytest.mark.parametrize(
    ("ask", "cause"),
    [
        (lambda: packing.swap_distance(16, 5), "swaps"),
        (lambda: packing.lcn_lower_bound(10), "multiple of 4"),
        (lambda: packing.lcn_lower_bound(16, noise=0), "noise"),
        (lambda: packing.lcn_lower_bound(16, target_error=math.nan), "target_error"),
        (lambda: packing.rotation_distance(np.eye(2), np.eye(3)), "k by k"),
        (lambda: bounds.log_covering_number(NET, norm=0, input_norms=1, radius=1), "norm"),
        (lambda: bounds.log_covering_number(NET, norm=1, input_norms=[], radius=1), "input_norms"),
        (lambda: bounds.excess_risk_shape(NET, norm=1, input_norms=1, n=1, noise=0), "n must"),
        (lambda: can_interact(NET, 0, 16), "between"),
    ],
)
def test_arguments_out_of_range_are_refused(ask, cause):
    with pytest.raises(InputError, match=cause):
        ask()
