"""A user's code as workers get it: a file's source with the modules beside it, or a pickle."""

import ast
import hashlib
import json
import os
import re
import site
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from importlib.machinery import PathFinder
from importlib.util import decode_source, find_spec, resolve_name
from pathlib import Path

from pydantic import BaseModel

from nstar.plugins.faults import PluginError

MOST_BYTES = 4 * 2**20
NEVER_SENT = sys.stdlib_module_names | {
    *("nstar", "nstar_api", "nstar_cli", "nstar_papers", "nstar_services", "nstar_workers"),
    *("numpy", "pydantic", "sklearn", "torch"),
}


class Module(BaseModel, frozen=True):
    path: str
    """Where it was read. Tracebacks and ``__file__`` say this on every node."""
    source: str

    @property
    def is_package(self) -> bool:
        return Path(self.path).name == "__init__.py"


class Bundle(BaseModel, frozen=True):
    entry: str
    """The module whose import registers the models and tasks."""
    modules: dict[str, Module]

    @property
    def path(self) -> str:
        return self.modules[self.entry].path

    @cached_property
    def sha256(self) -> str:
        """Of the code alone: neither the folder nor the line endings change it."""
        sources = {name: module.source for name, module in self.modules.items()}
        content = json.dumps([self.entry, sources], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()

    def __hash__(self) -> int:
        return hash(self.sha256)


class Pickled(BaseModel, frozen=True, ser_json_bytes="base64", val_json_bytes="base64"):
    """Definitions from a script or a notebook, with all that they reach."""

    sha256: str
    python: str
    """Bytecode runs only on the version that made it."""
    data: bytes
    lines: dict[str, dict[int, str]]
    """Its source, by file and line, for tracebacks."""


def pair_hash(hashes: Iterable[str | None]) -> str:
    """The hash of a model and a loss that are pickled together, from their own in either order."""
    return hashlib.sha256(" ".join(sorted(map(str, hashes))).encode()).hexdigest()


def is_file_name(source: str) -> bool:
    return source.endswith(".py") or not all(part.isidentifier() for part in source.split("."))


def gather(source: str) -> Bundle:
    """Read a plug-in without running any of it.

    It is given as a file, a package's folder, a module's name, or ``folder/:module``.
    """
    folder, _, module = source.rpartition(f"{os.sep}:")
    if is_file_name(module):
        path = Path(source).expanduser().absolute()
        path = path / "__init__.py" if path.is_dir() else path
        if not path.is_file():
            raise PluginError(f"there is no plug-in file {path}")
        if path.name != "__init__.py":
            # A name of its own, so that a plug-in called random.py or workers.py shadows nothing.
            entry = "nstar_plugin_" + re.sub(r"\W", "_", path.stem)
            return _gathered(entry, path, path.parent)
        return _gathered(path.parent.name, path, path.parent.parent)
    root = root_of(module) if module == source else Path(folder or os.sep)
    if root is None or (found := _file_of(module, root)) is None:
        raise PluginError(
            f"there is no plug-in module {module!r}: install it, or give the path of its file"
        )
    return _gathered(module, found, root)


def root_of(module: str) -> Path | None:
    """The folder from which a module is imported. The working directory comes first."""
    top = module.partition(".")[0]
    if top in NEVER_SENT:
        return None
    if _file_of(module, Path.cwd()):
        return Path.cwd()
    if (spec := PathFinder.find_spec(top) or find_spec(top)) is None:
        return None
    places = spec.submodule_search_locations or [spec.origin or ""]
    return next((Path(p).parent for p in places if _file_of(module, Path(p).parent)), None)


def _gathered(entry: str, path: Path, root: Path) -> Bundle:
    # Beside an installed package lie all the others, which are not the plug-in's to send.
    installed = str(root) in (*site.getsitepackages(), site.getusersitepackages())
    modules: dict[str, Module] = {}
    waiting, size = [(entry, path)], 0
    while waiting:
        name, path = waiting.pop()
        if name in modules:
            continue
        if (size := size + (path.stat().st_size if path.exists() else 0)) > MOST_BYTES:
            raise PluginError(f"{path} brings the plug-in's code above {MOST_BYTES // 2**20} MiB")
        modules[name] = module = Module(path=str(path), source=_read_source(path))
        if parent := name.rpartition(".")[0]:
            waiting.append((parent, root.joinpath(*parent.split("."), "__init__.py")))
        for imported in _imports(name, module):
            top = imported.partition(".")[0]
            own = top == entry.partition(".")[0] or not (installed or top in NEVER_SENT)
            if own and (found := _file_of(imported, root)):
                waiting.append((imported, found))
    return Bundle(entry=entry, modules=dict(sorted(modules.items())))


def _read_source(path: Path) -> str:
    """Empty for a missing file, such as the ``__init__.py`` that a namespace package lacks."""
    try:
        return decode_source(path.read_bytes())
    except FileNotFoundError:
        return ""
    except (OSError, SyntaxError, UnicodeError) as error:
        raise PluginError(f"cannot read {path} as Python source: {error}") from None


def _file_of(module: str, root: Path) -> Path | None:
    base = root.joinpath(*module.split("."))
    return next((p for p in (base / "__init__.py", Path(f"{base}.py")) if p.is_file()), None)


def _imports(name: str, module: Module) -> Iterator[str]:
    """Every name in an import statement that may be a module, inside functions too."""
    try:
        tree = ast.parse(module.source)
    except (SyntaxError, ValueError):
        return  # importing it will say what is wrong
    package = name if module.is_package else name.rpartition(".")[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= package.count(".") + bool(package):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
