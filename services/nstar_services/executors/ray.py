"""Workers as Ray actors. This is the one module that imports Ray, late and after the guards."""

import logging
import os
import secrets
import shutil
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from nstar.errors import InputError, UnavailableError
from nstar.settings import Settings
from nstar.spec import placement
from nstar_services.executors import machine, supplies
from nstar_services.executors.base import Executor, Greeting, Node, Shortfall
from nstar_services.executors.messages import NETWORK_MODULES, JobOrder, JobReport
from nstar_services.executors.output import Piece, Sink
from nstar_services.executors.placeholders import Placeholders, elsewhere_than
from nstar_services.executors.processes import WORKER_VARIABLES
from nstar_services.guards import guard_ray, has_ray_token
from nstar_services.sharing.mounts import host
from nstar_services.threads import SerialThread

_SURVEY_SECONDS = 1.0
_LEAN = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_timeline": "0",
    "RAY_event_stats": "0",
    "RAY_event_log_reporter_enabled": "0",
    "RAY_worker_niceness": "5",  # below the API; at Ray's 15, any other program starves them
}


def _actor_class() -> type:
    """Defined in a function so that it travels by value, and can greet from a node whose nstar
    is another version or missing. It only relays: a process with Ray's threads cannot fork."""

    class NstarWorker:
        def __init__(self, gpus: float, folders: dict[str, str]) -> None:
            for variable, folder in folders.items():
                if Path(folder).is_dir():  # a node's own setting comes first
                    os.environ.setdefault(variable, folder)
            threading.Thread(target=self._exit_when_orphaned, daemon=True).start()
            self._version = self._problem = self._no_cuda = None
            try:
                import nstar

                self._version = nstar.__version__
                from nstar_services.executors.output import Outbox
                from nstar_services.executors.processes import WarmParent
                from nstar_services.executors.receiver import Receiver
                from nstar_services.executors.slots import SlotProcesses

                self._receiver = Receiver()
                # Ray would leave every GPU in sight of a worker that reserves none.
                devices = os.environ.get("CUDA_VISIBLE_DEVICES", "") if gpus else ""
                if gpus and not devices:
                    self._no_cuda = "Ray's GPU is no CUDA device, as on a Mac"
                self._outbox = Outbox()
                self._processes = SlotProcesses(
                    WarmParent(), os.environ, gpus=devices, sink=self._outbox.put
                )
                self._processes.warm_up(NETWORK_MODULES)
            except Exception as error:
                self._problem = f"{type(error).__name__}: {error}"

        def _exit_when_orphaned(self) -> None:
            parent = os.getppid()
            while os.getppid() == parent:
                time.sleep(1)
            os._exit(1)

        def greet(self) -> "Greeting":
            import ray

            return {
                "host": socket.gethostname(),
                "pid": os.getpid(),
                "node": ray.get_runtime_context().get_node_id(),
                "version": self._version,
                "problem": self._problem,
                "gpu_fault": None if self._problem else self._no_cuda or self._processes.gpu_fault,
            }

        def advance(self, order: "JobOrder") -> "JobReport":
            try:
                if not (report := self._processes.advance(order)).unfinished:
                    self._receiver.release([order.token])
                return report
            finally:
                self._outbox.wait_until_delivered()

        def release(self, names: "Collection[str]") -> None:
            self._processes.release(names)
            self._receiver.release(names)

        def output(self) -> "list[Piece]":
            return self._outbox.take()

        def receive(self, method: str, *arguments: Any) -> Any:
            return self._receiver.call(method, *arguments)

    return NstarWorker


class RayWorker:
    def __init__(self, actor: Any, kill: Callable[[Any], None], sink: Sink) -> None:
        self._actor, self._kill = actor, kill
        self._supplier = supplies.Supplier(self._advance, self._receive)
        self._thread: SerialThread | None = None
        self._queued: Future[Any] | None = None
        """The latest call that went through that thread, which no other may overtake."""
        self._sink = sink
        self._listener: threading.Thread | None = None

    def _listen(self) -> None:
        output = self._actor.output.options(concurrency_group="output")
        with suppress(Exception):  # the actor has gone, which its other calls report
            while True:
                for piece in output.remote().future().result():
                    self._sink(piece)

    def greet(self) -> Future[Greeting]:
        return self._actor.greet.remote().future()

    def send(self, order: JobOrder) -> Future[JobReport]:
        # Not sooner, since its node may be refused. And again after a call that failed in passing,
        # since each report waits for its job's output to be taken.
        if not (self._listener and self._listener.is_alive()):
            self._listener = threading.Thread(target=self._listen, daemon=True)
            self._listener.start()
        if (order.request and order.request.needs) or self._supplying():
            return self._in_turn(lambda: self._supplier.advance(order))
        return self._actor.advance.remote(order).future()

    def release(self, names: Collection[str]) -> None:
        def release() -> None:
            self._supplier.release(names)
            self._actor.release.remote(names).future()  # or Ray would log a lost actor's error

        if self._supplying():
            self._in_turn(release)
        else:
            release()

    def _supplying(self) -> bool:
        return bool((self._queued and not self._queued.done()) or self._supplier.deliveries)

    def _in_turn(self, work: Callable[[], Any]) -> Future[Any]:
        self._thread = self._thread or SerialThread("nstar supplier")
        self._queued = self._thread.submit(work)
        return self._queued

    def _advance(self, order: JobOrder) -> JobReport:
        return self._actor.advance.remote(order).future().result()

    def _receive(self, method: str, *arguments: Any) -> Any:
        receive = self._actor.receive.options(concurrency_group="files")  # beside any job
        return receive.remote(method, *arguments).future().result()

    def stop(self) -> None:
        if self._thread:
            self._thread.submit(self._supplier.release)
            self._thread.shutdown()
        self._kill(self._actor)


class RayExecutor(Executor):
    """``on_lost`` is called from another thread if Ray dies, and must end the process.

    A driver cannot join Ray a second time, and calls into a dead Ray block for a minute.
    """

    def __init__(self, settings: Settings, on_lost: Callable[[str], None]) -> None:
        self.address = None if settings.ray_address == "local" else settings.ray_address
        if self.address and "://" in self.address:
            raise InputError(
                f"RAY_ADDRESS is {self.address}, but must be the head's host:port, with nstar "
                "running on one of the cluster's nodes."
            )
        self.can_grow = self.address is not None
        self.outage = "Ray is starting"
        self._settings, self._on_lost = settings, on_lost
        self._closing = threading.Event()
        self._link = settings.home / "ray" / f"session-{os.getpid()}.{host()}"
        self._vital: list[psutil.Process] = []

    def cores_per_gpu(self) -> float | None:
        if self.connected:
            cpus, gpus = sum(n.cpus for n in self.nodes), sum(n.gpus for n in self.nodes)
            return placement.cores_per_gpu(cpus, gpus)
        has_driver = any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg"))
        return None if self.address or has_driver else 0.0

    def connect(self) -> None:
        """Start Ray or join it, on the main thread."""
        if self.address and not self._answers():
            raise UnavailableError(f"Ray at {self.address} does not answer")
        # Given a loopback address, Ray would look for its own by a route to a public server.
        local = not self.address or self.address.startswith(("127.", "localhost:", "[::1]"))
        guard_ray(self._settings, embedded=local)
        import ray

        self._ray, self._placeholders = ray, Placeholders(ray)
        quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        handler = signal.getsignal(signal.SIGTERM)
        try:
            (self._join if self.address else self._start)(quiet)
        finally:
            signal.signal(signal.SIGTERM, handler)  # Ray puts its own in
        threads: dict[str, Any] = {"concurrency_groups": {"output": 1, "files": 4}}
        self._actor: Any = ray.remote(**threads)(_actor_class())
        self._survey()
        self.connected = True
        for watch in (self._watch_nodes, self._watch_head):  # a survey blocks if the head is gone
            threading.Thread(target=watch, daemon=True).start()

    def _join(self, options: dict[str, Any]) -> None:
        try:
            self._ray.init(self.address, **options)
        except (ConnectionError, RuntimeError, self._ray.exceptions.RayError) as error:
            self._ray.shutdown()
            reason = str(error).strip().partition("\n")[0]
            raise UnavailableError(f"cannot join Ray at {self.address}: {reason}") from error

    def _start(self, options: dict[str, Any]) -> None:
        os.environ.update(_LEAN | WORKER_VARIABLES)
        if not has_ray_token():  # or Ray would leave one in the user's HOME
            os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        self._ray.init(
            "local",
            num_cpus=self._settings.workers or machine.workers(),
            num_gpus=None if machine.may_have_cuda() else 0,
            include_dashboard=False,
            object_store_memory=80 * 2**20,
            _memory=machine.memory(),
            _temp_dir=str(_session_folder(self._link)),
            **options,
        )
        children = psutil.Process().children()
        self._vital = [child for child in children if child.name() in ("gcs_server", "raylet")]

    def _answers(self) -> bool:
        try:
            place = urlsplit(f"//{self.address}")
            if place.port:  # "auto" has none
                socket.create_connection((place.hostname, place.port), timeout=5).close()
        except (OSError, ValueError):
            return False
        return True

    def _survey(self) -> None:
        self.nodes = tuple(
            Node(node["NodeID"], *(node["Resources"].get(r, 0) for r in ("CPU", "GPU", "memory")))
            for node in self._ray.nodes()
            if node["Alive"]
        )

    def _watch_nodes(self) -> None:
        while not self._closing.wait(_SURVEY_SECONDS):
            try:
                self._survey()
            except Exception as error:
                self._lose(f"Ray no longer answers: {error}")

    def _watch_head(self) -> None:
        while not self._closing.wait(_SURVEY_SECONDS / 2):
            if not all(map(_alive, self._vital)):
                self._lose("The embedded Ray has died.")
            elif self.address and not self._answers() and not self._answers():
                self._lose(f"Ray at {self.address} no longer answers.")

    def _lose(self, reason: str) -> None:
        if not self._closing.is_set():
            self._on_lost(reason)

    def start_worker(self, gpus: float, avoid: Collection[str]) -> RayWorker:
        options: dict[str, Any] = {"num_cpus": 0 if gpus else 1, "num_gpus": gpus}
        if avoid:
            options["label_selector"] = elsewhere_than(avoid)
        folders = {
            "NSTAR_DATA_DIR": str(self._settings.data_folder),
            "NSTAR_CACHE_DIR": str(self._settings.cache_folder),
        }
        actor = self._actor.options(max_restarts=0, **options).remote(gpus, folders)
        return RayWorker(actor, self._ray.kill, self.on_output)

    def ask_for_nodes(self, lacking: Shortfall) -> None:
        self._placeholders.keep(lacking, frozenset(node.id for node in self.nodes))

    def close(self) -> None:
        """Leave no process behind. Ray itself ends the workers of a driver that has gone."""
        self._closing.set()
        if not self._link.is_symlink():  # no Ray was started
            return
        # An embedded Ray holds nothing worth the seconds that its own shutdown takes.
        family = psutil.Process().children(recursive=True)
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        deadline = time.monotonic() + 3
        while any(map(_alive, family)) and time.monotonic() < deadline:
            time.sleep(0.01)
        _remove_session(self._link)


def _alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _session_folder(own_link: Path) -> Path:
    """A folder for Ray's sockets and logs, linked from the home so that none is left for good."""
    for link in own_link.parent.glob(f"session-*{own_link.suffix}"):  # of this host
        if link == own_link or not psutil.pid_exists(int(link.stem.partition("-")[2])):
            _remove_session(link)
    short = len(tempfile.gettempdir()) < 25  # the path of a socket has room for 43 bytes of it
    folder = Path(tempfile.mkdtemp(prefix="nstar-ray-", dir=None if short else "/tmp"))
    own_link.symlink_to(folder)
    return folder


def _remove_session(link: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(link.readlink(), ignore_errors=True)
        link.unlink()
