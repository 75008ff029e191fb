"""The warnings: what was seen, in which cells, and what to change."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from nstar.estimates import ArmWarning, CellName, Threshold, WarningCode
from nstar.statistics import rules
from nstar.statistics.cells import Cells, places
from nstar.statistics.crossings import Crossings
from nstar.statistics.laws import LEAST_VALUES
from nstar.statistics.lines import Lines
from nstar.statistics.segments import Array, Segments

EFFORT_FACTOR = 1.5
FAILURE_SPAN = 1.8
"""Three rungs span at least this factor. Closer sizes are no evidence unless they end the curve."""
LEAST_SEEDS = 3
MOST_NAMED = 8

Found = Iterator[tuple[int, ArmWarning]]
"""Warnings, each with the index of its arm."""


def lost_trials(cells: Cells) -> Found:
    lost = cells.lost[:, np.lexsort(cells.lost[::-1])]
    alike = Segments.by(*lost)
    (arm, x, d, n), count = lost[:, alike.starts], alike.sizes
    for own in Segments.by(arm).slices:
        names = _names(x[own], d[own], n[own])
        cause = "lost to faults" if cells.from_sweep else "without a test error"
        seen = f"{_trials(count[own].sum())} {cause} and left out, at {_listing(cells, names)}."
        remedy = (
            "Mend the cause, which the sweep's status gives, and retry."
            if cells.from_sweep
            else "Write inf for the error of any that diverged, or n* comes out too small. "
            "Run the others again."
        )
        yield int(arm[own.start]), _warning("lost_trials", seen, remedy, names)


def optimization_failures(cells: Cells, target: float) -> Found:
    medians = cells.medians
    noise = np.nan_to_num(medians["noise"])
    with np.errstate(over="ignore"):
        stuck = rules.underfitted(medians["train_error"], cells.errors.quantile(0.5), noise, target)
    stuck &= medians["gradient_trained"] > 0
    runs = Segments.by(cells.curves.owner, stuck)
    wide = cells.n[runs.lasts] >= FAILURE_SPAN * cells.n[runs.starts]
    final = np.isin(runs.lasts, cells.curves.lasts)
    failing = stuck & ((runs.sizes >= rules.FAILURE_SIZES) & (wide | final))[runs.owner]
    for arm, _, names in _by_arm(cells, failing):
        seen = (
            f"Training does not fit even the training set at {_listing(cells, names)}. "
            "There n* reflects the optimiser, and more samples will not help."
        )
        remedy = (
            "Raise training.steps or training.restarts, or change the model's size, init or lr."
        )
        if cells.arms[arm].metric != "relative_mse":
            remedy += " Check too that target_error is above the noise in the labels."
        yield arm, _warning("optimization_failure", seen, remedy, names)


def effort_sensitive(cells: Cells, crossings: Crossings, thresholds: Sequence[Threshold]) -> Found:
    ordinary, slices = cells.series_of_arms(1), cells.series.slices
    for arm, series in cells.series_of_arms(2).items():
        if arm not in ordinary:
            continue
        doubled = {threshold.x: threshold for threshold in thresholds[slices[series]]}
        falls, where = [], []
        for curve in range(slices[ordinary[arm]].start, slices[ordinary[arm]].stop):
            usual = thresholds[curve]
            more = doubled.get(usual.x)
            if more is None or more.censored == "above":
                continue
            if more.n < (usual.low or usual.n) and usual.n >= EFFORT_FACTOR * more.n:
                start = f"{'over ' if usual.censored == 'above' else ''}{usual.n:.0f}"
                falls.append(f"from {start} to {more.n:.0f} at {cells.axis}={usual.x}")
                where.append(crossings.before[curve])
        if falls:
            seen = (
                f"With steps and restarts doubled, n* falls {_some(falls)}. "
                "So n* is limited by training, which can inflate the exponent."
            )
            remedy = "Raise training.steps and training.restarts until doubling changes little."
            names = _names(cells.x[where], cells.d[where], cells.n[where])
            yield arm, _warning("effort_sensitive", seen, remedy, names)


def censored(cells: Cells, crossings: Crossings, failing: Iterable[int]) -> Found:
    """``failing`` are the arms with an optimisation failure, which a larger n would not cure."""
    side = np.zeros(len(cells.n), dtype=int)
    side[crossings.before] = crossings.side
    failing = set(failing)
    for arm, chosen, names in _by_arm(cells, side != 0):
        bounds = [
            f"{'above' if sign > 0 else 'at most'} {name.n} at {cells.axis}={name.x}"
            for sign, name in zip(side[chosen].tolist(), names, strict=True)
        ]
        remedies = []
        if side[chosen].max() > 0:
            larger = "Run larger n (samples.max), or raise target_error."
            remedies.append("Mend the optimisation failure first." if arm in failing else larger)
        if side[chosen].min() < 0:
            remedies.append("Run smaller n (samples.min), or lower target_error.")
        seen = f"n* is only bounded: it is {_some(bounds)}. Any fit takes these as bounds."
        yield arm, _warning("censored", seen, " ".join(remedies), names)


def diverged(cells: Cells) -> Found:
    for arm, chosen, names in _by_arm(cells, cells.diverged > 0):
        count = _trials(cells.diverged[chosen].sum())
        seen = f"{count} diverged, at {_listing(cells, names)}. Each counts as an infinite error."
        remedy = "Lower training.lr, give it a list of candidates, or set training.clip_norm."
        yield arm, _warning("diverged", seen, remedy, names)


def ridge_raised(cells: Cells) -> Found:
    for arm, chosen, names in _by_arm(cells, cells.ridge_raised > 0):
        seen = (
            f"In {_trials(cells.ridge_raised[chosen].sum())} the kernel matrix was too close to "
            "singular for the ridge asked for, so a larger one was used, "
            f"at {_listing(cells, names)}."
        )
        remedy = "Ask for a larger ridge, or compute in float64."
        yield arm, _warning("ridge_raised", seen, remedy, names)


def non_monotone(cells: Cells, target: float) -> Found:
    missed, curves = cells.error > target, cells.curves
    first_hit = curves.min(np.where(missed, curves.items, np.arange(curves.items)))
    relapsed = missed & (np.arange(curves.items) > first_hit[curves.owner])
    for arm, _, names in _by_arm(cells, relapsed):
        seen = (
            f"The error meets the target and then misses it again, at {_listing(cells, names)}. "
            "n* is taken from the last miss."
        )
        remedy = "Add seeds. If the rise stays it is real, and regularisation may remove it."
        yield arm, _warning("non_monotone", seen, remedy, names)


def poor_fits(cells: Cells, crossings: Crossings, lines: Lines) -> Found:
    owner, log_x, poor = cells.series.owner, np.log(cells.curve_x), lines.poor
    miss = np.log(crossings.n) - lines.intercept[owner] - lines.slope[owner] * log_x
    miss = np.where(crossings.side == 0, np.abs(miss), crossings.side * miss)
    worst = np.zeros(len(cells.n))
    worst[crossings.before] = miss * (poor[owner] & (miss >= 0.7 * cells.series.max(miss)[owner]))
    for arm, chosen, names in _by_arm(cells, worst > 0):
        seen = (
            "n* departs from a power law by more than the seeds explain, most at "
            f"{_values(cells, names)} "
            f"(a factor of {np.exp(min(worst[chosen].max(), 700)):.2f})."
        )
        remedy = "Read the local slopes and the law rather than one exponent, or move to "
        remedy += "larger d." if cells.axis == "d" else f"a narrower range of {cells.axis}."
        yield arm, _warning("poor_fit", seen, remedy, names)


def few_dims(cells: Cells, crossings: Crossings, lines: Lines) -> Found:
    measured = _marking(cells, crossings.before[crossings.side == 0])
    names_of = {
        arm: names for arm, _, names in _by_arm(cells, measured, lines.measured < LEAST_VALUES)
    }
    for arm, series in cells.series_of_arms(1).items():
        if lines.measured[series] < LEAST_VALUES:
            names = names_of.get(arm, [])
            where = f"only at {_values(cells, names)}" if names else f"at no {cells.axis}"
            result = "the law cannot be checked" if len(names) > 1 else "there is no exponent"
            remedy = (
                f"Measure it at {LEAST_VALUES} or more values of {cells.axis}, "
                "over as wide a range as you can."
            )
            yield arm, _warning("few_dims", f"n* is measured {where}, so {result}.", remedy, names)


def few_seeds(cells: Cells, crossings: Crossings) -> Found:
    measured = crossings.side == 0
    ends = _marking(cells, np.r_[crossings.before[measured], crossings.after[measured]])
    for arm, _, names in _by_arm(cells, ends & (cells.seeds < LEAST_SEEDS)):
        seen = (
            f"n* rests on fewer than {LEAST_SEEDS} seeds at {_listing(cells, names)}, "
            "so its interval says little about how seeds vary."
        )
        yield arm, _warning("few_seeds", seen, "Run at least 5 seeds.", names)


def _warning(code: WarningCode, seen: str, remedy: str, names: list[CellName]) -> ArmWarning:
    return ArmWarning(code=code, message=f"{seen} {remedy}", remedy=remedy, cells=tuple(names))


def _marking(cells: Cells, chosen: Array) -> Array:
    return np.isin(np.arange(len(cells.n)), chosen)


def _by_arm(
    cells: Cells, marked: Array, of_series: Array | None = None
) -> Iterator[tuple[int, Array, list[CellName]]]:
    """The marked cells of each arm that has any, leaving out the effort check's."""
    if of_series is not None:
        marked = marked & of_series[cells.series.owner][cells.curves.owner]
    chosen = np.flatnonzero(marked & (cells.effort == 1))
    for own in Segments.by(cells.arm[chosen]).slices:
        mine = chosen[own]
        yield int(cells.arm[mine[0]]), mine, _names(cells.x[mine], cells.d[mine], cells.n[mine])


def _names(x: Array, d: Array, n: Array) -> list[CellName]:
    return [CellName(**at, n=size) for at, size in zip(places(x, d), n.tolist(), strict=True)]


def _values(cells: Cells, names: list[CellName]) -> str:
    return _some([f"{cells.axis}={name.x}" for name in names])


def _listing(cells: Cells, names: list[CellName]) -> str:
    sizes: dict[float, list[str]] = defaultdict(list)
    for name in names:
        sizes[name.x].append(str(name.n))
    return _some([f"{cells.axis}={x} (n={_some(own)})" for x, own in sizes.items()])


def _some(phrases: list[str]) -> str:
    if len(phrases) > MOST_NAMED:
        phrases = [*phrases[: MOST_NAMED - 1], f"{len(phrases) - MOST_NAMED + 1} more"]
    return " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))


def _trials(count: int) -> str:
    return "1 trial" if count == 1 else f"{count} trials"
