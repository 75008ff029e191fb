"""The warnings about too little optimisation, on nets that are really trained."""

from pathlib import Path

import pytest

import nstar
from nstar import SweepSpec

SEPARATION = Path(__file__).parents[3] / "examples" / "separation.yaml"
THEOREM = {
    "channels": {"first": 4, "middle": 2, "last": 4},
    "activations": {"first": "relu2", "middle": "relu", "last": "relu2"},
}


def run_arm(label, dims, *, model=None, training=None, **fields):
    """One arm of the separation study, with changes."""
    spec = SweepSpec.load(SEPARATION).model_dump(mode="json", exclude_unset=True)
    arm = spec["arms"][label] | {"dims": dims}
    arm["model"] |= model or {}
    arm["training"] |= training or {}
    spec = SweepSpec.model_validate(spec | fields | {"arms": {label: arm}})
    results = nstar.run(spec).results.arms[label]
    return results, {warning.code for warning in results.warnings}


def test_the_theorems_cnn_fails_to_optimise_from_a_uniform_start():
    arm, codes = run_arm(
        "cnn", [16, 64], model=THEOREM | {"init": "uniform"}, training={"restarts": 1}
    )
    assert "optimization_failure" in codes
    assert arm.exponent is None
    assert all(threshold.n < 10000 for threshold in arm.thresholds)


def test_an_lcn_that_is_cut_short_is_effort_sensitive():
    cut = {"steps": 500, "restarts": 1}
    _, codes = run_arm("lcn", [64], training=cut, seeds=16, effort_check=True)
    assert "effort_sensitive" in codes


@pytest.mark.parametrize("label", ["cnn", "lcn"])
def test_the_separation_nets_get_neither_warning(label):
    arm, codes = run_arm(label, [8, 16], effort_check=True)
    assert len(arm.doubled_effort) == 2
    assert codes.isdisjoint({"optimization_failure", "effort_sensitive"})


@pytest.mark.slow
def test_the_peak_of_training_error_in_a_large_lcn_is_no_failure():
    arm, codes = run_arm("lcn", [256], samples={"min": 724, "max": 5793})
    assert arm.thresholds[0].censored is None
    assert "optimization_failure" not in codes
