"""Pairs of arms: the difference of their exponents, and the ratio of their n* at each d."""

import math
from itertools import combinations

import numpy as np

from nstar.results import Comparison, Estimate, Gain
from nstar.statistics.cells import Cells
from nstar.statistics.lines import Lines, Points, around, fit_lines, seed_margin, variance_of
from nstar.statistics.resampling import FEWEST_RESAMPLES
from nstar.statistics.segments import Array, Segments

MOST_GAINS = 15_000
"""If all pairs would give more gains than this, each arm is compared with the first only."""
MOST_ARMS = 64


def compare_arms(cells: Cells, points: Points, lines: Lines) -> list[Comparison]:
    """``points`` are log n* against log d on every curve, and ``lines`` their fits by series."""
    labels = {series: cells.arms[arm].label for arm, series in cells.series_of_arms(1).items()}
    pairs, shared = _pairs(cells, points, lines, list(labels))
    if not pairs:
        return []
    pair, ahead, behind = np.array(shared, dtype=int).reshape(-1, 3).T
    resamples = max(2_000_000 // max(len(pair), 1), FEWEST_RESAMPLES)
    deviations = points.deviations[:, :resamples]
    ratios = Points(
        x=points.x[ahead],
        y=points.y[ahead] - points.y[behind],
        measured=points.measured[ahead] & points.measured[behind],
        side=np.sign(points.side[ahead] - points.side[behind]),
        seeds=np.minimum(points.seeds[ahead], points.seeds[behind]),
        deviations=deviations[ahead] - deviations[behind],
    )
    gains: list[list[Gain]] = [[] for _ in pairs]
    for index, gain in zip(pair.tolist(), _gains(ratios, cells.dims[ahead]), strict=True):
        gains[index] += [gain] if gain else []
    differences = _differences(cells, lines, np.array(pairs), ratios, pair)
    return [
        Comparison(arms=(labels[a], labels[b]), difference=difference, gains=tuple(own))
        for (a, b), difference, own in zip(pairs, differences, gains, strict=True)
    ]


def _pairs(
    cells: Cells, points: Points, lines: Lines, series: list[int]
) -> tuple[list[tuple[int, int]], list[tuple[int, int, int]]]:
    """Pairs of series, the needier first; and (pair, curve, curve) for each d that they share."""
    dims, log_n = cells.dims.tolist(), points.y.tolist()
    curve_at = [{dims[c]: c for c in range(own.start, own.stop)} for own in cells.series.slices]
    if len(series) <= MOST_ARMS and len(dims) * (len(series) - 1) <= 2 * MOST_GAINS:
        candidates = list(combinations(series, 2))
    else:
        candidates = [(series[0], other) for other in series[1:]]
    pairs: list[tuple[int, int]] = []
    shared: list[tuple[int, int, int]] = []
    for a, b in candidates:
        common = [d for d in curve_at[b] if d in curve_at[a]]
        lead = sum(log_n[curve_at[a][d]] - log_n[curve_at[b][d]] for d in common)
        if (lead or lines.slope[a] - lines.slope[b]) < 0:
            a, b = b, a
        shared += [(len(pairs), curve_at[a][d], curve_at[b][d]) for d in common]
        pairs.append((a, b))
    return pairs, shared


def _gains(ratios: Points, dims: Array) -> list[Gain | None]:
    """None where both arms are censored on the same side, which bounds nothing."""
    margins = seed_margin(variance_of(ratios.deviations), ratios.seeds)
    columns = (dims, ratios.y, margins, ratios.side, ratios.measured)
    return [
        Gain(
            d=d,
            value=math.exp(y),
            low=None if side < 0 else math.exp(y - margin),
            high=None if side > 0 else math.exp(y + margin),
            censored="above" if side > 0 else "below" if side < 0 else None,
        )
        if measured or side
        else None
        for d, y, margin, side, measured in zip(*(c.tolist() for c in columns), strict=True)
    ]


def _differences(
    cells: Cells, lines: Lines, pairs: Array, ratios: Points, pair_of_ratio: Array
) -> list[Estimate | None]:
    a, b = pairs.T
    variance = variance_of(lines.deviations[a] - lines.deviations[b])
    variance += lines.bound_variance[a] + lines.bound_variance[b]
    scatter = np.hypot(lines.scatter_margin[a], lines.scatter_margin[b])
    if len(pair_of_ratio):
        # For arms measured at the same d the difference is the slope of the log gain, and scatter
        # that they share cancels.
        groups = Segments.by(pair_of_ratio)
        paired, which = fit_lines(ratios, groups), pair_of_ratio[groups.starts]
        sizes = cells.series.sizes
        alike = (paired.measured == sizes[a[which]]) & (paired.measured == sizes[b[which]])
        scatter[which[alike]] = paired.scatter_margin[alike]
    margins = np.maximum(seed_margin(variance, np.minimum(lines.seeds[a], lines.seeds[b])), scatter)
    columns = (lines.fitted[a] & lines.fitted[b], lines.slope[a] - lines.slope[b], margins)
    return [
        around(value, margin) if fitted else None
        for fitted, value, margin in zip(*(c.tolist() for c in columns), strict=True)
    ]
