"""A quick, seeded part of ``benchmarks.calibration``, pooled so that so few studies can tell."""

import numpy as np

from benchmarks.calibration import (
    CENSORED,
    MOST_BIAS,
    PAIRED,
    SCENARIOS,
    WIDE,
    calibrate,
    calibrate_pairs,
    verdicts,
)

SCATTERED = SCENARIOS[3]


def test_intervals_cover_in_every_scenario():
    found = [calibrate(scenario, 12) for scenario in SCENARIOS]
    assert min(own.exponent.coverage for own in found) >= 0.75
    assert np.mean([own.exponent.coverage for own in found]) >= 0.92
    assert np.median([own.exponent.width for own in found]) <= 2
    assert np.mean([own.n_star_coverage for own in found]) >= 0.92


def test_scatter_about_the_law_is_allowed_for():
    assert SCATTERED.scatter
    assert calibrate(SCATTERED, 120).exponent.calibrated


def test_censoring_leaves_little_bias():
    assert abs(calibrate(CENSORED[0], 40).exponent.bias) < MOST_BIAS


def test_differences_and_gains_cover():
    difference, gains = calibrate_pairs(PAIRED[1], 50)
    assert difference.calibrated
    assert gains >= 0.92


def test_a_polylogarithm_is_told_from_a_power():
    assert verdicts(WIDE, "log² d", 15)["power"] <= 1
    assert verdicts(WIDE, "d", 15)["power"] >= 14
