"""From the text of a spec to a queued sweep or a plan, for the API and the commands alike."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from nstar.data.places import Places
from nstar.errors import NotFoundError, Problem
from nstar.plans import Plan, make_plan
from nstar.settings import Settings
from nstar.spec.admission import Admitted, admit
from nstar.spec.placement import cores_per_gpu
from nstar.spec.sources import SpecLike, spec_bytes
from nstar.spec.sweep import SweepSpec
from nstar.status import OPERATOR, Status
from nstar_services.data_files import Finder, keep_files, keep_working_folder
from nstar_services.examiners import examined
from nstar_services.executors import machine
from nstar_services.executors.processes import WarmParent
from nstar_services.namesakes import with_namesakes
from nstar_services.plugins import offer, publish_here
from nstar_services.sharing import locks
from nstar_services.store import Caller, Store
from nstar_services.store.files import Bound
from nstar_services.supervisor.claims import locked, service_anywhere

DATA_FOLDER = "data folder"
"""Under this name the API publishes its folder, for commands that hand it a sweep."""


def admitted(
    source: bytes,
    store: Store,
    settings: Settings,
    *,
    owner: str = OPERATOR,
    sent: Mapping[str, str] | None = None,
) -> Admitted:
    """A spec from elsewhere, as it would run here. Raises ``InputError`` for one that cannot.

    ``sent`` gives the digests of the files that came with it, by their names in it.
    """
    read, found = SweepSpec.draft(source, settings, offer(store))
    return _with_files(read, found, Finder(store, settings, owner, sent=sent), store, settings)


def admit_here(spec: SpecLike, store: Store, settings: Settings) -> Admitted:
    """A spec from this process. A live service's data folder is among those searched."""
    source, service = spec_bytes(spec, settings), service_anywhere(settings)
    plugins = publish_here(store, settings, served=bool(service))
    read, found = SweepSpec.draft(source, settings, plugins)
    served = [Path(folder)] if service and (folder := store.published(DATA_FOLDER)) else []
    finder = Finder(
        store, settings, store.caller(settings).name, own=Places.around(spec, settings, *served)
    )
    return _with_files(read, found, finder, store, settings)


def _with_files(
    spec: SweepSpec, found: Iterable[Problem], finder: Finder, store: Store, settings: Settings
) -> Admitted:
    with finder:
        sweep = replace(admit(spec, settings, found, finder), on_disk=finder.on_disk)
    return with_namesakes(sweep, store)


def submit(
    sweep: Admitted, store: Store, *, by: Caller, idempotency_key: str | None = None
) -> Status:
    """Queue a sweep, with its own copy of the files that it names."""
    files = keep_files(sweep, store, by.name)
    return store.submit(
        sweep.spec, notices=sweep.notices, idempotency_key=idempotency_key, files=files, by=by
    )


def plan(
    spec: Admitted,
    store: Store,
    settings: Settings,
    parent: WarmParent | None = None,
    *,
    owner: str = OPERATOR,
) -> Plan:
    """The cost on the live cluster, or else on this machine. Users' models are measured here."""
    cluster = store.figures()
    if cluster.cpus:
        cpus, gpus = cluster.cpus, cluster.gpus
    else:
        cpus, gpus = settings.workers or machine.workers(), len(machine.gpus())
    workers, cores = min(int(cpus), settings.workers or int(cpus)), cores_per_gpu(cpus, gpus)
    examine = partial(
        examined, sweep=spec, store=store, settings=settings, owner=owner, parent=parent
    )
    return make_plan(spec, store, examine, workers=workers, cores_per_gpu=cores)


@contextmanager
def attended(sweep: Admitted, store: Store, settings: Settings) -> Iterator[str]:
    """The id of a sweep that this process will see to its end.

    It is a new one, unless a process that attended the same spec was killed: then that sweep is
    taken up, so that it is not left running for ever. A locked file marks each attended sweep.
    """
    folder = settings.home / "attended"
    by = store.caller(settings)
    with ExitStack() as turns:
        # Or each task of an array job would store a copy, of which all but one are then dropped.
        for share in sorted({sha256[:2] for sha256 in sweep.on_disk}):
            turns.enter_context(locked(folder / f"storing-{share}"))
        files = keep_files(sweep, store, by.name)
    files += [working] if (working := keep_working_folder(sweep, store, settings)) else []
    with ExitStack() as marked:
        with locked(folder / "choosing"):
            sweep_id = _orphan(folder, sweep.spec, working, store, by)
            sweep_id = (
                sweep_id or store.submit(sweep.spec, notices=sweep.notices, files=files, by=by).id
            )
            marked.enter_context(locked(folder / f"{sweep_id}.sweep"))
        yield sweep_id


def _orphan(
    folder: Path, spec: SweepSpec, working: Bound | None, store: Store, by: Caller
) -> str | None:
    """A marked sweep of this spec that is unattended and unfinished. Spent marks are removed."""
    for mark in sorted(mark for mark in folder.glob("*.sweep") if not locks.is_locked(mark)):
        with suppress(NotFoundError):
            if not (status := store.status(mark.stem)).ended:
                same = status.owner == by.name and store.spec(mark.stem) == spec
                if same and store.working_folder(mark.stem) == working:
                    return store.resume(mark.stem, by=by).id
                continue
        locks.remove(mark)
    return None
