"""Imports each of a service's plug-ins apart, so that one that hangs or fails spares the others."""

import logging
import threading
import time
from collections.abc import Collection, Iterable
from contextlib import suppress

from nstar.plugins.bundles import Bundle, gather
from nstar.plugins.doubts import names_in_doubt
from nstar.plugins.faults import PluginError
from nstar.plugins.loading import describe_apart
from nstar.plugins.manifest import PluginEntry, PluginManifest
from nstar.plugins.reads import digest
from nstar.plugins.registry import Role

log = logging.getLogger(__name__)


class Import:
    """Of one plug-in as it is now, on a thread of its own. ``earlier`` is the one it replaces."""

    def __init__(self, source: str, earlier: "Import | None") -> None:
        self.source, self.started, self.ended = source, time.time(), threading.Event()
        self.bundle: Bundle | None = None
        self._thwarted = False
        self.manifest = PluginManifest(fault=f"The plug-in {source} is still being imported")
        self.former_kinds = {entry.kind for entry in earlier.entries} if earlier else set[str]()
        # Hashed first, so that an edit made during the import is seen as another.
        paths = set(earlier.files if earlier else ())
        with suppress(PluginError):
            paths |= {module.path for module in gather(source).modules.values()}
        self.files: dict[str, str] = {path: digest(path) for path in paths}
        threading.Thread(target=self._run, name="plug-in", daemon=True).start()

    def _run(self) -> None:
        try:
            manifest = describe_apart((bundle := gather(self.source),))
            self.bundle, self.files, self.manifest = bundle, self.files | manifest.read, manifest
        except PluginError as error:
            log.error("%s", error)
            self.manifest = PluginManifest(fault=f"A plug-in did not load: {error}")
        except Exception:  # as on a full disk
            log.exception("Could not import %s; trying again", self.source)
            self._thwarted = True
        finally:
            self.ended.set()

    @property
    def entries(self) -> tuple[PluginEntry, ...]:
        return self.manifest.descriptions

    def stale(self) -> bool:
        """Whether another import could give something else."""
        return self._thwarted or any(digest(path) != was for path, was in self.files.items())


def combined(imports: Collection[Import]) -> PluginManifest:
    """What they offer so far. A name that two of them define is neither's."""
    manifests = {each: each.manifest for each in imports}
    lacking = [each for each, manifest in manifests.items() if manifest.fault]
    entries, twice = _by_name(e for found in manifests.values() for e in found.descriptions)
    faults = [*(found.fault for found in manifests.values() if found.fault), *twice.values()]
    return PluginManifest(
        descriptions=tuple(entry for name, entry in entries.items() if name not in twice),
        fault="\n".join(faults) or None,
        in_doubt=names_in_doubt(each.source for each in lacking).union(
            (kind for _, kind in twice), *(each.former_kinds for each in lacking)
        ),
    )


def _by_name(
    entries: Iterable[PluginEntry],
) -> tuple[dict[tuple[Role, str], PluginEntry], dict[tuple[Role, str], str]]:
    """The first of each name, and a message for each name that is defined twice."""
    firsts: dict[tuple[Role, str], PluginEntry] = {}
    twice: dict[tuple[Role, str], str] = {}
    for entry in entries:
        first = firsts.setdefault(name := (entry.role, entry.kind), entry)
        # One plug-in may import another, which then registers the same lines again.
        if first.place != entry.place and first.ref.sha256 != entry.ref.sha256:
            where = f"\n  {first.place}\n  {entry.place}"
            twice[name] = f"{entry.role} {entry.kind!r} is registered twice:{where}"
    return firsts, twice
