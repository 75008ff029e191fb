"""Calling the definition behind a section of a spec, be it a built-in or a user's."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

from nstar.plugins.annotations import signature_of
from nstar.plugins.faults import PluginError, blamed
from nstar.plugins.importing import registered
from nstar.plugins.registry import built_in
from nstar.plugins.signatures import arguments
from nstar.spec.base import KindSection
from nstar.spec.kinds import FromParameters, Plugged, section_parameter


class Definition:
    """The function or class behind a model, task or loss that is resolved at d."""

    def __init__(self, section: KindSection, d: int) -> None:
        self.d, self._section = d, section
        if isinstance(section, Plugged):
            self._registration = registered(section.role, section.kind, section.plugin.sha256)
        else:
            self._registration = built_in(section.role)[section.kind]
        self._parameters = signature_of(self._registration.definition).parameters

    @cached_property
    def function(self) -> partial[Any]:
        """The definition itself, bound to d and to the spec's fields. Nothing is blamed on it."""
        bound: dict[str, Any] = {"d": self.d} if "d" in self._parameters else {}
        if isinstance(self._section, FromParameters):
            bound |= arguments(self._registration, self._section.arguments)
        elif declared := section_parameter(self._registration):
            bound[declared[0]] = self._section
        return partial(self._registration.definition, **bound)

    def __call__(self, **supplied: Any) -> Any:
        """Values that the definition does not take are left out. A loss takes both, in order."""
        with self.blamed():
            if self._section.role == "loss":
                return self.function(supplied["predicted"], supplied["y"])
            return self.function(**{k: v for k, v in supplied.items() if self.takes(k)})

    def takes(self, name: str) -> bool:
        """Whether nstar is to supply that parameter. A field of the same name is the spec's."""
        return name in self._parameters and (name == "d" or name not in self.function.keywords)

    def blamed(self) -> AbstractContextManager[None]:
        """Whatever is raised within is put down to the user's code, if this is a user's."""
        return blamed(*self._blame) if isinstance(self._section, Plugged) else nullcontext()

    def fault(self, message: str, place: str | None = None) -> PluginError:
        subject, own_place = self._blame
        return PluginError(f"{subject} {message}", f"  {place or own_place}")

    @cached_property
    def _blame(self) -> tuple[str, str]:
        return f"{self._registration} at d={self.d}", self._registration.place
