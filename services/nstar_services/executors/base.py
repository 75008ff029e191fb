"""What the dispatcher needs of an executor."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypedDict

from nstar_services.executors.messages import JobOrder, JobReport
from nstar_services.executors.output import Sink


@dataclass(frozen=True)
class Node:
    id: str
    cpus: float
    gpus: float
    memory: float


class Shortfall(NamedTuple):
    """What the waiting work could use beyond the nodes that there are."""

    cpus: int = 0
    gpus: int = 0


class Greeting(TypedDict):
    """A plain mapping, since it may come from a node that has another nstar, or none."""

    host: str
    pid: int
    node: str
    version: str | None
    problem: str | None
    """Why it cannot run jobs."""
    gpu_fault: str | None
    """Why the GPU that it has reserved is of no use."""


class WorkerHandle(Protocol):
    """One CPU or share of a GPU. It answers in order, and a future that raises means it is lost."""

    def greet(self) -> Future[Greeting]: ...

    def send(self, order: JobOrder) -> Future[JobReport]: ...

    def release(self, names: Collection[str]) -> None:
        """End the unfinished jobs with these tokens, and the idle processes of these owners."""

    def stop(self) -> None:
        """End its processes now, with all that they started."""


class Executor(ABC):
    nodes: tuple[Node, ...] = ()
    connected = False
    outage = "the workers are starting"
    """Why it is not connected."""
    can_grow = False
    """Whether nodes may join, so that work which fits none is worth keeping."""
    on_output: Sink
    """Set before any worker starts. It gets what a request prints, from any thread, and has all of
    it before the reply is given."""

    @abstractmethod
    def cores_per_gpu(self) -> float | None:
        """0 if there is no GPU, or None if that is unknown until it connects."""

    @abstractmethod
    def connect(self) -> None:
        """Called once there is work. After ``UnavailableError``, it is called again."""

    @abstractmethod
    def start_worker(self, gpus: float, avoid: Collection[str]) -> WorkerHandle | None:
        """A worker on any node but those to avoid. None if there is no room for it yet."""

    def ask_for_nodes(self, lacking: Shortfall) -> None:
        """Where nodes may join. It stands until the next call."""
        raise NotImplementedError

    @abstractmethod
    def close(self) -> None:
        """End every worker."""
