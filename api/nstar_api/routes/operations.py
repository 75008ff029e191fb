"""Health and metrics."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from nstar import __version__
from nstar.status import Component, Reply, SweepState
from nstar_api.inputs import TheStore
from nstar_services.store import Store

router = APIRouter(tags=["operations"])


class Health(Reply):
    status: str = "ok"
    version: str = __version__


class Readiness(Reply):
    ready: bool
    components: dict[str, Component]
    """`database`, `workers` and `mlflow`."""


@router.get("/healthz")
async def healthz() -> Health:
    """The API is alive. This route needs no token."""
    return Health()


_NOT_READY = {"application/json": {"schema": {"$ref": "#/components/schemas/Readiness"}}}


@router.get("/readyz", responses={503: {"description": "A part is down", "content": _NOT_READY}})
def readyz(response: Response, store: TheStore) -> Readiness:
    """Whether the database, the workers and MLflow are all up, and if not, why."""
    components = store.health()
    ready = all(component.up for component in components.values())
    response.status_code = 200 if ready else 503
    return Readiness(ready=ready, components=components)


def _labelled(name: str, about: str, label: str, values: dict[str, int]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(name, about, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


@dataclass(eq=False)
class _Queue(Collector):
    store: Store

    def collect(self) -> Iterator[GaugeMetricFamily]:
        up = {name: int(part.up) for name, part in self.store.health().items()}
        yield _labelled("nstar_up", "Whether a part of the service is up.", "component", up)
        if not up["database"]:
            return
        now = self.store.figures()
        sweeps = {state: now.sweeps.get(state, 0) for state in get_args(SweepState)}
        busy = sum(worker.sweep_id is not None for worker in now.workers)
        workers = {"busy": busy, "idle": len(now.workers) - busy}
        yield _labelled("nstar_sweeps", "Stored sweeps.", "state", sweeps)
        yield _labelled("nstar_trials", "Trials of stored sweeps.", "state", now.trials)
        yield _labelled("nstar_workers", "Workers that hold a slot.", "state", workers)
        yield GaugeMetricFamily("nstar_jobs", "Jobs under a lease.", now.jobs)
        yield GaugeMetricFamily("nstar_cluster_cpus", "CPUs of the Ray cluster.", now.cpus)
        yield GaugeMetricFamily("nstar_cluster_gpus", "GPUs of the Ray cluster.", now.gpus)
        yield GaugeMetricFamily("nstar_mlflow_backlog", "Sweeps yet to export.", now.unexported)


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(store: TheStore) -> Response:
    """For Prometheus."""
    registry = CollectorRegistry()
    registry.register(_Queue(store))
    ProcessCollector(registry=registry)
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
