"""How many samples does a model need as the input dimension grows?

The names in ``__all__`` are the public library. They load on first use, so that importing
``nstar`` costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from nstar.errors import NstarError, SpecError
    from nstar.spec.sweep import SweepSpec

_HOMES = {
    "NstarError": "nstar.errors",
    "SpecError": "nstar.errors",
    "SweepSpec": "nstar.spec.sweep",
}

__all__ = ["NstarError", "SpecError", "SweepSpec"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nstar' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
