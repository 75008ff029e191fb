"""From the text of a spec to a queued sweep or a plan, for the API and the commands alike."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from nstar.errors import NotFoundError, SpecError
from nstar.plans import Plan, make_plan
from nstar.plugins.manifest import PluginManifest
from nstar.settings import Settings
from nstar.spec.admission import Admitted, admit
from nstar.spec.sweep import SweepSpec
from nstar_services.plugins import on_offer
from nstar_services.store import Store

DATA_FOLDER = "data folder"
"""Under this name the API publishes its folder, for commands that hand it a sweep."""


def parsed(source: bytes, store: Store, settings: Settings) -> SweepSpec:
    """The spec, checked against the plug-ins on offer without importing any."""
    # Only a spec that may need it waits for an edited plug-in to be read again.
    try:
        spec = SweepSpec.parse(source, settings=settings, plugins=PluginManifest())
    except SpecError as error:
        if not any(problem.path.endswith(".kind") for problem in error.problems):
            raise
        spec = None
    return spec or SweepSpec.parse(source, settings=settings, plugins=on_offer(store))


def admitted(source: bytes, store: Store, settings: Settings) -> Admitted:
    """The spec as it would run here. Raises ``InputError`` for one that cannot."""
    return admit(parsed(source, store, settings), settings)


def plan(spec: Admitted, store: Store, settings: Settings) -> Plan:
    """The cost on the live cluster, or else on this machine."""
    cluster = store.figures()
    cores = int(cluster.cpus) or os.cpu_count() or 1
    workers = min(cores, settings.workers or cores)
    return make_plan(spec, store, workers=workers, has_gpus=cluster.gpus > 0)


@contextmanager
def attended(sweep: Admitted, store: Store, settings: Settings) -> Iterator[str]:
    """The id of a sweep that this process will see to its end.

    It is a new one, unless a process that attended the same spec was killed: then that sweep is
    taken up, so that it is not left running for ever. A locked file marks each attended sweep.
    """
    folder = settings.home / "attended"
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "choosing"):
        marks = sorted(folder.glob("*.sweep"))
        orphans = (lock for mark in marks if (lock := _orphan(mark, sweep.spec, store)))
        if (lock := next(orphans, None)) is None:
            sweep_id = store.submit(sweep.spec, notices=sweep.notices).id
            lock = FileLock(folder / f"{sweep_id}.sweep")
            lock.acquire()
    mark = Path(lock.lock_file)
    try:
        yield mark.stem
    finally:
        lock.release()
        mark.touch()  # removed by the next look, if the sweep has ended


def _orphan(mark: Path, spec: SweepSpec, store: Store) -> BaseFileLock | None:
    """The held lock of the marked sweep, if it is unattended, unfinished and of this spec."""
    lock = FileLock(mark)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    try:
        unfinished = not store.status(mark.stem).ended
    except NotFoundError:
        unfinished = False
    if unfinished and store.spec(mark.stem) == spec:
        store.resume(mark.stem)
        return lock
    lock.release()
    if unfinished:
        mark.touch()
    else:
        mark.unlink(missing_ok=True)
    return None
