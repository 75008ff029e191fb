"""What users' code has changed in its process: settings, libraries, variables and threads.

A library is looked at only if something else has imported it. One look takes well under 1 ms.
"""

import locale
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import is_
from typing import Any, NamedTuple

from nstar.plugins.faults import SOURCE_FILES

_LIBRARIES = (
    *("builtins", "math", "random", "time", "numpy", "numpy.linalg", "numpy.random"),
    *("torch", "torch.nn", "torch.nn.functional", "torch.nn.init", "torch.optim"),
)


class Trace(NamedTuple):
    deed: str
    """To follow "The code of arm 'a'"."""
    patterns: tuple[str, ...]
    """How the line that did it may look, the likeliest first."""
    certain: bool = False
    """Otherwise a library may have done it, and it counts only if there is such a line."""


class _Setting(NamedTuple):
    name: str
    library: str
    read: Callable[[Any], object]
    pattern: str
    default: object = None
    """For a library that users' code may be the first to import."""


_SETTINGS = (
    _Setting(
        "torch's default dtype",
        "torch",
        lambda torch: str(torch.get_default_dtype()),
        "set_default_dtype|set_default_tensor_type",
        "torch.float32",
    ),
    _Setting(
        "torch's grad mode",
        "torch",
        lambda torch: torch.is_grad_enabled(),
        "set_grad_enabled",
        True,
    ),
    _Setting(
        "torch's matmul precision",
        "torch",
        lambda torch: torch.get_float32_matmul_precision(),
        "set_float32_matmul_precision|allow_tf32",
        "highest",
    ),
    _Setting(
        "torch's use of deterministic algorithms",
        "torch",
        lambda torch: torch.are_deterministic_algorithms_enabled(),
        "use_deterministic_algorithms|set_deterministic_debug_mode",
        False,
    ),
    _Setting("NumPy's handling of errors", "numpy", lambda numpy: numpy.geterr(), "seterr"),
    _Setting("the working folder", "os", lambda _: os.getcwd(), "chdir"),  # noqa: PTH109
    _Setting("the locale", "locale", lambda _: locale.setlocale(locale.LC_ALL), "setlocale"),
    _Setting("the recursion limit", "sys", lambda _: sys.getrecursionlimit(), "setrecursionlimit"),
)

_settings: dict[str, object] = {}
_libraries: dict[str, dict[str, object]] = {}
_environment: dict[str, str] = {}


def take_stock() -> None:
    """To be called before any users' code has run."""
    _settings.update((setting.name, value) for setting, value in _readings())
    _libraries.update((n, dict(vars(sys.modules[n]))) for n in _LIBRARIES if n in sys.modules)
    _environment.update(os.environ)


def _readings() -> Iterator[tuple[_Setting, object]]:
    for setting in _SETTINGS:
        if library := sys.modules.get(setting.library):
            with suppress(Exception):  # the code may have broken anything
                yield setting, setting.read(library)


def patched(*libraries: str) -> list[tuple[str, str]]:
    """The libraries' attributes that have been replaced since `take_stock`."""
    found = []
    for name in filter(sys.modules.__contains__, libraries if _libraries else ()):
        now = vars(sys.modules[name]).copy()
        if name not in _libraries:
            _libraries[name] = {k: None if _is_users(v) else v for k, v in now.items()}
        was = _libraries[name]
        if len(now) < len(was) or not all(map(is_, was.values(), now.values())):
            found += [(name, k) for k, v in was.items() if now.get(k) is not v and k[:1] != "_"]
    return found


def _is_users(value: object) -> bool:
    return type(value) is type(_is_users) and value.__code__.co_filename in SOURCE_FILES


def traces() -> Iterator[Trace]:
    """What differs from the stock."""
    for setting, value in _readings():
        if value != _settings.get(setting.name, setting.default):
            certain = setting.library in ("torch", "numpy")
            yield Trace(f"changes {setting.name}", (setting.pattern,), certain)
    for library, name in patched(*_LIBRARIES):
        word = re.escape(name)
        patterns = rf"\.{word}\s*=(?!=)", rf"(setattr|patch).*\b{word}[\"']"
        yield Trace(f"replaces {library}.{name}", patterns)
    for name in sorted({name for name, _ in _environment.items() ^ os.environ.items()}):
        word = re.escape(name)
        patterns = rf"environ\[.{word}.\]\s*\+?=(?!=)", rf"(environ\.[psu]|del ).*\b{word}\b"
        yield Trace(f"changes the environment variable {name}", patterns)
    if threading.active_count() > 1:
        yield Trace("leaves a thread running", (r"\b(Thread|Timer)\(",))
