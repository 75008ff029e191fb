"""Which of a, a (log x)^b and a x^b fits n*, where the data can tell."""

from dataclasses import replace

import numpy as np

from nstar.estimates import Law
from nstar.statistics.lines import LEAST_FREEDOM, Lines, Points, fit_lines, student
from nstar.statistics.segments import Segments

LEAST_VALUES = 4
LEAST_SPAN = 8
"""The largest measured x over the smallest."""
SLACK = 0.05
"""The laws are asymptotic, so neither is rejected for missing n* by this share."""


def choose_laws(points: Points, power: Lines, series: Segments) -> list[Law]:
    """``points`` are log n* against log x, and ``power`` the lines through them."""
    log_x, measured = points.x, points.measured
    smallest = series.min(np.where(measured, log_x, log_x.max()))
    largest = series.max(np.where(measured, log_x, log_x.min()))
    enough = (power.measured >= LEAST_VALUES) & (largest - smallest >= np.log(LEAST_SPAN) - 1e-9)
    # A power of log x is 0 at x = 1, so it cannot be tested. Below 1 it is no candidate at all.
    enough &= series.min(log_x) != 0
    fractional = series.min(log_x) < 0
    polylog = fit_lines(replace(points, x=np.log(np.maximum(log_x, 0.1))), series)

    # If one law holds, the other beats it by t² variances in at most 2.5% of studies.
    freedom = np.maximum(power.measured - 2, 1)
    variance = np.maximum(power.seed_variance, np.minimum(power.squares, polylog.squares) / freedom)
    needed = student(np.maximum(freedom, LEAST_FREEDOM)) ** 2 * np.maximum(variance, SLACK**2)
    lead = polylog.squares - power.squares
    lead = np.where(fractional, np.where(power.poor, 0, np.inf), lead)

    # Constant means that growth is not seen, and that growth as slow as log x would have been.
    size = np.abs(power.slope)
    flat = size <= np.maximum(power.margin, SLACK)
    span = np.maximum(largest - smallest, 1)
    start = np.where(fractional, np.log(LEAST_SPAN), np.maximum(smallest, 0.1))
    slope_of_log = np.log1p(span / start) / span
    level = series.sum(points.y * measured) / np.maximum(power.measured, 1)
    beyond = series.max(points.side * (points.y - level[series.owner]))
    refuted = beyond > 3 * np.sqrt(np.maximum(power.seed_variance, SLACK**2))
    verdicts = [~enough, flat & (size + power.margin < slope_of_log) & ~refuted, flat]
    verdicts += [lead > needed, -lead > needed]
    names = ["undecided", "constant", "undecided", "power", "polylog"]
    return np.select(verdicts, names, "undecided").tolist()
