"""Errors in a plug-in, told in terms of its author's own lines."""

import os
import socket
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import unwrap
from typing import Any

from nstar.errors import InputError

MOST_FRAMES = 8
SOURCE_FILES: set[str] = set()
"""The files that plug-ins have been imported from."""


class PluginError(InputError):
    """A plug-in cannot be loaded, or has failed. Trying again would change nothing."""

    def __init__(self, message: str, traceback: str | None = None) -> None:
        super().__init__(message, traceback)
        self.message = message
        self.traceback = traceback
        """The lines of the user's own code, which say more than nstar's."""

    def __str__(self) -> str:
        return f"{self.message}\n{self.traceback}" if self.traceback else self.message


def function_of(definition: Callable[..., Any]) -> Any:
    """The function that has the definition's parameters: for a class, its ``__init__``."""
    return unwrap(definition.__init__ if isinstance(definition, type) else definition)  # type: ignore[misc]


def place_of(definition: Callable[..., Any]) -> str:
    """Where a function or class is written, as a traceback would say it."""
    if code := getattr(function_of(definition), "__code__", None):
        return f'File "{code.co_filename}", line {code.co_firstlineno}'
    return getattr(definition, "__qualname__", repr(definition))


@contextmanager
def blamed(subject: str, place: str | None = None) -> Iterator[None]:
    """Raise whatever a plug-in's code raises as a :class:`PluginError` about ``subject``.

    ``place`` is shown if the traceback has no line of the plug-in's own.
    """
    try:
        yield
    except (PluginError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise _explained(error, subject, place) from None


def own_lines(error: BaseException) -> str | None:
    """The error's traceback through users' code alone, if it passes through any."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename in SOURCE_FILES][-MOST_FRAMES:]
    lines = "".join(["Traceback (most recent call last):\n", *traceback.format_list(own)])
    return lines.rstrip() if own else None


def _explained(error: BaseException, subject: str, place: str | None) -> PluginError:
    message = f"{subject} raised {type(error).__name__}: {error}"
    if isinstance(error, ModuleNotFoundError):
        message += (
            f". Install {error.name} wherever nstar and its workers run, or put it beside the "
            "plug-in's file and name it in an import statement, so that it is sent along."
        )
    if isinstance(error, FileNotFoundError):
        message += (
            f". The code ran in {os.path.realpath('.')} on {socket.gethostname()}, and the files "
            "that it opens are not sent there. Use a whole path that every node has, or "
            "`ray job submit --working-dir .`, which sends that folder without its hidden files."
        )
    if isinstance(error, SyntaxError):
        fallback = "".join(traceback.format_exception_only(error)[:-1]).rstrip()
    else:
        fallback = f"  {place}" if place else ""
    return PluginError(message, own_lines(error) or fallback or None)
