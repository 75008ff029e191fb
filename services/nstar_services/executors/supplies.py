"""Brings the contents that a request needs to its worker, from the dispatcher's machine.

Each delivery has a thread. Until it is done its job is reported as unfinished, so the dispatcher's
loop never waits for a file, and the worker is lent to other sweeps as it is beside any long job.
"""

import math
import pickle
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nstar.data import files
from nstar.errors import NstarError
from nstar_services.executors.messages import JobOrder, JobReport, WorkerReply, WorkerRequest
from nstar_services.executors.processes import WorkerLostError
from nstar_services.executors.receiver import SupplyError

Advance = Callable[[JobOrder], JobReport]
Remote = Callable[..., Any]
"""Calls the method of that name on the `Receiver` of a worker's node, and waits for the result."""
POLL_SECONDS = 0.1
"""Between two looks at a content that is arriving for another job."""


class Supplier:
    """For one worker. Without ``call`` it is on this machine, and reads contents where they lie.

    A worker on another node is sent only what that node can neither see nor has cached.
    """

    def __init__(self, advance: Advance, call: Remote | None = None) -> None:
        self._advance, self._call = advance, call
        self.deliveries: dict[str, Delivery] = {}
        """Those of unfinished jobs, by token. They keep the contents in place."""
        self._awaiting: str | None = None
        """The latest job, if it was left waiting for its contents."""

    def advance(self, order: JobOrder) -> JobReport:
        if order.behind and self._awaiting in self.deliveries:
            return JobReport()
        if order.request and order.request.needs:
            self.deliveries[order.token] = Delivery(order.token, order.request, self._call)
        delivery = self.deliveries.get(order.token)
        ready = delivery is None or delivery.wait(order.seconds)
        self._awaiting = None if ready else order.token
        if delivery is None:
            return self._advance(order)
        try:
            report = self._advance(delivery.completed(order)) if ready else JobReport()
        except SupplyError as error:
            report = JobReport(reply=pickle.dumps(WorkerReply(error=str(error))))
        except BaseException:
            self.release([order.token])
            raise
        if report.unfinished:
            return replace(report, ran=report.ran + delivery.waited)
        self.release([order.token])
        return report

    def release(self, tokens: Collection[str] | None = None) -> None:
        """Those jobs, or all, have ended."""
        for token in list(self.deliveries):
            if tokens is None or token in tokens:
                self.deliveries.pop(token).close()


def answer_here(request: WorkerRequest, advance: Advance) -> bytes:
    """The pickled reply of a worker on this machine, however long it takes."""
    report = Supplier(advance).advance(JobOrder("", request, math.inf))
    if report.reply is None:
        raise report.lost or WorkerLostError("its process has gone")
    return report.reply


class Delivery:
    """Of one job's contents. It begins at once."""

    def __init__(self, token: str, request: WorkerRequest, call: Remote | None) -> None:
        self._token, self._request, self._call = token, request, call
        self.waited = 0.0
        """The seconds for which it has kept its worker idle, and been reported as running."""
        self._sources, self._closed = ExitStack(), threading.Event()
        self._paths: Future[dict[str, Path]] = Future()
        self._begun = False
        threading.Thread(target=self._run, name="nstar delivery", daemon=True).start()

    def wait(self, seconds: float) -> bool:
        start = time.monotonic()
        if wait([self._paths], None if math.isinf(seconds) else seconds).done:
            return True
        self.waited += time.monotonic() - start
        return False

    def completed(self, order: JobOrder) -> JobOrder:
        """The order as its worker must get it: the first time, with the request and its paths."""
        if self._begun:
            return order
        self._begun = True
        return order._replace(request=self._request.given(self._paths.result()))

    def close(self) -> None:
        self._closed.set()
        self._paths.add_done_callback(lambda _: self._sources.close())

    def _run(self) -> None:
        try:
            paths = self._found()
            if self._call and paths:
                paths |= self._copies(paths)
        except Exception as error:
            self._paths.set_exception(error)
        else:
            self._paths.set_result(paths)
        if self._call and (self._closed.is_set() or self._paths.exception()):
            with suppress(Exception):  # the worker has gone, and its holds with it
                self._remote("release", [self._token])

    def _found(self) -> dict[str, Path]:
        paths = {}
        for need in self._request.needs:
            with _blaming(need.label or need.name):
                if path := self._sources.enter_context(need.source()):
                    path.stat()  # or its absence would pass for a fault of the job
                    paths[need.name] = path
        return paths

    def _copies(self, paths: dict[str, Path]) -> dict[str, Path]:
        """Where the node has those that it cannot read in place."""
        labels = {need.name: need.label or need.name for need in self._request.needs}
        known = {need.name: need.sha256 for need in self._request.needs}
        with _blaming(", ".join(labels.values())[:200]):
            versions = {name: (path, files.version(path.stat())) for name, path in paths.items()}
            unseen = self._remote("unseen", versions)
            digests = {name: known[name] or files.digest(paths[name]) for name in unseen}
            cached = self._remote("hold", self._token, list(digests.values())) if digests else {}
        for name, sha256 in digests.items():
            if not cached[sha256].is_there:
                with _blaming(labels[name]):
                    self._send(paths[name], sha256)
        return {name: cached[sha256].path for name, sha256 in digests.items()}

    def _send(self, path: Path, sha256: str) -> None:
        about = sha256, files.size(path), path.is_dir()
        try:
            while (wanted := self._remote("begin", self._token, *about)) is None:
                self._go_on(POLL_SECONDS)
            if wanted:
                for piece in files.pieces(path):
                    self._go_on(0)
                    self._remote("write", self._token, piece)
                self._remote("finish", self._token)
        finally:
            self._remote("end", self._token)

    def _go_on(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise SupplyError("its job has ended")

    def _remote(self, method: str, *arguments: Any) -> Any:
        assert self._call
        if isinstance(result := self._call(method, *arguments), SupplyError):
            raise result
        return result


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, NstarError) as error:
        raise SupplyError(f"Cannot bring {what!r} to a worker: {error}") from None
