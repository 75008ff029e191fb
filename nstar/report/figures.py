"""The figures of a study. Each states its priors, since figures travel without their page."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median

from nstar.estimates import ArmResults, BaseResults, Comparison
from nstar.report import wording
from nstar.report.against_d import ROOMY, Point, PowerLaw, Series, chart
from nstar.report.canvas import Sheet, arm_name, prior_notes, styled
from nstar.report.panels import Line, panels
from nstar.report.study import Study
from nstar.spec.sweep import SweepSpec
from nstar.trials import Trace

MOST_ARMS = 64
SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉", "_")
BOUND_NOTE = "Arrows: the value is only a bound."


def figures(study: Study) -> dict[str, Sheet]:
    """Every figure that has something to show, by the stem of its files."""
    results = study.results
    with styled():
        drawn = {
            "n_star": scaling(results),
            "errors": _errors(results),
            "norms": _norms(results),
            "gains": _gains(study),
            "training": _training(study),
        }
    return {name: figure for name, figure in drawn.items() if figure is not None}


def scaling(results: BaseResults) -> Sheet:
    """n* against d on logarithmic axes, as a Matplotlib figure."""
    series = [
        _arm_series(results, label, place)
        for place, (label, arm) in enumerate(results.arms.items())
        if arm.thresholds and place < MOST_ARMS
    ]
    key = ["Bars and brackets: 95% intervals."] if series else []
    if any(one.fit for one in series):
        key.append("Solid: the fitted power law.")
    if any(one.theory_exponent is not None and one.fit for one in series):
        key.append("Dotted: the slope in theory.")
    if any(point.censored for one in series for point in one.points):
        key.append(BOUND_NOTE)
    if len(results.arms) > MOST_ARMS:
        key.append(f"The first {MOST_ARMS} of {len(results.arms):,} arms.")
    notes = [" ".join(key), *prior_notes(results)]
    if doubts := wording.arms_by_doubt(results):
        each = (f"{doubt} ({wording.some(arms, 4)})" for doubt, arms in doubts.items())
        notes.append(f"Warnings: {'; '.join(each)}.")
    if silent := [label for label, arm in results.arms.items() if not arm.thresholds]:
        notes.append(f"No results: {wording.some(silent)}.")
    quantity = f"samples n* to reach {wording.metric_name(results)} {results.target_error:g}"
    with styled():
        return chart(series, quantity=quantity, notes=notes)


def scaling_svg(results: BaseResults) -> str:
    """The same figure as an ``<svg>`` element, with every label escaped."""
    return scaling(results).svg()


def _arm_series(results: BaseResults, label: str, place: int) -> Series:
    arm = results.arms[label]
    details = [f"slope {wording.estimated(arm.exponent)}" if arm.exponent else "no slope"]
    if arm.theory_exponent is not None:
        details.append(f"theory {arm.theory_exponent:.3g}")
    return Series(
        name=arm_name(results, label),
        place=place,
        points=[Point(t.d, t.n, t.low, t.high, t.censored) for t in arm.thresholds],
        details=details,
        brief=wording.slope(arm.exponent.value) if arm.exponent else "",
        fit=PowerLaw(arm.prefactor, arm.exponent.value) if arm.exponent and arm.prefactor else None,
        theory_exponent=arm.theory_exponent,
    )


def _gains(study: Study) -> Sheet | None:
    results = study.results
    pairs = [pair for pair in results.comparisons if pair.gains]
    series = [
        Series(
            name=" / ".join(arm_name(results, label, 12) for label in pair.arms),
            place=place,
            points=[Point(g.d, g.value, g.low, g.high, g.censored) for g in pair.gains],
            details=[f"slope {wording.estimated(pair.difference)}"] if pair.difference else [],
            guides=_theory_gains(study.spec, pair) if study.spec else {},
        )
        for place, pair in enumerate(pairs[:ROOMY])
    ]
    if not series:
        return None
    key = "Bars: 95% intervals, paired by seed. Slope: the difference of the two exponents."
    if any(point.censored for one in series for point in one.points):
        key += f" {BOUND_NOTE}"
    if any(one.guides for one in series):
        key += " Dotted: the gain in theory."
    if len(pairs) > ROOMY:
        key += f" The first {ROOMY} of {len(pairs)} pairs."
    notes = [key, *prior_notes(results)]
    return chart(series, quantity="gain: one arm's n* over another's", notes=notes, level=1)


def _theory_gains(spec: SweepSpec, pair: Comparison) -> dict[str, dict[int, float]]:
    """Each prediction by d. Either arm of the pair may be the one that knows its gain."""
    guides: dict[str, dict[int, float]] = defaultdict(dict)
    for gain in pair.gains:
        slow, fast = (spec.recipe(label, gain.d) for label in pair.arms)
        if slow.task != fast.task:
            continue
        for name, value in fast.model.theory_gains(gain.d, fast.task, slow.model).items():
            guides[name.translate(SUBSCRIPTS)][gain.d] = value
        for name, value in slow.model.theory_gains(gain.d, slow.task, fast.model).items():
            guides[f"1/{name.translate(SUBSCRIPTS)}"][gain.d] = 1 / value
    return guides


def _errors(results: BaseResults) -> Sheet | None:
    def lines(arm: ArmResults) -> list[Line]:
        return [
            Line(
                d=curve.d,
                x=curve.n,
                y=curve.test_error,
                band=(curve.test_error_q25, curve.test_error_q75),
                star=None if threshold.censored else (threshold.n, results.target_error),
            )
            for curve, threshold in zip(arm.curves, arm.thresholds, strict=True)
        ]

    key = f"Lines: the {results.statistic} over seeds. Bands: quartiles. Dashed: the target."
    return panels(
        {label: lines(arm) for label, arm in results.arms.items()},
        _titles(results),
        across="training samples n",
        quantity=wording.metric_name(results),
        notes=[f"{key} Rings: n*.", *prior_notes(results)],
        level=results.target_error,
    )


def _norms(results: BaseResults) -> Sheet | None:
    def lines(arm: ArmResults) -> list[Line]:
        return [
            Line(
                d=curve.d,
                x=curve.n,
                y=curve.param_norm,
                star=(at.n, at.param_norm) if at.param_norm and not at.censored else None,
            )
            for curve, at in zip(arm.curves, arm.thresholds, strict=True)
        ]

    return panels(
        {label: lines(arm) for label, arm in results.arms.items()},
        _titles(results),
        across="training samples n",
        quantity="parameter norm",
        notes=["Lines: the median over seeds. Rings: n*.", *prior_notes(results)],
    )


def _training(study: Study) -> Sheet | None:
    results = study.results
    lines: dict[str, dict[int, Line]] = {label: {} for label in results.arms}
    for cell, traces in sorted(study.traces.items()):
        if cell.arm in lines and cell.effort == 1 and (losses := _median_losses(traces)):
            lines[cell.arm][cell.x] = Line(d=cell.x, x=list(losses), y=list(losses.values()))
    return panels(
        {label: list(own.values()) for label, own in lines.items()},
        _titles(results),
        across="training step",
        quantity="training loss",
        notes=["Lines: the median over seeds, at the n nearest to n*.", *prior_notes(results)],
    )


def _median_losses(traces: Sequence[Trace]) -> Mapping[int, float]:
    """Traces differ in length where some nets stop early."""
    losses = defaultdict(list)
    for trace in traces:
        for step, loss in zip(trace.steps, trace.loss, strict=True):
            losses[max(step, 1)].append(loss)
    return {step: median(losses[step]) for step in sorted(losses)}


def _titles(results: BaseResults) -> dict[str, str]:
    return {label: arm_name(results, label, 20) for label in results.arms}
