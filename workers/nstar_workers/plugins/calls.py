"""Calling a plug-in's definition with a spec's fields."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from nstar.plugins.faults import PluginError, blamed
from nstar.plugins.importing import registered
from nstar.plugins.signatures import arguments, supplied
from nstar.spec.plugins import Plugged


class Definition:
    """The function or class behind a section that is resolved at d."""

    def __init__(self, section: Plugged, d: int) -> None:
        self._registration = registered(section.role, section.kind, section.plugin.sha256)
        self._arguments = arguments(self._registration, section.arguments)
        self.d = d

    def __call__(self, **values: Any) -> Any:
        """Values for which the definition has no parameter are left out."""
        passed = supplied(self._registration, d=self.d, **values)
        with self.blamed():
            return self._registration.definition(**passed, **self._arguments)

    def takes(self, name: str) -> bool:
        return bool(supplied(self._registration, **{name: None}))

    def blamed(self) -> AbstractContextManager[None]:
        return blamed(f"{self._registration} at d={self.d}", self._registration.place)

    def fault(self, message: str, place: str | None = None) -> PluginError:
        place = place or self._registration.place
        return PluginError(f"{self._registration} at d={self.d} {message}\n  {place}")


@contextmanager
def global_seed(seed: int) -> Iterator[None]:
    """Seed Python's and NumPy's global generators, which a model may well initialise from."""
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])  # noqa: NPY002
