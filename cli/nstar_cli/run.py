"""`nstar run`: one sweep to its end, with nothing to start first."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from nstar.errors import Problem, SpecError
from nstar_cli.options import AsJson, DataDir, Out, Plugins, SpecPath, settings_with
from nstar_cli.output import say, show, writable_folder, write_files

if TYPE_CHECKING:
    from nstar.settings import Settings
    from nstar.spec.admission import Admitted
    from nstar.status import Status
    from nstar_services.store import Store
    from nstar_services.supervisor import Session


def run(
    spec: SpecPath,
    out: Out = None,
    as_json: AsJson = False,
    plugins: Plugins = None,
    data_dir: DataDir = None,
) -> None:
    """Run one sweep to its end. Trials that were run before are not run again."""
    from nstar_cli.progress import follow
    from nstar_services.intake import attended
    from nstar_services.store import Store
    from nstar_services.supervisor import running
    from nstar_services.supervisor.claims import require_disk

    settings = settings_with(plugins=plugins, data_dir=data_dir)
    require_disk(settings)
    with ExitStack() as held:
        store = held.enter_context(Store.open(settings))
        settings, sweep = admit_here(spec, store, settings)
        folder = out and writable_folder(out)
        sweep_id = held.enter_context(attended(sweep, store, settings))
        session = held.enter_context(running(settings, sweep_id))
        service = session.service
        say(f"Sweep {sweep_id}" + (f", handed to the service at {service}" if service else ""))
        # Matplotlib loads while the workers start, and not after they have finished.
        threading.Thread(target=import_module, args=["nstar.report.files"]).start()
        try:
            status = follow(_statuses(store, sweep_id, session), lambda: store.results(sweep_id))
        except KeyboardInterrupt:
            if not store.status(sweep_id).ended:
                store.cancel(sweep_id)
            say("Stopped. Finished trials are kept: the same command carries on from them.")
            session.flush(seconds=5)
            raise typer.Exit(1) from None
        _deliver(store, sweep_id, folder or settings.home / "reports" / sweep_id, as_json=as_json)
        if store.status(sweep_id).mlflow_backlog:
            mlflow = store.health()["mlflow"]
            why = "" if mlflow.up else f" ({mlflow.detail})"
            say(f"Waiting up to {settings.flush_seconds:g} s for MLflow{why}.")
        if not session.flush():
            say(f"MLflow is behind, and `nstar ui` will catch it up. {session.mlflow_problem}")
        elif link := store.status(sweep_id).links.mlflow:
            elsewhere = service or settings.mlflow_tracking_uri
            say(f"MLflow: {link}" + ("" if elsewhere else " (start it with `nstar ui`)"))
    raise typer.Exit(0 if status.state == "succeeded" else 1)


def admit_here(path: Path, store: "Store", settings: "Settings") -> tuple["Settings", "Admitted"]:
    """With no data folder set and no service to hand over to, files may lie beside the spec."""
    from nstar.spec.admission import admit
    from nstar.spec.sweep import SweepSpec, read_spec_file
    from nstar_services.intake import DATA_FOLDER
    from nstar_services.plugins import publish_here
    from nstar_services.supervisor import live_service

    source = read_spec_file(path, settings)
    spec = SweepSpec.parse(source, settings=settings, plugins=publish_here(store, settings))
    if (service := live_service(settings)) and (folder := store.published(DATA_FOLDER)):
        try:
            return settings, admit(spec, settings.model_copy(update={"data_dir": Path(folder)}))
        except SpecError as error:
            if not any(folder in problem.message for problem in error.problems):
                raise
            why = f"The service at {service} would run this, and its data folder is the one above."
            raise SpecError([*error.problems, Problem("", why)]) from None
    if settings.data_dir:
        return settings, admit(spec, settings)
    beside = settings.model_copy(update={"data_dir": path.absolute().parent})
    try:
        return beside, admit(spec, beside)
    except SpecError as error:
        try:
            return settings, admit(spec, settings)
        except SpecError:
            raise error from None


def _statuses(store: "Store", sweep_id: str, session: "Session") -> Iterator["Status"]:
    while not (status := store.status(sweep_id)).ended:
        yield status
        session.check()
        time.sleep(0.2)
    yield status


def _deliver(store: "Store", sweep_id: str, folder: Path, *, as_json: bool) -> None:
    from nstar.report.files import files
    from nstar.report.text import results_view

    study = store.study(sweep_id)
    show(study.results, results_view(study.results), as_json=as_json)
    write_files(folder, files(study))
