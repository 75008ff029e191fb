"""What nstar asks of MLflow. `configure` comes before any import of it."""

import logging
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from nstar.errors import NstarError
from nstar_services.guards import guard_mlflow
from nstar_services.tracking import embedded
from nstar_services.tracking.location import Location

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment

PROXY = "mlflow-artifacts:/"
"""Artifacts under this prefix are served by whichever MLflow server runs on the store."""
_UPLOAD_PAUSES = (0, 0.5, 2)


class MlflowError(NstarError):
    """A call to MLflow failed. The message is the innermost error's, which is the readable one."""


class RefusedError(MlflowError):
    """MLflow is up, and will not let us use this experiment however often we ask."""


class UploadError(RefusedError):
    """The experiment's artifacts belong in a place that this host cannot write to."""


@dataclass(frozen=True, kw_only=True)
class StoredExperiment:
    id: str
    deleted: bool
    tags: Mapping[str, str]
    artifact_location: str


class Point(NamedTuple):
    key: str
    step: int
    value: float
    timestamp: int


@dataclass(frozen=True, kw_only=True)
class StoredRun:
    id: str
    status: str
    deleted: bool
    tags: Mapping[str, str]
    metric_keys: tuple[str, ...]
    param_keys: tuple[str, ...]
    artifact_uri: str


def configure() -> None:
    """MLflow reads these settings as it is imported."""
    guard_mlflow()
    # A retry of `create_run` whose reply was lost would double the run. The exporter retries
    # by itself, and looks first.
    os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
    os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
    os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")


class Backend:
    """The few operations that the exporter needs, on a server or straight on a store."""

    def __init__(self, location: Location) -> None:
        configure()
        self._location = location

    @cached_property
    def _client(self) -> "MlflowClient":
        # A database that is down raises here, and is tried again on the next call.
        from mlflow import MlflowClient

        logging.getLogger("alembic").setLevel(logging.WARNING)
        if self._location.embedded:
            embedded.prepare(self._location)
            embedded.steer_connections(self._location, durable=False)
        return MlflowClient(self._location.uri)

    def connect(self) -> None:
        """Load and open the store ahead of the first call. A server is not contacted."""
        _ = self._client

    def sync(self) -> None:
        if self._location.embedded:
            embedded.sync(self._location)

    def ping(self) -> None:
        """Raise unless the store answers. `/health` would say yes to a host that is refused."""
        self._client.search_experiments(max_results=1)

    def experiment(self, name: str) -> StoredExperiment | None:
        found = self._client.get_experiment_by_name(name)
        return None if found is None else _stored_experiment(found)

    def create_experiment(self, name: str, tags: Mapping[str, str]) -> StoredExperiment:
        from mlflow import MlflowException

        kind = {"mlflow.experimentKind": "custom_model_development"}  # not the GenAI view
        try:
            made = self._client.create_experiment(name, self._artifact_location(), {**kind, **tags})
        except MlflowException as error:
            # The name of something that is hidden from us, or a path whose folder is missing.
            unusable = error.error_code in ("RESOURCE_ALREADY_EXISTS", "RESOURCE_DOES_NOT_EXIST")
            if unusable and self.experiment(name) is None:
                raise RefusedError from error
            raise
        return _stored_experiment(self._client.get_experiment(made))

    def databricks_user(self) -> str:
        return self._databricks_user

    @cached_property
    def _databricks_user(self) -> str:
        """With the credentials that MLflow itself uses."""
        from mlflow.utils.databricks_utils import get_databricks_host_creds
        from mlflow.utils.rest_utils import http_request_safe

        credentials = get_databricks_host_creds(self._location.uri)
        reply = http_request_safe(credentials, "/api/2.0/preview/scim/v2/Me", "GET")
        return reply.json()["userName"]

    def _artifact_location(self) -> str | None:
        if self._location.embedded:
            return f"{PROXY}nstar"
        # MLflow's default for a bare database is `mlruns` in the working directory.
        bare_database = not self._location.remote and "sql" in urlsplit(self._location.uri).scheme
        return self._location.artifacts.as_uri() if bare_database else None

    def restore_empty(self, experiment: str) -> None:
        """A deleted experiment keeps its name, so it must return; what it held stays deleted."""
        self._client.restore_experiment(experiment)
        for run in self.runs(experiment):
            if not run.deleted:
                self.delete(run.id)

    def runs(self, experiment: str, tag: tuple[str, str] | None = None) -> list[StoredRun]:
        """The experiment's runs with that tag, deleted or not. The tag's value holds no quote."""
        from mlflow.entities import ViewType

        query, token = f"tags.`{tag[0]}` = '{tag[1]}'" if tag else "", None
        runs: list[StoredRun] = []
        while True:
            page = self._client.search_runs([experiment], query, ViewType.ALL, page_token=token)
            runs += map(_stored, page)
            if not (token := page.token):
                return runs

    def create(
        self, experiment: str, name: str, tags: Mapping[str, str], started: int
    ) -> StoredRun:
        return _stored(self._client.create_run(experiment, started, dict(tags), name))

    def log(
        self,
        run: str,
        *,
        points: Sequence[Point] = (),
        params: Mapping[str, str] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        metrics = [Metric(p.key, p.value, p.timestamp, p.step) for p in points]
        pairs = [Param(*item) for item in (params or {}).items()]
        marks = [RunTag(*item) for item in (tags or {}).items()]
        # The client splits these into batches that a server accepts.
        self._client.log_batch(run, metrics, pairs, marks, synchronous=True)

    def history(self, run: str, key: str) -> list[Point]:
        metrics = self._client.get_metric_history(run, key)
        return [Point(key, m.step, m.value, m.timestamp) for m in metrics]

    def upload(self, run: StoredRun, files: Mapping[str, bytes]) -> None:
        if not self._location.remote and run.artifact_uri.startswith(PROXY):
            _write(self._location.artifacts / run.artifact_uri.removeprefix(PROXY), files)
            return None
        with tempfile.TemporaryDirectory(prefix="nstar-artifacts-") as folder:
            _write(Path(folder), files)
            if run.artifact_uri.startswith(PROXY) or not self._location.remote:
                return self._client.log_artifacts(run.id, folder)
            for pause in _UPLOAD_PAUSES:  # a store of the experiment's own, such as a bucket
                time.sleep(pause)
                try:
                    return self._client.log_artifacts(run.id, folder)
                except Exception as error:
                    fault = error
            self.ping()  # or it is the server that has failed
            raise UploadError from fault

    def set_status(self, run: str, status: str, ended: int | None) -> None:
        if ended is None:
            self._client.update_run(run, status)
        else:
            self._client.set_terminated(run, status, ended)

    def remove_tag(self, run: str, key: str) -> None:
        self._client.delete_tag(run, key)

    def delete(self, run: str) -> None:
        self._client.delete_run(run)

    def restore(self, run: str) -> None:
        self._client.restore_run(run)


def _stored_experiment(experiment: "Experiment") -> StoredExperiment:
    return StoredExperiment(
        id=experiment.experiment_id,
        deleted=experiment.lifecycle_stage == "deleted",
        tags=experiment.tags,
        artifact_location=experiment.artifact_location,
    )


def _stored(run: Any) -> StoredRun:
    return StoredRun(
        id=run.info.run_id,
        status=run.info.status,
        deleted=run.info.lifecycle_stage == "deleted",
        tags=run.data.tags,
        metric_keys=tuple(run.data.metrics),
        param_keys=tuple(run.data.params),
        artifact_uri=run.info.artifact_uri,
    )


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            (folder / name).write_bytes(content)
        except OSError:
            (folder / name).unlink(missing_ok=True)  # a part would only keep the disk full
            raise
