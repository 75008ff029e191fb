"""`nstar run`: what `nstar.run` does, and then the results on stdout and the files in a folder."""

import os
import signal
from contextlib import closing

import typer

from nstar_cli.options import AsJson, DataDir, Out, Plugins, SpecPath, settings_with
from nstar_cli.output import say, show, writable_folder, write_files
from nstar_services import disk


def run(
    spec: SpecPath,
    out: Out = None,
    as_json: AsJson = False,
    plugins: Plugins = None,
    data_dir: DataDir = None,
) -> None:
    """Run one sweep to its end. Trials that were run before are not run again."""
    from nstar_services.run import run_to_end
    from nstar_services.supervisor.claims import live_service
    from nstar_services.supervisor.session import Session

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads spin, and the cores have work
    settings = settings_with(plugins=plugins, data_dir=data_dir)
    folder = out and writable_folder(out)
    with closing(Session(settings, command=True)) as session:
        session.expect(spec)
        sweep, interrupted = run_to_end(spec, settings, session)
        from nstar.report.files import files
        from nstar.report.text import results_view
        from nstar_services.store import Store

        show(sweep.results, results_view(sweep.results, with_faults=False), as_json=as_json)
        if interrupted:
            raise typer.Exit(1)
        with Store.open(settings) as store:
            made = files(store.study(sweep.id), settings.home)
            folder = folder or settings.home / "reports" / sweep.id
            disk.patiently(lambda: write_files(folder, made), say)
            if session.flush() and (link := store.status(sweep.id).links.mlflow):
                served = settings.mlflow_tracking_uri or live_service(settings)
                say(f"MLflow: {link}" + ("" if served else " (start it with `nstar ui`)"))
    raise typer.Exit(0 if sweep.status.state == "succeeded" else 1)
