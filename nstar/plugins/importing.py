"""Opens a user's code from memory, so that a node needs none of its files.

An arm's task and model may come from two folders with a module of one name in each. So each bundle
keeps its own modules, and puts them in ``sys.modules`` when it is used.
"""

import linecache
import pickle
import sys
from collections.abc import Iterable, Sequence
from functools import lru_cache
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from pydantic import TypeAdapter

from nstar.plugins.bundles import Bundle, Pickled
from nstar.plugins.faults import SOURCE_FILES, PluginError, blamed
from nstar.plugins.pickling import STAND_INS
from nstar.plugins.registry import REGISTERED, Registration, Role


class _Importer(MetaPathFinder, Loader):
    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self._modules: dict[str, ModuleType] = {}
        self._registrations: list[Registration] | None = None

    def registrations(self) -> list[Registration]:
        """Import the bundle, unless that has been done, and return what it registers."""
        self._activate()
        if self._registrations is None:
            before = len(REGISTERED)
            try:
                with blamed(f"importing {self.bundle.path}"):
                    import_module(self.bundle.entry)
                self._registrations = REGISTERED[before:]
            except PluginError:
                self._modules.clear()
                raise
            finally:
                del REGISTERED[before:]
        return self._registrations

    def _activate(self) -> None:
        sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if finder is not self)]
        for name, module in self.bundle.modules.items():
            if name in self._modules:
                sys.modules[name] = self._modules[name]
            else:
                sys.modules.pop(name, None)
            _show(module.path, module.source.splitlines(keepends=True))

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (module := self.bundle.modules.get(fullname)) is None:
            return None
        spec = ModuleSpec(fullname, self, origin=module.path)
        spec.has_location = True
        if module.is_package:
            spec.submodule_search_locations = [str(Path(module.path).parent)]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        own = self.bundle.modules[module.__name__]
        exec(compile(own.source, own.path, "exec", dont_inherit=True), vars(module))
        self._modules[module.__name__] = module


_IMPORTERS: dict[str, _Importer] = {}
_PICKLES: dict[str, Pickled] = {}
"""Those of the latest recipe."""
_UNPICKLED: list[Registration] = []
_CODE: TypeAdapter[Bundle | Pickled] = TypeAdapter(Bundle | Pickled)
parsed = lru_cache(maxsize=16)(_CODE.validate_json)


def receive(code: Iterable[str]) -> None:
    """Keep a recipe's code, as JSON, until :func:`registered` asks for it. None of it runs yet."""
    parts = [parsed(part) for part in code]
    pickles = {part.sha256: part for part in parts if isinstance(part, Pickled)}
    if pickles and pickles != _PICKLES:
        for held in (_PICKLES, _UNPICKLED, STAND_INS):
            held.clear()
        _PICKLES.update(pickles)
    for part in parts:
        if isinstance(part, Bundle):
            keep(part)


def keep(bundle: Bundle) -> _Importer:
    known = _IMPORTERS.get(bundle.sha256)
    if known is None or known.bundle.modules != bundle.modules:  # the same code, but moved
        _IMPORTERS[bundle.sha256] = _Importer(bundle)
    return _IMPORTERS[bundle.sha256]


def registered(role: Role, kind: str, sha256: str | None) -> Registration:
    """A definition from the code with that hash, or with no hash from this process."""
    known = REGISTERED if sha256 is None else []
    if sha256 in _IMPORTERS:
        known = _IMPORTERS[sha256].registrations()
    elif sha256 in _PICKLES:
        if not _UNPICKLED:
            # All at once, since each sets the globals that they share. The last of a kind counts.
            _UNPICKLED.extend([each for code in _PICKLES.values() for each in _unpickled(code)])
        known = _UNPICKLED
    for registration in reversed(known):
        if (registration.role, registration.kind) == (role, kind):
            return registration
    raise PluginError(
        f"this worker does not have the code of {role} {kind!r}; run the sweep with nstar.run, "
        "or name its plug-in in NSTAR_PLUGINS or with --plugin and submit it again"
    )


def _unpickled(code: Pickled) -> list[Registration]:
    if code.python != sys.implementation.cache_tag:
        raise PluginError(
            f"the code of this sweep was sent from {code.python}, and this worker runs "
            f"{sys.implementation.cache_tag}; run it again from the same version of Python"
        )
    for path, sent in code.lines.items():
        lines = dict(enumerate(linecache.getlines(path) if path in SOURCE_FILES else (), 1)) | sent
        _show(path, [lines.get(number, "\n") for number in range(1, max(lines, default=0) + 1)])
    with blamed("loading the code that nstar.run sent"):
        registrations, imports = pickle.loads(code.data)
    sys.modules.update({name: module for name, module in imports.items() if name != "__main__"})
    return registrations


def _show(path: str, lines: list[str]) -> None:
    """Have tracebacks show these lines, as the user's own."""
    # With no time stamp, linecache never goes to the disk for a newer version.
    linecache.cache[path] = (sum(map(len, lines)), None, lines, path)
    SOURCE_FILES.add(path)
