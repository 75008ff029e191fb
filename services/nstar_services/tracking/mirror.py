"""Makes MLflow hold exactly the runs that a sweep should have.

Nothing about MLflow is remembered: each pass finds the runs by their tags and writes what is
missing. So a pass may be cut short at any call, or a reply lost, and the next one completes it.
"""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from nstar_services.tracking.backend import Backend, Point, RefusedError, StoredRun

SWEEP_TAG = "nstar.sweep_id"
ARM_TAG = "nstar.arm"
D_TAG = "nstar.d"
X_TAG = "nstar.x"
"""Only where the axis is not d."""
_PARENT = "mlflow.parentRunId"
_DIGEST = "nstar.digest"
"""Written last. A run whose digest matches is complete, and is left alone."""
_SUPERSEDED = "nstar.superseded"

Place = tuple[str | None, str | None]
"""A run's arm and x, as tagged."""


@dataclass(frozen=True, kw_only=True)
class Run:
    """A run as it should be. Times are in milliseconds."""

    name: str
    status: str
    started: int
    ended: int | None
    tags: Mapping[str, str]
    params: Mapping[str, str] = field(default_factory=dict)
    curves: tuple[Point, ...] = ()
    """Metrics that are read as a whole: each step must hold one value."""
    scalars: tuple[Point, ...] = ()
    """Metrics that are read by their latest value."""
    files: Callable[[], Mapping[str, bytes]] | None = field(default=None, repr=False)
    children: tuple["Run", ...] = field(default=(), repr=False)


def mirror(backend: Backend, experiment: str, sweep: Run) -> str:
    """Write the sweep's run and its descendants, and give its id. It is the last to end."""
    sweep_id = sweep.tags[SWEEP_TAG]
    run_id = _write(backend, experiment, sweep, _survey(backend, experiment, sweep_id))
    if sweep.ended is not None:
        # A request that timed out earlier may have been carried out since.
        _survey(backend, experiment, sweep_id)
    backend.sync()
    return run_id


def live_runs(backend: Backend, experiment: str, sweep_id: str) -> list[StoredRun]:
    runs = backend.runs(experiment, (SWEEP_TAG, sweep_id))
    return [run for run in runs if not run.deleted and _SUPERSEDED not in run.tags]


def withdraw(backend: Backend, experiment: str, sweep_id: str) -> None:
    """Take the sweep's runs out of an experiment, or close them where deleting is not allowed."""
    for run in live_runs(backend, experiment, sweep_id):
        with suppress(RefusedError):
            _discard(backend, run)


def _place(tags: Mapping[str, str]) -> Place:
    return tags.get(ARM_TAG), tags.get(X_TAG, tags.get(D_TAG))


def _survey(backend: Backend, experiment: str, sweep_id: str) -> dict[Place, StoredRun]:
    """The sweep's runs, with deleted ones restored and doubles discarded."""
    found: dict[Place, StoredRun] = {}
    runs = backend.runs(experiment, (SWEEP_TAG, sweep_id))
    for run in sorted(runs, key=lambda run: (run.deleted, _DIGEST not in run.tags, run.id)):
        if _SUPERSEDED in run.tags or _place(run.tags) in found:
            if not run.deleted:
                _discard(backend, run)
            continue
        if run.deleted:
            backend.restore(run.id)
        found[_place(run.tags)] = run
    return found


def _discard(backend: Backend, run: StoredRun) -> None:
    backend.log(run.id, tags={_SUPERSEDED: "true"})
    backend.set_status(run.id, "KILLED", None)
    backend.delete(run.id)


def _write(backend: Backend, experiment: str, run: Run, found: Mapping[Place, StoredRun]) -> str:
    digest = hashlib.sha256(repr(run).encode()).hexdigest()[:16]
    stored = found.get(_place(run.tags))
    current = stored is not None and stored.tags.get(_DIGEST) == digest
    if stored is not None and not current and _holds_outdated(backend, stored, run):
        _discard(backend, stored)  # MLflow cannot take a metric back
        stored = None
    if stored is None:
        stored = backend.create(experiment, run.name, run.tags, run.started)
    if not current:
        # MLflow refuses to change a parameter, and another release might spell one differently.
        params = {key: text for key, text in run.params.items() if key not in stored.param_keys}
        tags = {key: text for key, text in run.tags.items() if stored.tags.get(key) != text}
        backend.log(stored.id, points=run.curves + run.scalars, params=params, tags=tags)
        for key in stored.tags:
            if key.startswith("nstar.") and key not in {*run.tags, _DIGEST}:
                backend.remove_tag(stored.id, key)

    for child in run.children:
        _write(backend, experiment, replace(child, tags={**child.tags, _PARENT: stored.id}), found)

    if not current:
        if run.status == "KILLED":  # whoever pressed Ctrl-C may not wait for the figures
            backend.set_status(stored.id, run.status, run.ended)
        if run.files is not None:
            backend.upload(stored, run.files())
        backend.log(stored.id, tags={_DIGEST: digest})
    if stored.status != run.status or (not current and run.ended is not None):
        backend.set_status(stored.id, run.status, run.ended)
    return stored.id


def _holds_outdated(backend: Backend, stored: StoredRun, run: Run) -> bool:
    """Whether an earlier export left a value that logging this one would not hide.

    A retry changes the values of an ended sweep, and a new release can train an arm again.
    """
    if run.ended is None:
        return False
    wanted = {point[:3] for point in run.curves + run.scalars}
    latest = {point.key: point.timestamp for point in run.scalars}
    return any(
        point[:3] not in wanted and point.timestamp >= latest.get(key, 0)
        for key in stored.metric_keys
        for point in backend.history(stored.id, key)
    )
