"""The exceptions that nstar raises on purpose. Each message is a sentence fit to show a user."""

from collections.abc import Iterable
from dataclasses import dataclass


class NstarError(Exception):
    """The root of them all."""


class InputError(NstarError, ValueError):
    """The user's input is at fault: exit code 2, HTTP 422."""


class TooLargeError(InputError):
    """The input is past a stated size limit: exit code 2, HTTP 413."""


class NotFoundError(NstarError, LookupError):
    """There is no such sweep: exit code 2, HTTP 404."""


class ConflictError(NstarError):
    """The request does not fit the sweep's state: exit code 2, HTTP 409."""


class UnavailableError(NstarError):
    """Something that nstar needs is down, full or taken: exit code 1, HTTP 503."""


@dataclass(frozen=True)
class Problem:
    """One fault in a spec. ``path`` is dotted, as in ``arms.cnn.dims[2]``."""

    path: str
    message: str

    def under(self, parent: str) -> "Problem":
        """The same fault, seen from the object that holds ``parent``."""
        joint = "." if parent and self.path and not self.path.startswith("[") else ""
        return Problem(f"{parent}{joint}{self.path}", self.message)

    def __str__(self) -> str:
        return f"{self.path}: {self.message}" if self.path else self.message


class SpecError(InputError):
    """A spec is refused, for every reason in ``problems``."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))
