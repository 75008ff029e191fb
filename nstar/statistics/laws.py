"""Which of a, a (log d)^b and a d^b fits n*, where the data can tell."""

from dataclasses import replace

import numpy as np

from nstar.results import Law
from nstar.statistics.lines import LEAST_FREEDOM, Lines, Points, fit_lines, student
from nstar.statistics.segments import Segments

LEAST_DIMS = 4
LEAST_SPAN = 8
"""The largest measured d over the smallest."""
SLACK = 0.05
"""The laws are asymptotic, so neither is rejected for missing n* by this share."""


def choose_laws(points: Points, power: Lines, series: Segments) -> list[Law]:
    """``points`` are log n* against log d, and ``power`` the lines through them."""
    log_d, measured = points.x, points.measured
    smallest = series.min(np.where(measured, log_d, log_d.max()))
    largest = series.max(np.where(measured, log_d, 0))
    enough = (power.measured >= LEAST_DIMS) & (largest - smallest >= np.log(LEAST_SPAN) - 1e-9)
    enough &= series.min(log_d) > 0  # log log 1 does not exist
    polylog = fit_lines(replace(points, x=np.log(np.maximum(log_d, 0.1))), series)

    # If one law holds, the other beats it by t² variances in at most 2.5% of studies.
    freedom = np.maximum(power.measured - 2, 1)
    variance = np.maximum(power.seed_variance, np.minimum(power.squares, polylog.squares) / freedom)
    needed = student(np.maximum(freedom, LEAST_FREEDOM)) ** 2 * np.maximum(variance, SLACK**2)
    lead = polylog.squares - power.squares

    # Constant means that growth is not seen, and that growth as slow as log d would have been.
    size = np.abs(power.slope)
    flat = size <= np.maximum(power.margin, SLACK)
    span = np.maximum(largest - smallest, 1)
    slope_of_log = np.log1p(span / np.maximum(smallest, 0.1)) / span
    level = series.sum(points.y * measured) / np.maximum(power.measured, 1)
    beyond = series.max(points.side * (points.y - level[series.owner]))
    refuted = beyond > 3 * np.sqrt(np.maximum(power.seed_variance, SLACK**2))
    verdicts = [~enough, flat & (size + power.margin < slope_of_log) & ~refuted, flat]
    verdicts += [lead > needed, -lead > needed]
    names = ["undecided", "constant", "undecided", "power", "polylog"]
    return np.select(verdicts, names, "undecided").tolist()
