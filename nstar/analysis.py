"""Puts the steps together: a table of trials goes in, results come out."""

import math
from collections import defaultdict
from numbers import Real
from typing import Any, get_args

import numpy as np
import pandas as pd

from nstar.errors import InputError
from nstar.estimates import (
    ArmResults,
    ArmWarning,
    Comparison,
    Curve,
    OtherTarget,
    Statistic,
    Threshold,
    WarningCode,
    describe_metric,
)
from nstar.results import Results
from nstar.spec.base import DOUBLED, REDUCED
from nstar.statistics import efforts, hypotheses, losses, soundness, trends, warnings
from nstar.statistics.cells import ArmContext, Cells, common_metric
from nstar.statistics.comparisons import compare_arms
from nstar.statistics.crossings import Crossings
from nstar.statistics.laws import choose_laws
from nstar.statistics.lines import Lines
from nstar.statistics.reading import Reading
from nstar.statistics.segments import Array

OTHER_TARGETS = (0.5, 0.75, 1.5, 2.0)
"""Multiples of the target error at which n* and the exponent are found again."""


@np.errstate(all="warn", under="ignore")  # the default, whatever the caller has set
def analyse(
    table: pd.DataFrame, *, target_error: float, statistic: Statistic, brief: bool = False
) -> Results:
    """The results of a table with the columns of ``nstar.statistics.columns``.

    The rows are taken to be valid and distinct. They may be in any order, and any part of a sweep.
    ``brief`` leaves out the curves, comparisons and other targets, which take most of the time.
    """
    check_options(target_error, statistic)
    target = float(target_error)
    if table.empty:
        return Results(target_error=target, statistic=statistic)
    constant = soundness.constant_errors(table, statistic)
    cells = Cells.of(table, statistic, without=constant <= target)
    fields, comparisons, found = _estimate(cells, target, brief) if len(cells.n) else ({}, [], [])
    found += warnings.lost_trials(cells)
    found += soundness.trivial_targets(table, cells, constant, target)
    if fields and cells.lost.size:
        missed = Cells.of(
            losses.as_misses(table, target, statistic), statistic, without=constant <= target
        )
        other_fields, other_comparisons, _ = _estimate(missed, target, brief)
        comparisons = losses.spanning(comparisons, other_comparisons)
        for index in np.unique(cells.lost[0]).astype(int).tolist():
            if index in fields:
                fields[index] = _both(fields[index], other_fields.get(index, {}))
    for index, own in fields.items():
        found += _conclude(own, index, cells.arms[index])
    by_arm = defaultdict(list)
    one_x = table.groupby("arm")["x" if "x" in table else "d"].nunique().max() == 1
    for index, warning in sorted(found, key=lambda e: get_args(WarningCode).index(e[1].code)):
        # No power is claimed to fit where an exponential is.
        exponential = warning.code == "poor_fit" and fields[index].get("base")
        # A sweep at one x asks for learning curves, and for no exponent.
        unasked = warning.code == "few_dims" and one_x
        if not (exponential or unasked):
            by_arm[index].append(warning)
    metric = common_metric([arm.metric for arm in cells.arms])
    return Results(
        target_error=target,
        statistic=statistic,
        axis=cells.axis,
        metric=metric,
        metric_description=describe_metric(metric),
        arms={
            arm.label: ArmResults(
                warnings=tuple(by_arm[index]),
                priors=arm.priors,
                theory_exponent=arm.theory_exponent,
                metric=arm.metric,
                **fields.get(index, {}),
            )
            for index, arm in enumerate(cells.arms)
        },
        comparisons=tuple(comparisons),
    )


def check_options(target_error: object, statistic: object) -> None:
    number = isinstance(target_error, Real) and not isinstance(target_error, bool)
    if not (number and 0 < target_error < math.inf):  # type: ignore[operator]
        raise InputError(f"target_error must be a positive, finite number, not {target_error!r}")
    if statistic not in get_args(Statistic):
        raise InputError(f"statistic must be median or mean, not {statistic!r}")


def _estimate(
    cells: Cells, target: float, brief: bool
) -> tuple[dict[int, dict[str, Any]], list[Comparison], list[tuple[int, ArmWarning]]]:
    """The estimated fields of each arm's results, the comparisons and the warnings."""
    reading = Reading.of(cells, target)
    crossings, points, lines = reading.crossings, reading.points, reading.lines
    norms, norm_lines = trends.norms_at_crossings(cells, crossings, reading.weights)
    thresholds = _thresholds(cells, crossings, norms)
    curves = [] if brief else _curves(cells, trends.error_rates(cells, crossings, reading.draws))
    others = [
        _other_target(reading.at(other))
        for factor in (() if brief else OTHER_TARGETS)
        if 0 < (other := float(f"{factor * target:.12g}")) < math.inf
    ]

    exponents, norm_exponents = lines.estimates(), norm_lines.estimates()
    prefactors = _numbers(np.where(lines.fitted, np.exp(lines.intercept.clip(-700, 700)), np.nan))
    laws, slopes = choose_laws(points, lines, cells.series), trends.local_slopes(cells, points)
    evidence, slices = hypotheses.gather(reading, laws), cells.series.slices
    fields: dict[int, dict[str, Any]] = defaultdict(dict)
    for arm, series in cells.series_of_arms(1).items():
        fields[arm].update(
            thresholds=thresholds[slices[series]],
            settled=efforts.settled(thresholds[slices[series]]),
            exponent=exponents[series],
            prefactor=prefactors[series],
            law=laws[series].law,
            base=laws[series].base,
            evidence=evidence[series],
            local_slopes=slopes[series],
            norm_exponent=norm_exponents[series],
            other_targets=[other[series] for other in others],
            curves=curves[slices[series]],
        )
    for effort, name in ((DOUBLED, "doubled_effort"), (REDUCED, "reduced_effort")):
        for arm, series in cells.series_of_arms(effort).items():
            fields[arm][name] = thresholds[slices[series]]

    found = list(warnings.about_estimates(cells, target, crossings, lines, thresholds))
    found += soundness.about_samples(cells, crossings)
    return fields, [] if brief else compare_arms(cells, points, lines), found


def _both(absent: dict[str, Any], missed: dict[str, Any]) -> dict[str, Any]:
    """An arm's fields, from the two readings of its lost trials."""
    fields = losses.spanning(absent, missed)
    if absent.get("law") != missed.get("law"):
        fields["law"] = "undecided"
    # The curves describe the trials that have a result.
    return fields | {name: absent[name] for name in ("curves", "norm_exponent") if name in absent}


def _conclude(fields: dict[str, Any], index: int, arm: ArmContext) -> warnings.Found:
    """Turns the evidence in an arm's fields into verdicts, now that its intervals are final."""
    if evidence := fields.pop("evidence", None):
        fields |= hypotheses.verdicts(evidence, fields["exponent"], fields["law"], arm.expect)
    expected = arm.expect and arm.expect.base != 1 and fields.get("law") == "undecided"
    if not (expected or fields.get("law") == "exponential"):
        fields.pop("base", None)
    return warnings.imprecise(index, fields.get("exponent"), arm.precision)


def _other_target(reading: Reading) -> list[OtherTarget]:
    """By series."""
    cells, target = reading.cells, reading.target
    thresholds = _thresholds(cells, reading.crossings, np.full(len(cells.curves), np.nan))
    exponents = reading.lines.estimates()
    return [
        OtherTarget(target_error=target, thresholds=tuple(thresholds[own]), exponent=exponent)
        for own, exponent in zip(cells.series.slices, exponents, strict=True)
    ]


def _thresholds(cells: Cells, crossings: Crossings, norms: Array) -> list[Threshold]:
    low, high = crossings.interval(cells)
    censored = np.array([None, "above", "below"])[crossings.side]
    places = map(dict.__or__, cells.curve_places, efforts.chosen(cells))
    columns = (places, crossings.n.tolist(), *map(_numbers, (low, high, norms)))
    return [
        Threshold(**at, n=n, low=low, high=high, param_norm=norm, censored=side)
        for at, n, low, high, norm, side in zip(*columns, censored.tolist(), strict=True)
    ]


def _curves(cells: Cells, rates: Lines) -> list[Curve]:
    columns: dict[str, Any] = {
        "n": cells.n.tolist(),
        "seeds": cells.seeds.tolist(),
        "diverged": cells.diverged.tolist(),
        "test_error": _numbers(cells.error),
        "test_error_q25": _numbers(cells.errors.quantile(0.25)),
        "test_error_q75": _numbers(cells.errors.quantile(0.75)),
        "train_error": _numbers(cells.train_error),
        "param_norm": _numbers(cells.medians["param_norm"]),
    }
    extras = [
        (name, _numbers(values), cells.curves.max(np.isfinite(values)).tolist())
        for name, values in cells.extras.items()
    ]
    rows = zip(cells.curves.slices, cells.curve_places, rates.estimates(), strict=True)
    return [
        Curve(
            **at,
            rate=rate,
            extras={name: tuple(values[own]) for name, values, has in extras if has[curve]},
            **{name: values[own] for name, values in columns.items()},
        )
        for curve, (own, at, rate) in enumerate(rows)
    ]


def _numbers(values: Array) -> list[float | None]:
    """For strict JSON: what is not finite becomes None."""
    return np.where(np.isfinite(values), values, None).tolist()  # type: ignore[call-overload]
