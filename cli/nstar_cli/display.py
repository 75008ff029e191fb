"""Results, statuses and plans, drawn for a terminal. Users' text is never read as markup."""

from collections.abc import Iterable, Iterator
from datetime import timedelta

from pydantic import BaseModel, ByteSize
from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from nstar.plans import Plan
from nstar.results import Comparison, Estimate, Results, Threshold
from nstar.status import Status

MOST_COMPARISONS = 15
_CONTROLS = dict.fromkeys([*range(10), *range(11, 32), *range(127, 160)], "?")


def console(*, stderr: bool = False) -> Console:
    terminal = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not terminal.is_terminal:
        terminal.width = max(terminal.width, 120)
    return terminal


def show(record: BaseModel, drawn: RenderableType, *, as_json: bool) -> None:
    if as_json:
        print(record.model_dump_json(indent=2), flush=True)
    else:
        console().print(drawn)


def _text(words: object, style: str = "") -> Text:
    return Text(str(words).translate(_CONTROLS), style=style)


def _table(*headings: str, rows: Iterable[Iterable[object]]) -> Table:
    """Headings that start with ``>`` are aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in headings:
        right = heading.startswith(">")
        table.add_column(heading.lstrip(">"), justify="right" if right else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _size(n: float) -> str:
    return f"{n:.1f}" if n < 10 else f"{n:,.0f}"


def _estimate(estimate: Estimate | None) -> tuple[str, str]:
    if estimate is None:
        return "none", ""
    known = estimate.low is not None and estimate.high is not None
    return f"{estimate.value:.2f}", f"{estimate.low:.2f} to {estimate.high:.2f}" if known else ""


def _threshold(at: Threshold) -> tuple[str, str]:
    if at.censored:
        return f"{'>' if at.censored == 'above' else '<='} {_size(at.n)}", "a bound"
    known = at.low is not None and at.high is not None
    return _size(at.n), f"{_size(at.low or 0)} to {_size(at.high or 0)}" if known else ""


def exponents(results: Results) -> Table:
    def rows() -> Iterator[tuple[object, ...]]:
        for label, arm in results.arms.items():
            ends = dict.fromkeys(arm.thresholds[:1] + arm.thresholds[-1:])
            span = ", ".join(f"{_threshold(at)[0]} at d={at.d}" for at in ends)
            yield label, *_estimate(arm.exponent), arm.law, span

    return _table("Arm", ">Exponent", "95% interval", "Law", "n*", rows=rows())


def results_view(results: Results) -> RenderableType:
    if not results.arms:
        return _text("No trial has finished.")
    thresholds = (
        (label if at is arm.thresholds[0] else "", at.d, *_threshold(at), _norm(at.param_norm))
        for label, arm in results.arms.items()
        for at in arm.thresholds
    )
    aim = (
        f"n* is where the {results.statistic} test error stays at or below {results.target_error:g}"
    )
    parts: list[RenderableType] = [
        _text(f"{aim} ({results.metric_description}).\n"),
        _table("Arm", ">d", ">n*", "95% interval", ">Norm at n*", rows=thresholds),
        "",
        exponents(results),
    ]
    if compared := results.comparisons[:MOST_COMPARISONS]:
        rows = ((*pair.arms, *_estimate(pair.difference), _gains(pair)) for pair in compared)
        headings = ("Arm", "Against", ">Difference of exponents", "95% interval", "Ratio of n*")
        parts += ["", _table(*headings, rows=rows)]
    if (more := len(results.comparisons) - MOST_COMPARISONS) > 0:
        parts.append(_text(f"The other {more} pairs are in --json."))
    priors: dict[str, list[str]] = {}
    for label, arm in results.arms.items():
        for prior in arm.priors:
            priors.setdefault(prior, []).append(label)
        parts += (_text(f"\n{label}: {w.code}: {w.message}", "yellow") for w in arm.warnings)
    parts += (_text(f"\n{', '.join(labels)}: {prior}") for prior, labels in priors.items())
    return Group(*parts)


def _gains(pair: Comparison) -> str:
    signs = {"above": "> ", "below": "< ", None: ""}
    ends = dict.fromkeys(pair.gains[:1] + pair.gains[-1:])
    return ", ".join(f"{signs[at.censored]}{_size(at.value)} at d={at.d}" for at in ends)


def _norm(norm: float | None) -> str:
    return "" if norm is None else f"{norm:.3g}"


def counts(status: Status) -> str:
    trials = status.trials
    words = f"{trials.done:,} trials done ({trials.cached:,} cached)"
    words += f", {trials.failed:,} failed" if trials.failed else ""
    return words + (f", {trials.pending:,} pending" if trials.pending else "")


def faults(status: Status) -> Iterator[str]:
    for fault in status.faults:
        place = ", ".join(filter(None, [fault.arm, f"d={fault.d}" if fault.d else None]))
        heading = f"Failed ({place}): {fault.message}" if place else f"Failed: {fault.message}"
        yield f"{fault.traceback.rstrip()}\n{heading}" if fault.traceback else heading


def status_view(status: Status) -> RenderableType:
    lines = [
        f"{status.id}  {status.name}",
        f"{status.state}, {status.progress:.0%}: {counts(status)}",
        status.waiting_for and f"Waiting: {status.waiting_for}",
        *status.notices,
        *faults(status),
        status.links.report and f"Report: {status.links.report}",
        status.links.mlflow and f"MLflow: {status.links.mlflow}",
    ]
    return _text("\n".join(filter(None, lines)))


def sweeps_view(sweeps: Iterable[Status]) -> RenderableType:
    rows = (
        (
            s.id,
            s.name,
            s.state,
            f"{s.trials.done:,}",
            f"{s.created_at.astimezone():%Y-%m-%d %H:%M}",
            s.waiting_for or "",
        )
        for s in sweeps
    )
    return _table("Id", "Name", "State", ">Trials", "Submitted", "Waiting for", rows=rows)


def duration(seconds: float) -> str:
    return (
        f"{seconds:.0f} s" if seconds < 120 else str(timedelta(seconds=round(min(seconds, 1e12))))
    )


def plan_view(plan: Plan) -> RenderableType:
    rows = (
        (
            label,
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
    table = _table("Arm", ">To run", ">Cached", ">CPU time", ">Peak memory", rows=rows)
    return Group(table, _text(summary), *map(_text, plan.notices))
