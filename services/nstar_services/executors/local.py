"""Workers as processes on this machine. Nothing here imports Ray, or changes this process."""

import socket
import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from functools import cached_property

from nstar import __version__
from nstar.settings import Settings
from nstar.spec import placement
from nstar_services.executors import machine, supplies
from nstar_services.executors.base import Executor, Greeting, Node
from nstar_services.executors.messages import JobOrder, JobReport
from nstar_services.executors.output import Sink
from nstar_services.executors.processes import WarmParent
from nstar_services.executors.slots import SlotProcesses
from nstar_services.threads import SerialThread


class LocalWorker:
    def __init__(
        self,
        parent: WarmParent,
        environment: Mapping[str, str],
        device: str,
        share: float,
        sink: Sink,
    ) -> None:
        self.device, self.share = device, share
        self._parent = parent
        self._processes = SlotProcesses(parent, environment, gpus=device, sink=sink)
        self._supplier = supplies.Supplier(self._processes.advance)
        self.thread = SerialThread("nstar worker")
        """It lives for as long as any of the worker's processes."""

    def greet(self) -> Future[Greeting]:
        return self.thread.submit(
            lambda: Greeting(
                host=socket.gethostname(),
                pid=self._parent.pid,
                node="local",
                version=__version__,
                problem=None,
                gpu_fault=self._processes.gpu_fault,
            )
        )

    def send(self, order: JobOrder) -> Future[JobReport]:
        return self.thread.submit(lambda: self._supplier.advance(order))

    def release(self, names: Collection[str]) -> None:
        self.thread.submit(lambda: self._processes.release(names))
        self.thread.submit(lambda: self._supplier.release(names))

    def stop(self) -> None:
        self._processes.kill()
        self.thread.submit(self._processes.close)
        self.thread.submit(self._supplier.release)
        self.thread.shutdown()


class LocalExecutor(Executor):
    """The warm parent is the caller's, so that it can serve one executor after another."""

    def __init__(self, settings: Settings, parent: WarmParent) -> None:
        self._settings, self._parent = settings, parent
        self._environment = settings.environment()
        self._workers: list[LocalWorker] = []

    @cached_property
    def _devices(self) -> list[str]:
        return machine.gpus()

    @cached_property
    def _cpus(self) -> int:
        return self._settings.workers or machine.workers()

    def cores_per_gpu(self) -> float:
        return placement.cores_per_gpu(self._cpus, len(self._devices))

    def connect(self) -> None:
        self.nodes = (Node("local", self._cpus, len(self._devices), machine.memory()),)
        self.connected = True

    def start_worker(self, gpus: float, avoid: Collection[str]) -> LocalWorker | None:
        self._workers = [worker for worker in self._workers if worker.thread.is_alive()]
        device = self._fullest_with_room(gpus) if gpus else ""
        if device is None:
            return None
        worker = LocalWorker(self._parent, self._environment, device, gpus, self.on_output)
        self._workers.append(worker)
        return worker

    def _fullest_with_room(self, share: float) -> str | None:
        taken = {d: sum(w.share for w in self._workers if w.device == d) for d in self._devices}
        with_room = (device for device in taken if taken[device] + share <= 1 + 1e-9)
        return max(with_room, key=taken.__getitem__, default=None)

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()
        # One that the warm parent has yet to fork is ended as it starts, and not waited for.
        deadline = time.monotonic() + 1
        for worker in self._workers:
            worker.thread.join(max(0, deadline - time.monotonic()))
