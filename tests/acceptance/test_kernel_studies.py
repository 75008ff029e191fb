"""The kernel examples show what the theory predicts, with the default ridge, on two root seeds."""

from pathlib import Path

import pytest

import nstar
from nstar import SweepSpec

pytestmark = [pytest.mark.study, pytest.mark.timeout(1800), pytest.mark.parametrize("root", [0, 1])]


def study(name, root):
    spec = SweepSpec.load(Path(__file__).parents[2] / "examples" / f"{name}.yaml")
    arms = nstar.run(spec.model_copy(update={"root_seed": root})).results.arms
    assert not any(point.censored for arm in arms.values() for point in arm.thresholds)
    return spec, arms


def thresholds(arm):
    return {point.d: point.n for point in arm.thresholds}


def test_shifts_gain_about_the_dimension_ratio(root):
    spec, arms = study("invariance", root)
    plain, invariant = map(thresholds, arms.values())
    for d in spec.dims:
        ratio = spec.task.group.dimension_ratio(d, spec.task.degree)
        assert 0.65 <= plain[d] / invariant[d] / ratio <= 1.45


def test_locality_and_pooling_each_save_a_power_of_d(root):
    _, arms = study("locality", root)
    assert -0.4 <= arms["pooled"].exponent.value <= 0.4
    assert 0.7 <= arms["local"].exponent.value <= 1.3
    assert 1.55 <= arms["unstructured"].exponent.value <= 2.1


def test_deformations_gain_more_than_their_shifts(root):
    _, arms = study("stability", root)
    plain, shifts, deformations = (thresholds(arm)[6] for arm in arms.values())
    assert plain / deformations >= 6
    assert shifts / deformations >= 1.25


def test_the_rows_of_the_two_layer_table_fall_in_order(root):
    spec, arms = study("two-layers", root)
    assert [arm.exponent.value for arm in arms.values()] == pytest.approx([2, 1, 0, 0], abs=0.45)
    for d in spec.dims:
        first, second, third, fourth = (thresholds(arm)[d] for arm in arms.values())
        assert first > second > third == pytest.approx(fourth, rel=1e-6)
