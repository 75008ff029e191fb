"""Follows a sweep on stderr: a live bar and table in a terminal, plain lines elsewhere."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from nstar.errors import UnavailableError
from nstar.report import text
from nstar.results import Results
from nstar.status import Status

SECONDS_BETWEEN_LINES = 10
SECONDS_BETWEEN_TABLES = 2


def follow(statuses: Iterable[Status], results: Callable[[], Results]) -> Status:
    """Show each status, and return the last."""
    terminal = text.console(stderr=True)
    started = time.monotonic()
    next_line, next_table = started + SECONDS_BETWEEN_LINES, started + SECONDS_BETWEEN_TABLES
    table: RenderableType = ""
    told: set[str] = set()
    with Live(console=terminal, transient=True, auto_refresh=False) as live:
        for status in statuses:
            now = time.monotonic()
            for news in (*status.notices, *text.faults(status)):
                if news not in told:
                    told.add(news)
                    terminal.print(news, style="yellow", soft_wrap=True)
            line = _line(status, now - started)
            if terminal.is_terminal:
                if now > next_table and status.trials.done and not status.ended:
                    with suppress(UnavailableError):
                        table = text.exponents(results())
                    # The analysis must not take the machine from the workers.
                    next_table = now + max(SECONDS_BETWEEN_TABLES, 30 * (time.monotonic() - now))
                live.update(Group(_bar(status, line), table), refresh=True)
            elif now > next_line:
                next_line = now + SECONDS_BETWEEN_LINES
                terminal.print(f"{status.progress:4.0%} {line}", soft_wrap=True)
    terminal.print(f"Sweep {status.id} {status.state}: {line}", soft_wrap=True)
    return status


def _line(status: Status, seconds: float) -> str:
    line = f"{text.counts(status)}, {text.duration(seconds)}"
    reason = "it is paused" if status.state == "paused" else status.waiting_for
    return f"{line}. Waiting: {reason}" if reason else line


def _bar(status: Status, line: str) -> Table:
    row = Table.grid(padding=(0, 1))
    bar = ProgressBar(total=1, completed=status.progress, width=24)
    row.add_row(bar, f"{status.progress:4.0%}", Text(line))
    return row
