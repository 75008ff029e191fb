"""What a sweep's workers and plug-ins printed, as text that is safe to show."""

import re
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Protocol

from nstar.errors import UnavailableError
from nstar.status import Reply

POLL_SECONDS = 0.5
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def harmless(text: str) -> str:
    """Without colours, and with whatever else a terminal would act on spelled out."""
    return re.sub(r"[^\t\n -~]", _spelled, re.sub(r"\r\n?", "\n", _COLOUR.sub("", text)))


def _spelled(found: re.Match[str]) -> str:
    return found[0] if found[0].isprintable() else ascii(found[0])[1:-1]


class LogEntry(Reply):
    """Lines that one job printed within a moment, to stdout or stderr."""

    at: datetime
    """By the clock of its host."""
    arm: str
    axis: str
    x: int | float
    host: str
    text: str
    """Control characters, and bytes that are not UTF-8, are spelled out, as in `\\x1b`."""
    after_gap: bool = False
    """Output before it is left out, since the sweep printed more than is kept."""

    def __str__(self) -> str:
        when = f"{self.at.astimezone():%Y-%m-%d %H:%M:%S}"
        label = f"{when} {self.arm} {self.axis}={self.x} {self.host} | "
        gap = ["[Output is left out here: only the start and the end of a long log are kept.]"]
        lines = (label + line for line in harmless(self.text).split("\n"))
        return harmless("\n".join([*gap * self.after_gap, *lines]))


class Logs(Reply):
    items: tuple[LogEntry, ...]
    """Oldest first."""
    next: int
    """Give this as `after` to get only what is new."""
    ended: bool
    """Whether the sweep has ended."""

    def __str__(self) -> str:
        return "\n".join(map(str, self.items))

    __repr__ = __str__

    def __contains__(self, text: str) -> bool:
        return any(text in entry.text for entry in self.items)


class LogSource(Protocol):
    def logs(self, sweep_id: str, *, after: int = 0) -> Logs: ...


def follow(source: LogSource, sweep_id: str, *, patience: float = 60) -> Iterator[LogEntry]:
    """Each entry as it comes, until the sweep ends. Outages under ``patience`` s are ridden out."""
    page, answered = source.logs(sweep_id), time.monotonic()
    yield from page.items
    while not page.ended:
        time.sleep(POLL_SECONDS)
        try:
            page, answered = source.logs(sweep_id, after=page.next), time.monotonic()
        except UnavailableError:
            if time.monotonic() - answered > patience:
                raise
        else:
            yield from page.items
