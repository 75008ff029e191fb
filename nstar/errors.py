"""The exceptions that nstar raises on purpose.

Each message is a sentence fit to show a user. Programs tell errors apart by class, never by text.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar


class NstarError(Exception):
    """The root of them all."""

    http_status: ClassVar[int] = 503
    exit_code: ClassVar[int] = 1


class UnavailableError(NstarError):
    """Something that nstar needs is down, full or taken."""


class DiskFullError(UnavailableError):
    """A disk or a quota is full. The same request can succeed once there is room."""


class UnauthorizedError(UnavailableError):
    """The token is missing or wrong."""

    http_status = 401


class ForbiddenError(UnavailableError):
    """The Host or Origin is foreign, or only its owner or the operator may do that."""

    http_status = 403


class InputError(NstarError, ValueError):
    """The input is at fault."""

    http_status, exit_code = 422, 2


class TooLargeError(InputError):
    """The input is past its size limit."""

    http_status = 413


class NotFoundError(NstarError, LookupError):
    """There is no such sweep or file."""

    http_status, exit_code = 404, 2


class ConflictError(NstarError):
    """The request does not fit what is stored."""

    http_status, exit_code = 409, 2


_REFUSALS = (UnauthorizedError, ForbiddenError, NotFoundError, ConflictError, TooLargeError)
BY_HTTP_STATUS = {kind.http_status: kind for kind in (*_REFUSALS, InputError, UnavailableError)}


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


class DataFileError(SpecError):
    """A file that a spec names cannot be found, or cannot be used."""
