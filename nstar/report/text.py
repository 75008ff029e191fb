"""Results, statuses and plans, for a terminal or a notebook. Users' text is never markup."""

import io
import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from html import escape

from pydantic import ByteSize
from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from nstar.estimates import AtX, BaseResults, Censoring, Estimate
from nstar.plans import Plan
from nstar.report import wording
from nstar.status import OPERATOR, ArmEngine, Fault, Person, Status
from nstar.uploads import StoredFile

MOST_COMPARISONS = 15
_CONTROLS = dict.fromkeys([*range(10), *range(11, 32), *range(127, 160)], "?")
# Numbers are copied from a terminal into programs, and its locale may be ASCII.
_SIGNS = str.maketrans({"−": "-", "–": "-", "≥": ">=", "≤": "<=", "∞": "inf"})
_SPELT = str.maketrans({"√": "sqrt ", "²": "^2", "³": "^3"})


def console(*, stderr: bool = False) -> Console:
    terminal = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not terminal.is_terminal:
        terminal.width = max(terminal.width, 120)
    return terminal


def as_text(view: RenderableType) -> str:
    page = io.StringIO()
    Console(file=page, width=120, color_system=None, force_jupyter=False).print(view)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def as_html(view: Group) -> str:
    """A view of texts and tables, in the notebook's own style."""
    parts = []
    for part in view.renderables:
        if isinstance(part, Table):
            rows = zip(*([c.header, *c.cells] for c in part.columns), strict=True)
            head, *body = ([escape(str(cell)) for cell in row] for row in rows)
            lines = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in body)
            heading = f"<tr><th>{'</th><th>'.join(head)}</th></tr>"
            parts.append(f"<table><thead>{heading}</thead><tbody>{lines}</tbody></table>")
        elif words := str(part).strip():
            tag = "pre" if "\n" in words else "p"
            parts.append(f"<{tag}>{escape(words)}</{tag}>")
    # Without these classes, Jupyter would read the $ in a label as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _text(words: object, style: str = "") -> Text:
    return Text(str(words).translate(_CONTROLS), style=style)


def _table(*headings: str, rows: Iterable[Iterable[object]]) -> Table:
    """Headings that start with ``>`` are aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in headings:
        right = heading.startswith(">")
        name = _text(heading.removeprefix(">"))
        table.add_column(name, justify="right" if right else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _signs(*numbers: str) -> Iterator[str]:
    return (number.translate(_SIGNS) for number in numbers)


def _spelt(sentence: str) -> str:
    """With its signs spelt out, where the terminal cannot show them."""
    try:
        "√²".encode(getattr(sys.stdout, "encoding", None) or "utf-8")
    except UnicodeError:
        return sentence.translate(_SIGNS).translate(_SPELT)
    return sentence


def _estimate(estimate: Estimate | None) -> Iterator[str]:
    if estimate is None:
        return _signs("none", "")
    return _signs(wording.slope(estimate.value), wording.interval(estimate))


def _ends(results: BaseResults, sizes: Sequence[tuple[AtX, float, Censoring | None]]) -> str:
    return wording.ends(results, sizes).translate(_SIGNS)


def summary(results: BaseResults) -> list[RenderableType]:
    """The exponents; or at one x, where there are none, the learning curves and their rates."""
    if not wording.at_one_x(results):
        return [exponents(results)]
    return [_curves(results), "", _thresholds(results), _text(f"\n{wording.RATE}")]


def _curves(results: BaseResults) -> Table:
    rows = (
        ("" if index else label, *_signs(*row))
        for label, arm in results.arms.items()
        for curve in arm.curves
        for index, row in enumerate(wording.curve_rows(curve))
    )
    return _table("Arm", *(f">{heading}" for heading in wording.curve_headings(results)), rows=rows)


def exponents(results: BaseResults) -> Table:
    rows = (
        (
            label,
            *_estimate(arm.exponent),
            *_signs(wording.law(arm)),
            _ends(results, [(at, at.n, at.censored) for at in arm.thresholds]),
        )
        for label, arm in results.arms.items()
    )
    return _table("Arm", ">Exponent", "95% interval", "Law", "n*", rows=rows)


def _thresholds(results: BaseResults) -> Table:
    chosen = wording.chosen_columns(at for arm in results.arms.values() for at in arm.thresholds)
    normed = any(at.param_norm for arm in results.arms.values() for at in arm.thresholds)
    thresholds = (
        (
            label if at is arm.thresholds[0] else "",
            wording.x_value(at.x),
            *_signs(
                wording.bounded(at.n, at.censored),
                wording.size_interval(at) or "a bound",
                wording.estimated(curve.rate),
                *[wording.size(at.param_norm)] * normed,
                *(wording.CHOSEN[name](at) for name in chosen),
            ),
        )
        for label, arm in results.arms.items()
        for at, curve in zip(arm.thresholds, arm.curves, strict=True)
    )
    return _table(
        "Arm",
        f">{wording.axis_name(results)}",
        ">n*",
        "95% interval",
        "Error's rate in n",
        *[">Norm at n*"] * normed,
        *(f">{name}" for name in chosen),
        rows=thresholds,
    )


def results_view(results: BaseResults, *, with_faults: bool = True) -> Group:
    """Without the faults, for a caller that shows them itself."""
    measured = any(arm.curves for arm in results.arms.values())
    nothing = "No trial has a result." if results.arms else "No trial has finished."
    parts: list[RenderableType] = _measures(results) if measured else [_text(nothing)]
    for label, arm in results.arms.items():
        # Where there is nothing but faults, they say all that the lost trials would.
        told = "lost_trials" if results.faults and not measured else None
        warnings = (w for w in arm.warnings if w.code != told)
        parts += (_text(f"\n{label}: {w.code}: {w.message}", "yellow") for w in warnings)
    for prior, labels in wording.arms_by_prior(results).items() if measured else ():
        parts.append(_text(f"\n{', '.join(labels)}: {prior}"))
    parts += (_text(f"\n{fault}", "red") for fault in faults(results.faults) if with_faults)
    return Group(*parts)


def _measures(results: BaseResults) -> list[RenderableType]:
    one_x = wording.at_one_x(results)
    parts: list[RenderableType] = [_text(f"{wording.definition(results)}\n")]
    parts += summary(results) if one_x else [_thresholds(results), "", *summary(results)]
    if findings := [
        _text(f"{label}: {_spelt(sentence)}")
        for label, arm in results.arms.items()
        for sentence in wording.findings(results, arm)
    ]:
        parts += ["", *findings]
    if compared := results.comparisons[:MOST_COMPARISONS]:
        rows = (
            (
                *pair.arms,
                *(() if one_x else _estimate(pair.difference)),
                _ends(results, [(at, at.value, at.censored) for at in pair.gains]),
            )
            for pair in compared
        )
        difference = () if one_x else (">Difference of exponents", "95% interval")
        parts += ["", _table("Arm", "Against", *difference, "Ratio of n*", rows=rows)]
    if (more := len(results.comparisons) - MOST_COMPARISONS) > 0:
        parts.append(_text(f"The other {more} pairs are in the results' JSON."))
    return parts


def counts(status: Status) -> str:
    trials = status.trials
    words = f"{trials.done:,} trials done ({trials.cached:,} cached)"
    words += f", {trials.failed:,} failed" if trials.failed else ""
    return words + (f", {trials.pending:,} pending" if trials.pending else "")


def time_left(status: Status) -> str:
    """No more exact than it is known. Empty while it is not."""
    if (seconds := status.seconds_left) is None:
        return ""
    units = ((2 * 86400, 86400, "days"), (7200, 3600, "h"), (120, 60, "min"), (0, 1, "s"))
    unit, name = next((unit, name) for least, unit, name in units if seconds >= least)
    count = max(1, seconds / unit)
    return f"about {round(count, int(unit > 1 and count < 10)):,g} {name} left"


def faults(found: Iterable[Fault]) -> Iterator[str]:
    for place, fault in wording.by_cause(found):
        heading = f"Failed ({place}): {fault.message}" if place else f"Failed: {fault.message}"
        lines = (fault.traceback or "").rstrip()
        # A bare place has no heading of its own, and would seem to end the fault before it.
        parts = (lines, heading) if lines.startswith("Traceback") else (heading, lines)
        yield "\n".join(filter(None, parts))


def uncompiled(engines: Iterable[ArmEngine]) -> Iterator[str]:
    """A sentence for each reason, which stays the same as more values of the axis meet it."""
    for each in engines:
        if each.reason:
            yield f"Arm {each.arm!r} trains in torch, uncompiled: {each.reason.rstrip('.')}."
        if each.alone:
            why = "" if each.alone == each.reason else f" {each.alone}"
            yield f"Arm {each.arm!r} trains one net at a time.{why}"


def _engines_by_arm(engines: Sequence[ArmEngine]) -> dict[str, str]:
    """Each arm's engine, with the values of the axis if it has several."""
    words: dict[str, list[str]] = {}
    for each in engines:
        several = sum(other.arm == each.arm for other in engines) > 1
        where = f" at {each.axis}={', '.join(f'{x:g}' for x in each.x)}" if several else ""
        device = " on a GPU" if each.device == "cuda" else ""
        words.setdefault(each.arm, []).append(f"{each.engine}{device}{where}")
    return {arm: " and ".join(parts) for arm, parts in words.items()}


def printed(status: Status) -> list[str]:
    return [f"Its workers have printed output: nstar logs {status.id}"] * status.has_logs


def status_view(status: Status) -> RenderableType:
    engines = "; ".join(map(": ".join, _engines_by_arm(status.engines).items()))
    stage = (status.state, f"{status.progress:.0%}", time_left(status))
    lines = [
        f"{status.id}  {status.name}",
        "" if status.owner == OPERATOR else f"Owner: {status.owner}",
        f"Priority: {status.priority}" if status.priority else "",
        f"{', '.join(filter(None, stage))}: {counts(status)}",
        status.waiting_for and f"Waiting: {status.waiting_for}",
        engines and f"Engines: {engines}",
        *uncompiled(status.engines),
        *status.notices,
        *faults(status.faults),
        *printed(status),
        status.links.report and f"Report: {status.links.report}",
        status.links.mlflow and f"MLflow: {status.links.mlflow}",
    ]
    return _text("\n".join(filter(None, lines)))


def sweeps_view(sweeps: Sequence[Status]) -> RenderableType:
    """Owners, priorities and times left have a column only where there is something to tell."""
    shared, ranked = any(s.owner != OPERATOR for s in sweeps), any(s.priority for s in sweeps)
    left = [time_left(s).removeprefix("about ").removesuffix(" left") for s in sweeps]
    columns: dict[str, Sequence[object] | None] = {
        "Id": [s.id for s in sweeps],
        "Name": [s.name for s in sweeps],
        "Owner": [s.owner for s in sweeps] if shared else None,
        ">Priority": [s.priority for s in sweeps] if ranked else None,
        "State": [s.state for s in sweeps],
        ">Trials": [f"{s.trials.done:,}" for s in sweeps],
        ">Left": left if any(left) else None,
        "Submitted": [f"{s.created_at.astimezone():%Y-%m-%d %H:%M}" for s in sweeps],
        "Waiting for": [s.waiting_for or "" for s in sweeps],
    }
    shown = {heading: cells for heading, cells in columns.items() if cells is not None}
    table = _table(*shown, rows=zip(*shown.values(), strict=True))
    table.columns[0].no_wrap = True  # an id is there to be copied
    return table


def people_view(people: Iterable[Person]) -> RenderableType:
    times = ((person.name, person.created_at, person.revoked_at) for person in people)
    rows = (
        (name, *(f"{at.astimezone():%Y-%m-%d %H:%M}" if at else "" for at in ats))
        for name, *ats in times
    )
    return _table("Name", "Token made", "Revoked", rows=rows)


def duration(seconds: float) -> str:
    return (
        f"{seconds:.0f} s" if seconds < 120 else str(timedelta(seconds=round(min(seconds, 1e12))))
    )


def files_view(files: Iterable[StoredFile]) -> RenderableType:
    def row(file: StoredFile) -> tuple[str, ...]:
        size = ByteSize(file.size).human_readable(separator=" ")
        stored = f"{file.stored_at.astimezone():%Y-%m-%d %H:%M}"
        return file.name + "/" * file.folder, size, file.sha256[:12], stored

    return _table("name", ">size", "sha256", "stored", rows=map(row, files))


def plan_view(plan: Plan) -> RenderableType:
    engines = _engines_by_arm(plan.engines)
    rows = (
        (
            label,
            engines.get(label, "unknown"),
            f"{'' if cost.exact else '~'}{cost.trials.to_run:,}",
            f"{cost.trials.cached:,}",
            duration(cost.cpu_seconds),
            ByteSize(cost.peak_memory_bytes).human_readable(separator=" "),
        )
        for label, cost in plan.arms.items()
    )
    summary = (
        f"\n{'Exactly' if plan.exact else 'About'} {plan.trials.to_run:,} trials to run, and "
        f"{plan.trials.cached:,} cached. About {duration(plan.seconds)} of training on "
        f"{plan.workers} CPU workers."
    )
    table = _table("Arm", "Engine", ">To run", ">Cached", ">CPU time", ">Peak memory", rows=rows)
    return Group(table, _text(summary), *map(_text, [*uncompiled(plan.engines), *plan.notices]))
