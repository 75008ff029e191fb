"""Counts of harmonics, against reference values and against orbits of monomials."""

import itertools
import math
from fractions import Fraction
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from scipy.special import eval_gegenbauer
from sympy.combinatorics import Permutation, PermutationGroup

from nstar.errors import SpecError, TooLargeError
from nstar.maths import permutations
from nstar.maths.sphere import gegenbauer, multiplicity
from nstar_papers.bietti.harmonics import gammas, invariant_counts
from nstar_papers.bietti.queries import MOST_D, MOST_DEGREE, HarmonicsRequest, harmonics
from nstar_papers.bietti.rates import rate_exponent, rates
from tests.support.kernels import REFERENCE, group

GROUPS = REFERENCE["groups"]["values"]
SETS = [
    (distance, int(epsilon[3:]), int(d), values)
    for distance, by_epsilon in REFERENCE["G_eps"]["values"].items()
    for epsilon, by_d in by_epsilon.items()
    for d, values in by_d.items()
]


def named(name):
    kind, length, *_ = name.split("_")
    return group(kind, length=int(length[1:])) if kind == "block" else group(kind)


def rows(members):
    return set(map(tuple, members.tolist()))


def harmonics_by_orbits(members, max_degree):
    """Invariant polynomials of a degree have a basis of sums over orbits of monomials."""
    orbits = [0, 0]
    for degree in range(max_degree + 1):
        unseen = set(itertools.combinations_with_replacement(range(members.shape[1]), degree))
        orbits.append(0)
        while unseen:
            unseen -= rows(np.sort(members[:, list(unseen.pop())], axis=1))
            orbits[-1] += 1
    return [orbits[k + 2] - orbits[k] for k in range(max_degree + 1)]


def test_multiplicities_match_the_reference():
    for d, values in REFERENCE["N"]["values"].items():
        assert [multiplicity(int(d), k) for k in range(13)] == values
    assert multiplicity(12, 100) == REFERENCE["N"]["N(12,100)"]


def test_gegenbauer_polynomials_are_exact_on_fractions():
    for d, values in REFERENCE["gegenbauer"]["values"].items():
        assert list(islice(gegenbauer(int(d), Fraction(3, 10)), 7)) == list(map(Fraction, values))


def test_gegenbauer_polynomials_agree_with_scipy_at_high_degree():
    t = np.linspace(-1, 1, 41)
    for k, values in enumerate(islice(gegenbauer(7, t), 60)):
        assert np.allclose(
            values, eval_gegenbauer(k, 2.5, t) / eval_gegenbauer(k, 2.5, 1), 0, 1e-13
        )


@pytest.mark.parametrize("name", GROUPS)
def test_groups_match_the_reference(name):
    expected, members = GROUPS[name], named(name)
    d = expected["d"]
    counts = invariant_counts(d, members, max_degree=100)
    assert members.size(d) == expected["order"]
    assert (counts[:13], counts[100]) == (expected["Nbar"], expected["Nbar_k100"])
    assert gammas(d, counts)[4] == Fraction(expected["gamma_k4"])
    for degree, ratio in expected["R_K"].items():
        assert members.dimension_ratio(d, int(degree)) == Fraction(ratio)
    assert members.decay(d) == expected["beta"]


@pytest.mark.parametrize("name", [name for name in GROUPS if name != "symmetric_d12"])
def test_counts_agree_with_a_count_of_orbits(name):
    d, members = GROUPS[name]["d"], named(name)
    top = 3 if name == "symmetric_d8" else 5
    assert invariant_counts(d, members, max_degree=top) == harmonics_by_orbits(
        members.members(d), top
    )


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.integers(2, 6).flatmap(lambda d: st.lists(st.permutations(range(d)), min_size=1, max_size=3))
)
def test_generated_groups_agree_with_sympy_and_with_orbits(generators):
    d, generated = len(generators[0]), group("generated", permutations=generators)
    expected = PermutationGroup([Permutation(row) for row in generators]).generate(af=True)
    assert rows(generated.members(d)) == set(map(tuple, expected))
    assert invariant_counts(d, generated, max_degree=4) == harmonics_by_orbits(
        generated.members(d), 4
    )


def test_row_shifts_are_one_group_whether_generated_or_cyclic():
    generated = group("generated", permutations=[[(u + 8) % 64 for u in range(64)]])
    cyclic = group("cyclic", step=8)
    assert rows(generated.members(64)) == rows(cyclic.members(64))
    assert invariant_counts(64, generated, max_degree=9) == invariant_counts(
        64, cyclic, max_degree=9
    )


@pytest.mark.parametrize(("name", "d"), [("cyclic", 5), ("cyclic", 6), ("block_s3", 6)])
def test_gamma_nears_its_limit_at_the_stated_power(name, d):
    members = named(f"{name}_")
    gaps = [
        abs(g - Fraction(1, members.size(d)))
        for g in gammas(d, invariant_counts(d, members, max_degree=2030))
    ]
    slope = math.log2(max(gaps[1000:1015]) / max(gaps[2000:2030]))
    assert slope == pytest.approx(members.decay(d), abs=0.05)


@pytest.mark.parametrize(("distance", "epsilon", "d", "expected"), SETS)
def test_deformation_sets_match_the_reference(distance, epsilon, d, expected):
    deformations = group("deformation", epsilon=epsilon, distance=distance)
    members = deformations.members(d)
    assert len(rows(members)) == deformations.size(d) == expected["size"]
    with_inverse = rows(members) & rows(np.argsort(members, axis=1))
    assert len(with_inverse) == expected["members_with_inverse_in_set"]
    if "trace_S" in expected:
        assert len(permutations.quotients(members)[0]) == expected["distinct_quotients"]
        for key, two_sided in (("trace_S", False), ("trace_SSt", True)):
            traces = invariant_counts(d, deformations, max_degree=6, two_sided=two_sided)
            assert traces == list(map(Fraction, expected[key]))


def test_deformation_sets_have_the_reference_members():
    linear, cyclic = (group("deformation", distance=each) for each in ("linear", "cyclic"))
    assert sorted(linear.members(4).tolist()) == REFERENCE["G_eps"]["linear_eps2_d4_members"]
    member = REFERENCE["G_eps"]["cyclic_eps2_d6_member_whose_inverse_is_not"]
    assert tuple(member) in rows(cyclic.members(6))
    assert tuple(np.argsort(member)) not in rows(cyclic.members(6))


@pytest.mark.parametrize("distance", ["linear", "cyclic"])
@pytest.mark.parametrize("d", range(1, 8))
def test_deformation_sets_meet_their_definition_on_all_pairs(distance, d):
    def length(a):
        return abs(a) if distance == "linear" else np.minimum(a % d, -a % d)

    every = np.array(list(itertools.permutations(range(d))))
    offsets = np.arange(d)[:, None] - np.arange(d)
    changes = length(every[:, :, None] - every[:, None, :] - offsets)
    for epsilon in range(4):
        expected = every[(changes <= epsilon * length(offsets)).all(axis=(1, 2))]
        members = group("deformation", epsilon=epsilon, distance=distance).members(d)
        assert sorted(members.tolist()) == expected.tolist()


@pytest.mark.parametrize("name", REFERENCE["rate"]["values"])
def test_rates_match_the_reference(name):
    d, expected = GROUPS[name]["d"], REFERENCE["rate"]["values"][name]
    for rate in rates(d, named(name), list(map(int, expected)), capacity=d / (d - 1)):
        values = expected[str(rate.n)]
        assert (rate.degree, rate.nu) == (values["ell_n"], float(Fraction(values["nu"])))
        assert rate.bound == pytest.approx(values["bound"], rel=1e-9)


def test_a_set_gains_only_a_root_of_what_a_group_gains():
    shifts = group("deformation", epsilon=0)
    (as_set,), (as_group,) = (
        rates(6, g, [10**15], capacity=1.2) for g in (shifts, group("cyclic"))
    )
    assert as_group.gain == pytest.approx(6, rel=0.01)
    assert as_set.gain == pytest.approx(6 ** (1 / 1.2), rel=0.01)
    assert as_set.bound == pytest.approx(
        (as_set.gain * 1e15) ** -rate_exponent(capacity=1.2, source=0.5)
    )


def test_a_rate_beyond_the_degrees_counted_is_refused():
    with pytest.raises(TooLargeError, match="smaller n"):
        rates(2, group("cyclic"), [10**15], capacity=2)


@pytest.mark.parametrize("kind", ["cyclic", "block", "symmetric"])
def test_the_largest_request_has_a_reply_that_floats_can_hold(kind):
    reply = harmonics(HarmonicsRequest(d=MOST_D, group={"kind": kind}, max_degree=MOST_DEGREE))
    assert all(isinstance(count, int) for count in reply.invariant)
    assert all(map(math.isfinite, [*reply.total, *reply.ratio]))
    assert min(reply.gamma) > 0


@pytest.mark.parametrize(
    ("d", "fields", "message"),
    [
        (7, {"kind": "block", "length": 2}, "group.length: 2 does not divide d=7"),
        (40, {"kind": "deformation"}, "group: deformation at d=40 is too large to list: at least"),
        (20, {"kind": "deformation"}, "too large to list"),
        (4, {"kind": "generated", "permutations": [[1, 0]]}, "act on 2 coordinates"),
        (
            40,
            {"kind": "generated", "permutations": [[1, 0, *range(2, 40)], [*range(1, 40), 0]]},
            "more than 60,000 members",
        ),
    ],
)
def test_a_request_that_cannot_be_counted_is_refused(d, fields, message):
    with pytest.raises(SpecError, match=message):
        harmonics(HarmonicsRequest(d=d, group=fields))


@pytest.mark.parametrize(
    "fields",
    [
        {"d": MOST_D + 1},
        {"d": 1},
        {"max_degree": MOST_DEGREE + 1},
        {"group": {"kind": "generated", "permutations": [[0, 0]]}},
    ],
)
def test_a_request_past_the_limits_is_invalid(fields):
    with pytest.raises(ValidationError):
        HarmonicsRequest(**{"d": 2, "group": {"kind": "cyclic"}, **fields})
