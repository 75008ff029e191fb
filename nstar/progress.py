"""Follows a sweep: a live bar and table in a terminal or a notebook, plain lines elsewhere."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from nstar.errors import UnavailableError
from nstar.report import text
from nstar.results import Results
from nstar.status import Status

SECONDS_BETWEEN_FRAMES, SECONDS_BETWEEN_TABLES, SECONDS_BETWEEN_LINES = 0.2, 2, 10
SECONDS_TO_FAIL = 10

Draw = Callable[[float, str, RenderableType], None]
"""Takes the share that is done, a line of counts, and the exponents so far."""


def follow(
    statuses: Iterable[Status], results: Callable[[], Results], *, raises: bool = False
) -> Status:
    """Show each status on stderr, and return the last. Each cause of a fault is shown once.

    A caller that ``raises`` shows the faults of a failed sweep itself. So while no trial is done,
    they wait a little, to see whether it fails.
    """
    console = text.console(stderr=True)
    live = console.is_jupyter or console.is_interactive
    between_frames = SECONDS_BETWEEN_FRAMES if live else SECONDS_BETWEEN_LINES
    started = time.monotonic()
    next_frame, next_table = started + between_frames, started + SECONDS_BETWEEN_TABLES
    table: RenderableType = ""
    told: set[object] = set()
    faultless = started
    with (_in_notebook if console.is_jupyter else _in_terminal)(console) as draw:
        for status in statuses:
            now = time.monotonic()
            faultless = faultless if status.faults else now
            held = raises and not status.trials.done and now < faultless + SECONDS_TO_FAIL
            new = [fault for fault in status.faults if not (held or fault.cause in told)]
            told.update(fault.cause for fault in new)
            remarks = (*text.uncompiled(status.engines), *status.notices, *text.printed(status))
            for news in (*remarks, *text.faults(new)):
                if news not in told:
                    told.add(news)
                    console.print(news, style="yellow", soft_wrap=True)
            if live and now > next_table and status.trials.done and not status.ended:
                with suppress(UnavailableError):
                    table = text.exponents(results())
                # The analysis must not take the machine from the workers.
                next_table = now + max(SECONDS_BETWEEN_TABLES, 30 * (time.monotonic() - now))
            line = _line(status, now - started)
            if now > next_frame:
                next_frame = now + between_frames
                draw(status.progress, line, table)
    console.print(f"Sweep {status.id} {status.state}: {line}", soft_wrap=True)
    return status


def show_results(results: Results, *, in_full: bool) -> None:
    """Put the results where the progress was, or just their summary and the warnings' names."""
    codes = dict.fromkeys(w.code for arm in results.arms.values() for w in arm.warnings)
    warnings = Text(f"Warnings: {', '.join(codes)}. Print the results to read them.", "yellow")
    brief: list[RenderableType] = [*text.summary(results), *([warnings] if codes else [])]
    view = text.results_view(results, with_faults=False) if in_full else Group(*brief)
    console = text.console(stderr=True)
    if console.is_jupyter:
        import_module("IPython.display").display(_bundle(view), raw=True)
    else:
        console.print(view)


def _line(status: Status, seconds: float) -> str:
    line = f"{text.counts(status)}, {text.duration(seconds)}"
    line += f", {left}" if (left := text.time_left(status)) else ""
    reason = "it is paused" if status.state == "paused" else status.waiting_for
    return f"{line}. Waiting: {reason}" if reason else line


@contextmanager
def _in_terminal(console: Console) -> Iterator[Draw]:
    def draw(done: float, line: str, table: RenderableType) -> None:
        if not console.is_interactive:
            console.print(f"{done:4.0%} {line}", soft_wrap=True)
            return
        row = Table.grid(padding=(0, 1))
        row.add_row(ProgressBar(total=1, completed=done, width=24), f"{done:4.0%}", Text(line))
        live.update(Group(row, table), refresh=True)

    with Live(
        console=console,
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as live:
        yield draw


@contextmanager
def _in_notebook(console: Console) -> Iterator[Draw]:
    """One output that is updated in place, which needs no widgets."""

    def draw(done: float, line: str, table: RenderableType) -> None:
        bundle = _bundle(Group(Text(f"{done:.0%} {line}"), table))
        bundle["text/html"] = f'<progress value="{done:.3f}"></progress>{bundle["text/html"]}'
        output.update(bundle, raw=True)

    output = import_module("IPython.display").display({"text/plain": ""}, raw=True, display_id=True)
    try:
        yield draw
    finally:
        output.update({"text/plain": ""}, raw=True)


def _bundle(view: Group) -> dict[str, str]:
    return {"text/plain": text.as_text(view), "text/html": text.as_html(view)}
