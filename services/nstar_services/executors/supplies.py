"""Brings the contents that a request needs to its worker, from the dispatcher's machine.

All of it runs on a thread of that worker's, so the dispatcher's loop never waits for a file.
"""

import math
import pickle
import socket
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from nstar.data import files
from nstar.errors import NstarError
from nstar.settings import load_settings
from nstar_services.executors.file_cache import Draft, FileCache
from nstar_services.executors.messages import JobOrder, JobReport, WorkerReply, WorkerRequest
from nstar_services.executors.processes import WorkerLostError

Paths = dict[str, Path]
Remote = Callable[..., Any]
"""Calls the method of that name on the `Receiver` of a worker's node, and waits for the result."""


class SupplyError(NstarError):
    """A content cannot be had. That fails the request, and the worker lives on."""


class Holds(dict[str, ExitStack]):
    """What unfinished jobs keep in place, by token."""

    def release(self, tokens: Collection[str]) -> None:
        for token in self.keys() & tokens:
            self.pop(token).close()


class Supplier:
    """For one worker. Without ``call`` it is on this machine, and reads contents where they lie.

    A worker on another node is sent only what that node can neither see nor has cached.
    """

    def __init__(
        self, advance: Callable[[JobOrder], JobReport], call: Remote | None = None
    ) -> None:
        self._advance, self._call = advance, call
        self.holds = Holds()

    def advance(self, order: JobOrder) -> JobReport:
        with self.holds.pop(order.token, ExitStack()) as stack:
            if request := order.request:
                try:
                    paths = _found(request, stack)
                    if self._call:
                        _deliver(request, paths, self._call)
                except SupplyError as error:
                    return JobReport(reply=pickle.dumps(WorkerReply(error=str(error))))
                order = order._replace(request=request.given(paths))
            if (report := self._advance(order)).unfinished:
                self.holds[order.token] = stack.pop_all()
            return report


def answer_here(request: WorkerRequest, advance: Callable[[JobOrder], JobReport]) -> bytes:
    """The pickled reply of a worker on this machine, however long it takes."""
    report = Supplier(advance).advance(JobOrder("", request, math.inf))
    if report.reply is None:
        raise report.lost or WorkerLostError("its process has gone")
    return report.reply


def _found(request: WorkerRequest, stack: ExitStack) -> Paths:
    paths = {}
    for need in request.needs:
        with _blaming(need.label or need.name):
            if path := stack.enter_context(need.source()):
                path.stat()  # or its absence would pass for a fault of the job
                paths[need.name] = path
    return paths


def _deliver(request: WorkerRequest, paths: Paths, call: Remote) -> None:
    """Change the paths to those on the worker's node."""

    def remote(method: str, *arguments: Any) -> Any:
        if isinstance(result := call(method, *arguments), SupplyError):
            raise result
        return result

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
        self.holds = Holds()

    def reported(self, order: JobOrder, report: JobReport) -> None:
        """An unfinished job goes on holding its entries, whatever comes after it."""
        if not report.unfinished:
            self.holds.release([order.token])
        elif order.request:
            self.holds[order.token] = self._held.pop_all()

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
