"""The one module that talks to Ray. Ray is imported when it is first needed, after the guards."""

import logging
import os
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import psutil

from nstar.errors import InputError, NstarError, UnavailableError
from nstar.settings import Settings
from nstar_services.dispatcher.actor import ONE_THREAD, actor_class
from nstar_services.guards import guard_ray

Actor = Any
Ticket = Any
"""Stands for a reply that is on its way."""

_SURVEY_SECONDS = 1.0
_LEAN = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_timeline": "0",
    "RAY_event_stats": "0",
    "RAY_event_log_reporter_enabled": "0",
    "RAY_worker_niceness": "5",  # below the API; at Ray's 15, any other program starves them
}
# An embedded Ray has no use for these, and `ray.init` has no option to leave them out: the
# dashboard's head, the autoscaler's monitor, the relay of workers' logs, and the modules of the
# node's agent. A Ray that names them otherwise starts them, and is only heavier.
_UNUSED = (
    "ray._private.node.Node.start_api_server",
    "ray._private.node.Node.start_monitor",
    "ray._private.node.Node.start_log_monitor",
    "ray._private.utils.get_dashboard_dependency_error",
)


class WorkerLostError(NstarError):
    """A worker's process, or its node, is gone."""


@dataclass(frozen=True)
class Node:
    id: str
    cpus: float
    gpus: float
    memory: float


class Cluster:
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
        self.nodes: tuple[Node, ...] = ()
        self.connected = False
        self.outage = "Ray is starting"
        """Why it is not connected."""
        self._settings, self._on_lost = settings, on_lost
        self._closing = threading.Event()
        self._folder: Path | None = None
        self._vital: list[psutil.Process] = []

    def gpus(self) -> float | None:
        """How many there are, or None if only a running Ray can say."""
        if self.connected:
            return sum(node.gpus for node in self.nodes)
        has_driver = any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg"))
        return None if self.address or has_driver else 0.0

    def connect(self) -> None:
        """Start Ray or join it, on the main thread. Ray replaces the handler of SIGTERM."""
        if self.address and not self._answers():
            raise UnavailableError(f"Ray at {self.address} does not answer")
        # Given a loopback address, Ray would look for its own by a route to a public server.
        local = not self.address or self.address.startswith(("127.", "localhost:", "[::1]"))
        guard_ray(self._settings, embedded=local)
        import ray

        quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        if self.address:
            try:
                ray.init(self.address, **quiet)
            except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
                ray.shutdown()
                reason = str(error).strip().partition("\n")[0]
                raise UnavailableError(f"cannot join Ray at {self.address}: {reason}") from error
        else:
            self._start(quiet)
        self._ray = ray
        self._actor: Any = ray.remote(actor_class(lambda: ray.get_runtime_context().get_node_id()))
        self._survey()
        self.connected = True
        threading.Thread(target=self._watch, name="survey", daemon=True).start()

    def _start(self, options: dict[str, Any]) -> None:
        import ray

        os.environ.update(_LEAN | ONE_THREAD)
        self._folder = _session_folder(self._settings.home / "ray")
        with ExitStack() as stack:
            for name in _UNUSED:
                with suppress(AttributeError, ImportError):
                    stack.enter_context(patch(name))
            ray.init(
                "local",
                num_cpus=self._settings.workers,
                include_dashboard=False,
                object_store_memory=80 * 2**20,
                _temp_dir=str(self._folder),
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

    def _watch(self) -> None:
        # Apart from the survey, which blocks when the head is gone.
        threading.Thread(target=self._watch_head, name="head", daemon=True).start()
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

    def start_worker(self, gpus: float, avoid: Collection[str]) -> tuple[Actor, Ticket]:
        """A worker on any node but those to avoid, and the ticket for its greeting."""
        options: dict[str, Any] = {"num_cpus": 0 if gpus else 1, "num_gpus": gpus}
        if avoid:
            options["label_selector"] = {"ray.io/node-id": f"!in({','.join(sorted(avoid))})"}
        folders = {
            "NSTAR_DATA_DIR": str(self._settings.data_folder),
            "NSTAR_CACHE_DIR": str(self._settings.cache_folder),
        }
        actor = self._actor.options(max_restarts=0, **options).remote(gpus, folders)
        return actor, self.greet(actor)

    def greet(self, actor: Actor) -> Ticket:
        return actor.greet.remote()

    def send(self, actor: Actor, request: bytes) -> Ticket:
        return actor.answer.remote(request)

    def ready(self, tickets: Sequence[Ticket], seconds: float) -> list[Ticket]:
        """The tickets that have their replies, as soon as there is one."""
        if not tickets:
            time.sleep(seconds)
            return []
        ready, waiting = self._ray.wait(list(tickets), timeout=seconds)
        if ready and waiting:
            ready += self._ray.wait(waiting, num_returns=len(waiting), timeout=0)[0]
        return ready

    def fetch(self, ticket: Ticket) -> Any:
        try:
            return self._ray.get(ticket)
        except self._ray.exceptions.RayError as error:
            short = isinstance(error, self._ray.exceptions.OutOfMemoryError)
            raise WorkerLostError("its node ran out of memory" if short else str(error)) from error

    def stop_worker(self, actor: Actor) -> None:
        self._ray.kill(actor)

    def close(self) -> None:
        """Leave no process behind. Ray itself ends the workers of a driver that has gone."""
        self._closing.set()
        if self._folder is None:
            return
        # An embedded Ray holds nothing worth the seconds that its own shutdown takes.
        family = psutil.Process().children(recursive=True)
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        deadline = time.monotonic() + 3
        while any(map(_alive, family)) and time.monotonic() < deadline:
            time.sleep(0.01)
        _remove_session(self._settings.home / "ray" / f"session-{os.getpid()}")


def _alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _session_folder(home: Path) -> Path:
    """A folder for Ray's sockets and logs, linked from the home so that none is left for good."""
    for link in home.glob("session-*"):
        pid = int(link.name.partition("-")[2])
        if pid == os.getpid() or not psutil.pid_exists(pid):
            _remove_session(link)
    short = len(tempfile.gettempdir()) < 25  # the path of a socket has room for 43 bytes of it
    folder = Path(tempfile.mkdtemp(prefix="nstar-ray-", dir=None if short else "/tmp"))
    (home / f"session-{os.getpid()}").symlink_to(folder)
    return folder


def _remove_session(link: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(link.readlink(), ignore_errors=True)
        link.unlink()
