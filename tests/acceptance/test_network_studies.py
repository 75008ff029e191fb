"""The studies of Wang and Wu in examples/ show what docs/wang-wu.md says that they do."""

from pathlib import Path

import pytest

import nstar
from nstar.spec.sweep import SweepSpec

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = [pytest.mark.study, pytest.mark.timeout(1200)]


def study(name):
    return nstar.run(SweepSpec.load(EXAMPLES / f"{name}.yaml")).results


def test_the_nets_of_the_theorems_are_a_factor_of_d_apart():
    arms = study("separation-theorem").arms
    assert arms["cnn"].exponent.value < 0.35
    assert 0.85 < arms["lcn"].exponent.value < 1.45


def test_weight_sharing_wins_without_the_prior():
    [comparison] = study("separation-no-prior").comparisons
    assert comparison.arms == ("lcn", "cnn")
    assert comparison.difference.value >= 0.5
    assert comparison.difference.low > 0


def test_a_cnn_learns_a_far_pair_that_least_squares_cannot():
    arms = study("sparse").arms
    assert arms["cnn"].thresholds[-1].n < 600
    assert arms["cnn"].exponent.value < 0.55
    assert {threshold.censored for threshold in arms["least-squares"].thresholds} == {"above"}


def test_the_near_pair_of_figure_2_is_learned_from_400_samples():
    spec = SweepSpec.load(EXAMPLES / "figure-2.yaml")
    near = {label: arm for label, arm in spec.arms.items() if label.startswith("near")}
    errors = (
        nstar.run(spec.model_copy(update={"arms": near})).trials.groupby("arm").test_error.median()
    )
    assert errors["near-cnn"] < 0.05
    assert min(errors["near-fcn"], errors["near-least-squares"]) > 0.5


def test_halving_and_a_low_stop_loss_leave_n_star_within_its_interval():
    arms = study("less-work").arms
    pairs = {"cnn": "cnn-halving", "lcn": "lcn-halving", "noiseless": "noiseless-stop-late"}
    for full, short in pairs.items():
        for slow, fast in zip(arms[full].thresholds, arms[short].thresholds, strict=True):
            assert slow.low <= fast.n <= slow.high
