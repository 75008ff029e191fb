"""Health and metrics."""

from collections.abc import Mapping
from functools import partial
from typing import get_args

import prometheus_client as prometheus
from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse

from nstar import __version__
from nstar.status import Component, Reply, SweepState
from nstar_api.inputs import TheStore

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


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(store: TheStore) -> Response:
    """For Prometheus."""
    registry = prometheus.CollectorRegistry()
    prometheus.ProcessCollector(registry=registry)
    gauge = partial(prometheus.Gauge, namespace="nstar", registry=registry)

    def labelled(name: str, about: str, label: str, values: Mapping[str, int]) -> None:
        family = gauge(name, about, [label])
        for key, value in values.items():
            family.labels(key).set(value)

    up = {name: part.up for name, part in store.health().items()}
    labelled("up", "Whether a part of the service is up.", "component", up)
    if up["database"]:
        now = store.figures()
        sweeps = {state: now.sweeps.get(state, 0) for state in get_args(SweepState)}
        busy = sum(worker.sweep_id is not None for worker in now.workers)
        workers = {"busy": busy, "idle": len(now.workers) - busy}
        labelled("sweeps", "Stored sweeps.", "state", sweeps)
        labelled("trials", "Trials of stored sweeps.", "state", now.trials)
        labelled("workers", "Workers that hold a slot.", "state", workers)
        gauge("jobs", "Jobs under a lease.").set(now.jobs)
        gauge("cluster_cpus", "CPUs of the Ray cluster.").set(now.cpus)
        gauge("cluster_gpus", "GPUs of the Ray cluster.").set(now.gpus)
        gauge("mlflow_backlog", "Sweeps yet to export.").set(now.unexported)
    return Response(prometheus.generate_latest(registry), media_type=prometheus.CONTENT_TYPE_LATEST)
