"""The decorators, and what they have registered in this process."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from nstar.plugins.faults import SOURCE_FILES, PluginError, place_of

Role = Literal["model", "task"]
Definition = TypeVar("Definition", bound=Callable[..., Any])


@dataclass(frozen=True)
class Registration:
    role: Role
    kind: str
    definition: Callable[..., Any]

    @property
    def place(self) -> str:
        return place_of(self.definition)

    def __str__(self) -> str:
        return f"{self.role} {self.kind!r}"

    def fault(self, message: str) -> PluginError:
        return PluginError(f"{self} {message}\n  {self.place}")


REGISTERED: list[Registration] = []


def model(kind: str) -> Callable[[Definition], Definition]:
    """Offer a function or class to specs as ``model: {kind: ...}``.

    It returns a ``torch.nn.Module`` that maps ``(batch, d)`` to ``(batch,)`` or ``(batch, 1)``, or
    a scikit-learn estimator. nstar passes ``d`` and ``outputs`` if it has such parameters. Its
    other parameters become fields of the spec.

    >>> @model("mlp")
    ... def mlp(d: int, width: int = 16) -> "torch.nn.Module": ...
    """
    return _decorator("model", kind)


def task(kind: str) -> Callable[[Definition], Definition]:
    """Offer a function to specs as ``task: {kind: ...}``.

    It takes ``n``, ``d`` and ``rng``, and returns inputs ``(n, d)`` and noise-free targets
    ``(n,)``. ``rng`` draws inputs only: a random teacher comes from a parameter ``target_rng``,
    which is the same on every call for one d and seed. Its other parameters become fields of the
    spec. nstar scales the targets to variance 1 and adds the noise.

    >>> @task("first")
    ... def first(n, d, rng):
    ...     x = rng.standard_normal((n, d))
    ...     return x, x[:, 0]
    """
    return _decorator("task", kind)


def _decorator(role: Role, kind: str) -> Callable[[Definition], Definition]:
    if not isinstance(kind, str) or not re.fullmatch(r"\w[\w.+-]{0,63}", kind):
        raise ValueError(
            f'write @nstar.{role}("name"), with a name of up to 64 letters, digits and "_.+-"'
        )

    def register(definition: Definition) -> Definition:
        REGISTERED.append(Registration(role, kind, definition))
        if code := getattr(definition, "__code__", None):
            SOURCE_FILES.add(code.co_filename)
        return definition

    return register
