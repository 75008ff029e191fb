"""Brings the contents that a request needs to its worker, from the dispatcher's machine.

All of it runs on a thread of that worker's, so the dispatcher's loop never waits for a file.
"""

import pickle
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from nstar.data import files
from nstar.errors import NstarError
from nstar.settings import load_settings
from nstar_services.executors.file_cache import Draft, FileCache
from nstar_services.executors.messages import WorkerReply, WorkerRequest

Paths = dict[str, Path]
Remote = Callable[..., Any]
"""Calls the method of that name on the `Receiver` of a worker's node, and waits for the result."""


class SupplyError(NstarError):
    """A content cannot be had. That fails the request, and the worker lives on."""


def answer_here(request: WorkerRequest, answer: Callable[[WorkerRequest], bytes]) -> bytes:
    """For a worker on this machine, which reads each content where it lies."""
    return _supplied(request, lambda paths: answer(request.given(paths)))


def answer_there(
    request: WorkerRequest, answer: Callable[[WorkerRequest], bytes], call: Remote
) -> bytes:
    """For a worker on any node. It is sent only what its node can neither see nor has cached."""

    def remote(method: str, *arguments: Any) -> Any:
        if isinstance(result := call(method, *arguments), SupplyError):
            raise result
        return result

    def deliver(paths: Paths) -> bytes:
        labels = {need.name: need.label or need.name for need in request.needs}
        known = {need.name: need.sha256 for need in request.needs}
        with _blaming(", ".join(labels.values())[:200]):
            versions = {name: (path, files.version(path.stat())) for name, path in paths.items()}
            unseen = remote("unseen", versions) if paths else []
            digests = {name: known[name] or files.digest(paths[name]) for name in unseen}
            cached = remote("hold", list(digests.values())) if digests else {}
        for name, sha256 in digests.items():
            if not cached[sha256].is_there:
                with _blaming(labels[name]):
                    _send(paths[name], sha256, remote)
            paths[name] = cached[sha256].path
        return answer(request.given(paths))

    return _supplied(request, deliver)


def _supplied(request: WorkerRequest, answer: Callable[[Paths], bytes]) -> bytes:
    try:
        with ExitStack() as stack:
            paths = {}
            for need in request.needs:
                with _blaming(need.label or need.name):
                    if path := stack.enter_context(need.source()):
                        path.stat()  # or its absence would pass for a fault of the job
                        paths[need.name] = path
            return answer(paths)
    except SupplyError as error:
        return pickle.dumps(WorkerReply(error=str(error)))


def _send(path: Path, sha256: str, remote: Remote) -> None:
    try:
        if remote("begin", sha256, files.size(path), path.is_dir()):
            for piece in files.pieces(path):
                remote("write", piece)
            remote("finish")
    finally:
        remote("end")


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, NstarError) as error:
        raise SupplyError(f"Cannot bring {what!r} to a worker: {error}") from None


class Entry(NamedTuple):
    path: Path
    is_there: bool


class Receiver:
    """The node's side, one for each worker. It holds the entries of the latest request."""

    def __init__(self) -> None:
        self._held, self._arrival = ExitStack(), ExitStack()
        self._draft: Draft | None = None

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

    def hold(self, digests: Iterable[str]) -> dict[str, Entry]:
        earlier, self._held = self._held, ExitStack()
        with earlier:
            held = {each: self._held.enter_context(self._cache.held(each)) for each in digests}
        return {sha256: Entry(path, self._cache.has(sha256)) for sha256, path in held.items()}

    def begin(self, sha256: str, size: int, folder: bool) -> bool:
        """Whether to send it. This waits while it arrives for another worker of the node."""
        arrival = self._cache.arrival(sha256, size=size, folder=folder)
        self._draft = self._arrival.enter_context(arrival)
        return self._draft is not None

    def write(self, piece: bytes) -> None:
        assert self._draft
        self._draft.write(piece)

    def finish(self) -> None:
        assert self._draft
        self._draft.finish()

    def end(self) -> None:
        self._arrival.close()
