"""Imports bundles from memory, so that a node needs none of their files.

One long-lived worker may serve sweeps that were submitted with different versions of a plug-in.
Each bundle therefore keeps its own modules, and puts them in ``sys.modules`` when it is used.
"""

import linecache
import sys
from collections.abc import Iterable, Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from nstar.plugins.bundles import Bundle
from nstar.plugins.faults import SOURCE_FILES, PluginError, blamed
from nstar.plugins.registry import REGISTERED, Registration, Role


class _Importer(MetaPathFinder, Loader):
    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self._modules: dict[str, ModuleType] = {}
        self._registrations: list[Registration] | None = None

    def registrations(self) -> list[Registration]:
        self._activate()
        if self._registrations is None:
            before = len(REGISTERED)
            try:
                with blamed(f"importing {self.bundle.modules[self.bundle.entry].path}"):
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
            # With no time stamp, linecache never goes to the disk for a newer version.
            lines = module.source.splitlines(keepends=True)
            linecache.cache[module.path] = (len(module.source), None, lines, module.path)
            SOURCE_FILES.add(module.path)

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


def receive(code: Iterable[str]) -> None:
    """Keep bundles, given as JSON, until :func:`registered` asks for them. None of it runs yet."""
    for bundle in code:
        _keep(Bundle.model_validate_json(bundle))


def _keep(bundle: Bundle) -> None:
    known = _IMPORTERS.get(bundle.sha256)
    if known is None or known.bundle.modules != bundle.modules:  # the same code, but moved
        _IMPORTERS[bundle.sha256] = _Importer(bundle)


def registrations(bundle: Bundle) -> list[Registration]:
    """Import a bundle, unless that has been done, and return what it registers."""
    _keep(bundle)
    return _IMPORTERS[bundle.sha256].registrations()


def registered(role: Role, kind: str, sha256: str | None) -> Registration:
    """A definition from the bundle with that hash, or with no hash from an ordinary import."""
    if sha256 is None:
        known = REGISTERED
    else:
        known = _IMPORTERS[sha256].registrations() if sha256 in _IMPORTERS else []
    for registration in reversed(known):
        if (registration.role, registration.kind) == (role, kind):
            return registration
    raise PluginError(
        f"this worker does not have the code of {role} {kind!r}; "
        "name its plug-in in NSTAR_PLUGINS or with --plugin, and submit the sweep again"
    )
