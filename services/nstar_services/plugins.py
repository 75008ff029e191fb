"""Plug-ins in the store: their descriptions for the API, and their code for the workers.

Code is kept by its hash, so a sweep runs to its end on the version that it was submitted with.
"""

import logging
import socket
import threading
import time
from contextlib import suppress
from functools import cache, lru_cache, partial

from pydantic import BaseModel

from nstar.plugins.bundles import Bundle, Pickled, gather, pair_hash
from nstar.plugins.doubts import names_in_doubt
from nstar.plugins.faults import PluginError
from nstar.plugins.loading import absolute, describe_apart, sources
from nstar.plugins.local import manifest_here
from nstar.plugins.manifest import PluginManifest
from nstar.plugins.reads import digest
from nstar.plugins.registry import Role, built_in
from nstar.settings import Settings
from nstar.spec.kinds import Offer
from nstar.spec.recipe import Recipe
from nstar_services.store import Store

POLL_SECONDS, START_SECONDS = 0.5, 10
RELOAD_SECONDS = 30
"""How long a submission waits for an edited plug-in to be read again."""

log = logging.getLogger(__name__)


class _Watched(BaseModel):
    """The files that a dispatcher last read, and their hashes."""

    host: str = ""
    files: dict[str, str] = {}
    withdrawn: bool = False
    """A service has started since, so the offer may be an earlier one's."""
    sources: list[str] = []
    """The plug-ins of that dispatcher, or of that service."""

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
    """What a spec may name. After a start or an edit, this waits for the dispatcher to read it."""
    deadline = time.monotonic() + RELOAD_SECONDS
    while _watched(store).outdated():
        if time.monotonic() > deadline:
            return _unread(store)
        time.sleep(POLL_SECONDS / 5)
    return _unread(store, found.fault) if (found := _published(store)).fault else found


def offer(store: Store) -> Offer:
    """For one spec. It waits only if it may name a plug-in."""
    current = cache(partial(on_offer, store))
    unread = cache(lambda: _unread(store) if _watched(store).outdated() else None)

    def for_kind(role: Role, kind: str) -> PluginManifest:
        if (so_far := unread()) and kind in built_in(role) and kind not in so_far.in_doubt:
            return so_far
        return current()

    return for_kind


def _unread(store: Store, fault: str | None = None) -> PluginManifest:
    """What is known of plug-ins that have not been imported as they now are."""
    earlier = {entry.kind for entry in _published(store).descriptions}
    return PluginManifest(
        fault=fault or "No dispatcher has read the plug-ins as they now are",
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
        self._watched = _Watched()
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
                # An API that has started, or a command that took this service for dead, clears it.
                unread = not (self._watched.host and _watched(self._store).host)
                if unread or self._watched.edited():
                    self._reload()
            except Exception:
                log.exception("Could not publish the plug-ins; trying again")
            self._offered.set()
            self._stopping.wait(POLL_SECONDS)

    def _reload(self) -> None:
        # Hashed first, so that an edit made during the import is seen as another.
        paths = set(self._watched.files)
        for source in self._sources:
            with suppress(PluginError):
                paths |= {module.path for module in gather(source).modules.values()}
        files = {path: digest(path) for path in paths}
        watched = _Watched(host=socket.gethostname(), files=files, sources=self._sources)
        try:
            bundles = tuple(map(gather, self._sources))
            manifest = describe_apart(bundles)
            watched.files |= manifest.read
            for bundle in bundles:
                _store_code(self._store, bundle)
        except PluginError as error:
            log.error("%s", error)
            manifest = PluginManifest(fault=f"The plug-ins did not load: {error}")
        self._store.publish("plugins", manifest.model_dump_json())
        self._store.publish("plugins/watched", watched.model_dump_json())
        self._watched = watched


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
