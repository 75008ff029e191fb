"""The two studies on real data, from the files that the examples' script writes."""

import runpy
import sys
from pathlib import Path

import pytest

import nstar
from nstar.settings import load_settings
from nstar.spec.admission import admit
from nstar.spec.sweep import SweepSpec

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def data_files(tmp_path, monkeypatch):
    monkeypatch.setenv("NSTAR_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["write_data.py"])
    runpy.run_path(str(EXAMPLES / "write_data.py"), run_name="__main__")


def results_of(name):
    return nstar.run(admit(SweepSpec.load(EXAMPLES / name), load_settings()).spec).results


@pytest.mark.slow
def test_noise_features_cost_a_kernel_in_proportion_and_the_lasso_little():
    results = results_of("cancer.yaml")
    assert 0.75 < results.arms["kernel"].exponent.value < 1.4
    assert -0.2 < results.arms["lasso"].exponent.value < 0.5


def test_averaging_over_shifts_saves_samples_on_rolled_digits():
    results = results_of("rolled-digits.yaml")
    (comparison,) = results.comparisons
    assert comparison.arms == ("plain", "averaged")
    assert 4 < comparison.gains[0].value < 8
    assert "noisy" in results.metric_description
