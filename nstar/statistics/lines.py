"""Straight lines through points of which some are only bounds, with an interval for the slope."""

from dataclasses import dataclass

import numpy as np
from scipy.special import erfcx, fdtri, stdtrit

from nstar.estimates import Estimate
from nstar.statistics.segments import Array, Segments

NORMAL = 1.959963984540054
LEAST_FREEDOM = 3
"""Residuals with fewer degrees of freedom are topped up to this with the seeds' variance."""
LEAST_SCATTER = 0.01
"""Bounds are weighed as if points scattered at least this much, which keeps the fit smooth."""
POOR_SCATTER = 0.1
"""Scatter about the line beyond the seeds', as a share of n*, from which the fit is poor."""


def student(freedom: Array) -> Array:
    """The 97.5% point of Student's t."""
    distinct, which = np.unique(freedom, return_inverse=True)
    return stdtrit(distinct.astype(np.float64), 0.975)[which]


def seed_margin(variance: Array, seeds: Array) -> Array:
    """Half the interval of a contrast with this resampled variance, for so many seeds a cell.

    A contrast draws on at least two cells, hence the degrees of freedom.
    """
    return student(2 * np.maximum(seeds - 1, 1)) * np.sqrt(variance)


def variance_of(deviations: Array) -> Array:
    return deviations.var(axis=1).astype(np.float64)


@dataclass(frozen=True, kw_only=True)
class Points:
    """A point that is neither measured nor a bound is left out. All numbers are finite."""

    x: Array
    y: Array
    measured: Array
    side: Array
    """1 where the true y is above the one given, -1 where it is below, else 0."""
    seeds: Array
    deviations: Array
    """The resampled minus the observed y, by point and resample."""


@dataclass(frozen=True, kw_only=True)
class Lines:
    """Arrays by line. Where ``fitted`` is false they mean nothing."""

    fitted: Array
    slope: Array
    intercept: Array
    measured: Array
    """How many points are measured."""
    seeds: Array
    squares: Array
    """The residual sum of squares."""
    freedom: Array
    """Its degrees of freedom. A bound counts for the share of a point that it pins down."""
    seed_variance: Array
    """The variance of one residual that the seeds alone explain."""
    deviations: Array
    """The resampled minus the observed slope, from the measured points."""
    bound_variance: Array
    """What the bounds add to the variance of those deviations."""
    scatter_margin: Array
    """Half the t interval from the residuals."""
    margin: Array
    """Half the interval: the wider of the seeds' and the residuals'. NaN if there is neither."""

    @property
    def poor(self) -> Array:
        """Whether the points miss the line by more than the seeds explain, by an F test at 1%."""
        freedom = np.maximum(self.freedom, 1)
        variance = self.squares / freedom
        chance = fdtri(freedom, np.maximum(self.measured * (self.seeds - 1), 3), 0.99)
        beyond = variance - self.seed_variance > POOR_SCATTER**2
        return (
            self.fitted & (self.freedom > 0.5) & (variance > chance * self.seed_variance) & beyond
        )

    def estimates(self) -> list[Estimate | None]:
        rows = zip(self.fitted.tolist(), self.slope.tolist(), self.margin.tolist(), strict=True)
        return [around(slope, margin) if fitted else None for fitted, slope, margin in rows]


def around(value: float, margin: float) -> Estimate:
    if margin != margin:
        return Estimate(value=value, low=None, high=None)
    return Estimate(value=value, low=value - margin, high=value + margin)


def fit_lines(points: Points, groups: Segments) -> Lines:
    """A line for each group: least squares, or with bounds the censored normal likelihood."""
    owner, measured = groups.owner, points.measured
    count = groups.sum(measured)
    fitted = count >= 2
    seeds = groups.min(np.where(measured, points.seeds, points.seeds.max()))
    deviations = points.deviations if measured.all() else points.deviations * measured[:, None]
    # A shift that all points share moves no residual, so it is taken out.
    shared = variance_of(groups.sum(deviations)) / np.maximum(count, 1)
    seed_variance = np.maximum(groups.sum(variance_of(deviations)) - shared, 0)
    seed_variance /= np.maximum(count - 1, 1)

    side = points.side * fitted[owner]
    weight, slope, intercept, squares = _solve(points, groups, side, seed_variance)
    lever, spread = _levers(points.x, weight, groups)
    slope_deviations = groups.sum(deviations * (weight * lever).astype(np.float32)[:, None])
    bound_variance = seed_variance * groups.sum(weight * lever**2 * (side != 0))
    freedom = np.maximum(groups.sum(weight) - 2, 0)
    scatter_margin = _scatter_margin(squares, freedom, seed_variance) / np.sqrt(spread)
    margin = seed_margin(variance_of(slope_deviations) + bound_variance, seeds)
    blind = (seeds == 1) & (freedom == 0) & (seed_variance < 1e-12)
    return Lines(
        fitted=fitted,
        slope=slope,
        intercept=intercept,
        measured=count,
        seeds=seeds,
        squares=squares,
        freedom=freedom,
        seed_variance=seed_variance,
        deviations=slope_deviations,
        bound_variance=bound_variance,
        scatter_margin=scatter_margin,
        margin=np.where(blind, np.nan, np.maximum(margin, scatter_margin)),
    )


def _levers(x: Array, weight: Array, groups: Segments) -> tuple[Array, Array]:
    """The slope is the sum of weight * lever * y. Also the weighted sum of squares of x."""
    centre = groups.sum(weight * x) / np.maximum(groups.sum(weight), 1)
    offset = x - centre[groups.owner]
    spread = groups.sum(weight * offset**2)
    spread = np.where(spread > 1e-24, spread, 1.0)
    return offset / spread[groups.owner], spread


def _solve(
    points: Points, groups: Segments, side: Array, seed_variance: Array
) -> tuple[Array, Array, Array, Array]:
    """Each point's weight, and each line's slope, intercept and residual sum of squares.

    Newton's method as reweighted least squares. A bound that the line clears has weight 0, and one
    that the line contradicts has the weight of a measured point.
    """
    x, owner, bound = points.x, groups.owner, side != 0
    weight, response = points.measured.astype(np.float64), points.y
    scatter = least = np.sqrt(np.maximum(seed_variance, LEAST_SCATTER**2))
    # A fixed number of steps, so that no line's last digits depend on its neighbours.
    for steps_left in range(24 if bound.any() else 0, -1, -1):
        lever, _ = _levers(x, weight, groups)
        slope = groups.sum(weight * lever * response)
        total = np.maximum(groups.sum(weight), 1)
        intercept = groups.sum(weight * (response - slope[owner] * x)) / total
        line = intercept[owner] + slope[owner] * x
        z = np.clip(side * (points.y - line) / scatter[owner], -8, 1e4)
        hazard = np.sqrt(2 / np.pi) / erfcx(z / np.sqrt(2))
        residual = np.where(bound, side * scatter[owner] * hazard, points.y - line)
        squares = groups.sum(residual**2 * (points.measured | bound))
        if steps_left:
            weight = np.where(bound, np.clip(hazard * (hazard - z), 1e-15, 1), weight)
            response = np.where(bound, line + residual / np.where(bound, weight, 1), points.y)
            # The likelihood's own variance. Taking off two degrees of freedom here would let the
            # bounds and the scatter inflate each other.
            scatter = np.maximum(np.sqrt(squares / np.maximum(groups.sum(weight), 1)), least)
    return weight, slope, intercept, squares


def _scatter_margin(squares: Array, freedom: Array, seed_variance: Array) -> Array:
    """t times the standard deviation of points about the line.

    With three or four points the residuals alone say little (t is 12.7 or 4.3), so the seeds'
    variance fills in, but less and less as the residuals exceed it.
    """
    trust = np.minimum(1, (seed_variance + 1e-24) * np.maximum(freedom, 1) / (squares + 1e-24))
    borrowed = trust * np.maximum(LEAST_FREEDOM - freedom, 0)
    total = np.maximum(freedom + borrowed, 1)
    return student(total) * np.sqrt((squares + borrowed * seed_variance) / total)
