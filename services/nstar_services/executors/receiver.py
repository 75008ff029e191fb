"""A node's side of the deliveries to one worker."""

import socket
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from nstar.data import files
from nstar.errors import NstarError
from nstar.settings import load_settings
from nstar_services.executors.file_cache import Draft, FileCache


class SupplyError(NstarError):
    """A content cannot be had. That fails the request, and the worker lives on."""


class Entry(NamedTuple):
    path: Path
    is_there: bool


class Receiver:
    """Calls name their job by its token. Those of different jobs may come at once."""

    def __init__(self) -> None:
        self._holds: dict[str, ExitStack] = {}
        self._arrivals: dict[str, ExitStack] = {}
        self._drafts: dict[str, Draft] = {}

    @cached_property
    def _cache(self) -> FileCache:
        return FileCache(load_settings())

    def call(self, method: str, *arguments: Any) -> Any:
        """A fault is returned, since one that is raised would count as the worker's loss."""
        try:
            return getattr(self, method)(*arguments)
        except (OSError, NstarError) as error:
            return SupplyError(f"on {socket.gethostname()}, {error}")

    def unseen(self, versions: dict[str, tuple[Path, files.Version]]) -> list[str]:
        """The names whose paths on the dispatcher's machine are not the very same files here."""

        def is_seen(path: Path, version: files.Version) -> bool:
            try:
                return files.version(path.stat()) == version
            except OSError:
                return False

        return [name for name, there in versions.items() if not is_seen(*there)]

    def hold(self, token: str, digests: Iterable[str]) -> dict[str, Entry]:
        """Keep these entries of the cache, present or to come, until the job is released."""
        with ExitStack() as stack:
            held = {each: stack.enter_context(self._cache.held(each)) for each in digests}
            self._holds[token] = stack.pop_all()
        return {sha256: Entry(path, self._cache.has(sha256)) for sha256, path in held.items()}

    def release(self, tokens: Iterable[str]) -> None:
        for token in tokens:
            self._holds.pop(token, ExitStack()).close()

    def begin(self, token: str, sha256: str, size: int, folder: bool) -> bool | None:
        """Whether to send it. None while it is arriving for another job on this node."""
        arrival = self._cache.arrival(sha256, size=size, folder=folder, wait=False)
        try:
            draft = self._arrivals.setdefault(token, ExitStack()).enter_context(arrival)
        except TimeoutError:
            return None
        if draft:
            self._drafts[token] = draft
        return bool(draft)

    def write(self, token: str, piece: bytes) -> None:
        self._drafts[token].write(piece)

    def finish(self, token: str) -> None:
        self._drafts[token].finish()

    def end(self, token: str) -> None:
        self._drafts.pop(token, None)
        self._arrivals.pop(token, ExitStack()).close()
