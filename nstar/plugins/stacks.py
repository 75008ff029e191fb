"""Where a process is in users' code, when it cannot raise: it has crashed, or does not return.

The process writes its stack in faulthandler's format, and another picks the users' lines from it.
"""

import faulthandler
import os
import re
import signal
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import NamedTuple

from nstar.plugins.bundles import Bundle, Pickled
from nstar.plugins.faults import MOST_FRAMES
from nstar.plugins.pickling import is_users

ASK, INSIST = signal.SIGURG, signal.SIGWINCH
"""Both are ignored by default. Python answers the first between two instructions. The second is
answered even from compiled code, but is safe only while Python's frames stand still."""
CRASHES = frozenset({signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT, signal.SIGFPE})
FATAL = "Fatal Python error"

_HEADING = re.compile(r"^(.*)\(most recent call first\):$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_OURS = re.compile(r'File "(.*/nstar)(?:_workers|_services|/plugins)/')
"""Where nstar's packages lie on the machine that wrote a stack."""


class Line(NamedTuple):
    path: str
    number: int
    text: str = ""
    function: str = ""

    @property
    def place(self) -> str:
        return f'File "{self.path}", line {self.number}'

    def __str__(self) -> str:
        return f"{self.place}: {self.text[:200]}" if self.text else self.place


def write_stacks_to(descriptor: int) -> None:
    """On a crash and on request, here and in every fork."""
    faulthandler.enable(descriptor)
    faulthandler.register(INSIST, descriptor, all_threads=False)
    signal.signal(ASK, partial(_write_stack, descriptor))
    signal.siginterrupt(ASK, False)


def _write_stack(descriptor: int, _: int, frame: FrameType | None) -> None:
    # It opens no file and calls no library, since the code may be under observation.
    with suppress(OSError, RecursionError, MemoryError):
        lines = ["Stack (most recent call first):\n"]
        while frame and len(lines) <= 100:
            code = frame.f_code
            lines.append(f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}\n')
            frame = frame.f_back
        os.write(descriptor, _escaped("".join(lines)).encode())


def _escaped(text: str) -> str:
    return text.encode("ascii", "backslashreplace").decode()


def ending(code: int) -> str:
    """A process's exit code in words, to follow its name."""
    if code >= 0:
        return f"exited with code {code}"
    with suppress(ValueError):
        return f"got {signal.Signals(-code).name} ({signal.strsignal(-code)})"
    return f"got signal {-code}"


class Source:
    """The text of some users' code, by file and line."""

    def __init__(self, code: Iterable[Bundle | Pickled]) -> None:
        self._files: dict[str, Mapping[int, str]] = {}
        for part in code:
            if isinstance(part, Bundle):
                for module in part.modules.values():
                    self._files[module.path] = dict(enumerate(module.source.split("\n"), 1))
            else:
                for path, lines in part.lines.items():
                    self._files[path] = {**self._files.get(path, {}), **lines}

    def find(self, *patterns: str) -> Line | None:
        """The first line of code that the first possible pattern matches."""
        for pattern in map(re.compile, patterns):
            for path, lines in self._files.items():
                for number in sorted(lines):
                    text = lines[number].strip()
                    if not text.startswith("#") and pattern.search(text[:500]):
                        return Line(path, number, text)
        return None

    def definition(self, role: str, kind: str) -> Line | None:
        name = f"[\"']{re.escape(kind)}[\"']"
        return self.find(rf"\b{role}\(\s*{name}", name)

    def frames(self, stacks: str) -> list[Line]:
        """The users' lines in the latest stack that has any, the innermost last.

        Of a crash's threads, the one that crashed comes first.
        """
        paths = {_escaped(path): path for path in self._files}
        ours = tuple({found + end for found in _OURS.findall(stacks) for end in "/_"})
        parts = _HEADING.split(stacks)
        threads = list(zip(parts[1::2], parts[2::2], strict=True))[::-1]
        for _, stack in sorted(threads, key=lambda thread: not thread[0].startswith("Current")):
            own = []
            for file, number, function in _FRAME.findall(stack):
                if file in paths or (is_users("", file) and not file.startswith(ours)):
                    path = paths.get(file, file)
                    text = self._files.get(path, {}).get(int(number), "").strip()
                    own.append(Line(path, int(number), text, function))
            if own:
                return own[:MOST_FRAMES][::-1]
        return []

    def traceback(self, stacks: str) -> str | None:
        lines = [
            f"  {line.place}, in {line.function}\n    {line.text[:200]}".rstrip()
            for line in self.frames(stacks)
        ]
        return "\n".join(["Traceback (most recent call last):", *lines]) if lines else None
