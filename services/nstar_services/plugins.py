"""Plug-ins in the store: their descriptions for the API, and their code for the workers.

Code is kept by its hash, so a sweep runs to its end on the version that it was submitted with.
"""

import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial

from pydantic import BaseModel

from nstar.plugins.bundles import Bundle, Pickled, pair_hash
from nstar.plugins.doubts import names_in_doubt
from nstar.plugins.loading import absolute, sources
from nstar.plugins.local import manifest_here
from nstar.plugins.manifest import PluginManifest
from nstar.plugins.reads import digest
from nstar.plugins.registry import Role, built_in
from nstar.settings import Settings
from nstar.spec.kinds import Offer
from nstar.spec.recipe import Recipe
from nstar_services.plugin_imports import Import, combined
from nstar_services.store import Store

POLL_SECONDS, START_SECONDS = 0.5, 10
RELOAD_SECONDS = 30
"""How long a submission waits for an edited plug-in to be read again."""
PATIENCE_SECONDS = 5.0
"""Plug-ins are imported one at a time, since each may load torch, unless one takes longer."""

log = logging.getLogger(__name__)


class _Watched(BaseModel):
    """The files that a dispatcher last read, and their hashes."""

    host: str = ""
    files: dict[str, str] = {}
    withdrawn: bool = False
    """A service has started since, so the offer may be an earlier one's."""
    sources: list[str] = []
    """The plug-ins of that dispatcher, or of that service."""
    importing_since: float = 0.0
    """When the latest import began, of those that have not ended. 0 if all have."""
    in_doubt: frozenset[str] = frozenset()
    """As in the offer's manifest."""

    def outdated(self) -> bool:
        return self.withdrawn or self.edited()

    def edited(self) -> bool:
        on_this_host = self.host == socket.gethostname()
        return on_this_host and any(digest(path) != was for path, was in self.files.items())


def _published(store: Store) -> PluginManifest:
    return PluginManifest.model_validate_json(store.published("plugins") or "{}")


def withdraw_offer(store: Store, settings: Settings) -> None:
    """For a service that is starting. Whichever dispatcher leads then makes its offer again."""
    if (own := sources(absolute(settings.plugins))) or _published(store) != PluginManifest():
        store.publish("plugins/watched", _Watched(withdrawn=True, sources=own).model_dump_json())


def on_offer(store: Store) -> PluginManifest:
    """What a spec may name. After a start or an edit, this waits for the dispatcher to read it.

    It does not wait for an import that already takes too long.
    """

    def overdue(_: PluginManifest) -> bool:
        watched = _watched(store)
        return not watched.outdated() and time.time() > watched.importing_since + RELOAD_SECONDS

    return _awaited(store, overdue)[0]


def offer(store: Store) -> Offer:
    """For one spec. It waits only for a kind that a plug-in which is being read may define."""
    known: PluginManifest | None = None
    final = False

    def for_kind(role: Role, kind: str) -> PluginManifest:
        nonlocal known, final

        def settles(manifest: PluginManifest) -> bool:
            own = kind in built_in(role) and kind not in manifest.in_doubt
            return own or manifest.find(role, kind) is not None

        if known is None or not (final or settles(known)):
            known, final = _awaited(store, settles)
        return known

    return for_kind


def _awaited(store: Store, enough: Callable[[PluginManifest], bool]) -> tuple[PluginManifest, bool]:
    """The offer once it is whole, enough or late, and whether no more is to be waited for."""
    deadline = time.monotonic() + RELOAD_SECONDS
    while True:
        watched = _watched(store)
        if outdated := watched.outdated():
            found = _unread(store)
        else:
            found = _published(store).model_copy(update={"in_doubt": watched.in_doubt})
        final = not (outdated or watched.importing_since) or time.monotonic() > deadline
        if final or enough(found):
            return found, final
        time.sleep(POLL_SECONDS / 5)


def _unread(store: Store) -> PluginManifest:
    """What is known of plug-ins that have not been imported as they now are."""
    earlier = {entry.kind for entry in _published(store).descriptions}
    return PluginManifest(
        fault="No dispatcher has read the plug-ins as they now are",
        in_doubt=names_in_doubt(_watched(store).sources) | earlier,
    )


def publish_here(store: Store, settings: Settings, *, served: bool = False) -> PluginManifest:
    """What a spec that this process submits may name. Raises :class:`PluginError`.

    That is what the process has defined, the plug-ins in the settings, and those of a live service,
    whose own offer stays as it is. A definition is hashed and stored when a spec that names it is
    first validated against the manifest, so the store must still be open then.
    """
    if _watched(store).host and not store.has_dispatcher():
        # Nothing watches what an earlier service offered, so it may be out of date.
        store.publish("plugins/watched", "{}")
    starting = _unread(store) if served and _watched(store).withdrawn else None
    shared = on_offer(store) if _watched(store).host else starting
    return manifest_here(settings.plugins, publish=partial(_store_code, store), shared=shared)


def code_for(store: Store, recipe: Recipe) -> tuple[str, ...]:
    """What a worker needs in order to run the recipe's plug-ins."""
    hashes = [ref.sha256 for ref in recipe.plugins]
    both = [own.plugin.sha256 for own in recipe.users_sections if own.role in ("model", "loss")]
    pair = [pair_hash(both)] if len(both) > 1 else []
    found = []
    for sha256 in dict.fromkeys(hashes + pair):
        # A worker says which code it lacks, as it does for any other fault in a plug-in.
        with suppress(LookupError):
            found.append(_code(store, sha256))
    return tuple(found)


class Watcher:
    """Keeps the store's offer in step with the files of the service's plug-ins."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._sources = sources(absolute(settings.plugins))
        self._imports: dict[str, Import] = {}
        self._published: dict[Import, bool] | None = None
        """The imports that the offer stands for, and whether each had ended."""
        self._stopping, self._offered = threading.Event(), threading.Event()

    def start(self) -> None:
        """Sweeps have their code in the store, and do not wait long for a slow import."""
        threading.Thread(target=self._watch, name="plug-ins", daemon=True).start()
        self._offered.wait(START_SECONDS)

    def stop(self) -> None:
        self._stopping.set()

    def _watch(self) -> None:
        while not self._stopping.is_set():
            try:
                self._follow()
            except Exception:
                log.exception("Could not publish the plug-ins; trying again")
            if all((self._published or {}).values()):
                self._offered.set()
            self._stopping.wait(POLL_SECONDS)

    def _follow(self) -> None:
        # An API that has started, or a command that took this service for dead, clears it.
        cleared = not _watched(self._store).host
        for source in self._sources:
            last = self._imports.get(source)
            if not last or last.stale() or (cleared and last.ended.is_set()):
                self._imports[source] = Import(source, last)
                self._imports[source].ended.wait(PATIENCE_SECONDS)
        ended = {each: each.ended.is_set() for each in self._imports.values()}
        if cleared or ended != self._published:
            self._publish(ended)
            self._published = ended

    def _publish(self, ended: dict[Import, bool]) -> None:
        manifest = combined(ended)
        for bundle in filter(None, (each.bundle for each in ended)):
            _store_code(self._store, bundle)
        watched = _Watched(
            host=socket.gethostname(),
            files={path: was for each in ended for path, was in each.files.items()},
            sources=self._sources,
            importing_since=max((e.started for e in ended if not ended[e]), default=0.0),
            in_doubt=manifest.in_doubt,
        )
        self._store.publish("plugins", manifest.model_dump_json())
        self._store.publish("plugins/watched", watched.model_dump_json())


def _store_code(store: Store, code: Bundle | Pickled) -> None:
    store.publish(f"plugins/{code.sha256}", code.model_dump_json())
    _code.cache_clear()  # the same code may now stand on other lines


@lru_cache(maxsize=16)
def _code(store: Store, sha256: str | None) -> str:
    if (code := store.published(f"plugins/{sha256}")) is None:
        raise LookupError(sha256)
    return code


def _watched(store: Store) -> _Watched:
    return _Watched.model_validate_json(store.published("plugins/watched") or "{}")
