"""The commands that are clients of a service.

Those that only read, or that need no workers, fall back on the database in `NSTAR_HOME` when no
service is set or running. So `nstar list` and `nstar results` also work after `nstar run`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from nstar.errors import InputError, NotFoundError, UnavailableError
from nstar_cli.options import AsJson, DataDir, Out, Plugins, SpecPath, SweepId, Url, settings_with
from nstar_cli.output import say, show, writable_folder, write_files

if TYPE_CHECKING:
    from pathlib import Path

    from nstar.client import Client
    from nstar_services.store import Store

State = Literal["queued", "running", "paused", "succeeded", "partial", "failed", "cancelled"]


def _address(url: str | None) -> str | None:
    from nstar_services.supervisor.claims import live_service

    settings = settings_with()
    return url or settings.url or live_service(settings)


def service_client(url: str | None) -> "Client":
    from nstar.client import Client
    from nstar_services.supervisor.claims import service_anywhere

    if (address := _address(url)) is None:
        if elsewhere := service_anywhere(settings_with()):
            raise UnavailableError(
                f"The service on this NSTAR_HOME is on another host, at {elsewhere}. Run this "
                "there, name it in NSTAR_URL, or use `nstar run`, which hands it the sweep."
            )
        raise UnavailableError(
            f"No service runs on NSTAR_HOME ({settings_with().home}). Start one with "
            "`nstar serve`, name one in NSTAR_URL, or use `nstar run`, which needs none."
        )
    return Client(address, on_sending=say)


@contextmanager
def _service_or_store(url: str | None) -> Iterator["Client | Store"]:
    if _address(url):
        with service_client(url) as client:
            yield client
    else:
        from nstar_services.store import Store

        with Store.open(settings_with()) as store:
            try:
                yield store
            except NotFoundError as error:
                where = f"No service is set in NSTAR_URL, so {store.database.name} was searched."
                raise NotFoundError(f"{error} {where}") from None


def _show_results(
    source: "Client | Store", sweep_id: str, folder: "Path | None", as_json: bool, *, followed: bool
) -> None:
    from nstar.client import Client
    from nstar.report.text import results_view

    found = source.results(sweep_id)
    show(found, results_view(found, with_faults=not followed), as_json=as_json)
    if folder is None:
        return
    if isinstance(source, Client):
        write_files(folder, source.files(sweep_id))
    else:
        from nstar.report.files import files

        write_files(folder, files(source.study(sweep_id), settings_with().home))


def submit(
    spec: SpecPath,
    wait: Annotated[bool, typer.Option("--wait", help="Follow it, and print its results.")] = False,
    out: Out = None,
    idempotency_key: Annotated[
        str | None, typer.Option(help="Submitting again with this key gives the same sweep.")
    ] = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Queue a sweep and print its id. --out implies --wait."""
    folder = out and writable_folder(out)
    with service_client(url) as client:
        status = client.submit(spec, idempotency_key=idempotency_key)
        if not (wait or folder):
            for notice in status.notices:
                say(notice)
            print(status.model_dump_json(indent=2) if as_json else status.id)
            return

        from nstar.progress import follow

        say(f"Sweep {status.id}")
        try:
            status = follow(client.watch(status.id), lambda: client.results(status.id))
        except KeyboardInterrupt:
            say(f"The sweep goes on. To stop it: nstar cancel {status.id}")
            raise typer.Exit(1) from None
        _show_results(client, status.id, folder, as_json, followed=True)
        say(f"Report: {status.links.report}")
    raise typer.Exit(0 if status.state == "succeeded" else 1)


def plan(
    spec: SpecPath,
    as_json: AsJson = False,
    plugins: Plugins = None,
    data_dir: DataDir = None,
    url: Url = None,
) -> None:
    """Show the trials, time and memory that a sweep would take."""
    from nstar.report.text import plan_view

    if remote := url or settings_with().url:
        if plugins or data_dir:
            raise InputError(f"The service at {remote} has its own plug-ins and data folder.")
        with service_client(url) as client:
            found = client.plan(spec)
    else:
        from nstar_services import intake
        from nstar_services.store import Store

        settings = settings_with(plugins=plugins, data_dir=data_dir)
        with Store.open(settings) as store:
            sweep = intake.admit_here(spec, store, settings)
            found = intake.plan(sweep, store, settings)
    show(found, plan_view(found), as_json=as_json)


def list_(
    state: Annotated[State | None, typer.Option(help="Only sweeps in this state.")] = None,
    owner: Annotated[str | None, typer.Option(help="Only this person's sweeps.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=1000)] = 50,
    offset: Annotated[int, typer.Option(min=0, help="Sweeps to skip.")] = 0,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """List sweeps, newest first."""
    from nstar.report.text import sweeps_view

    with _service_or_store(url) as source:
        page = source.sweeps(limit=limit, offset=offset, state=state, owner=owner)
    show(page, sweeps_view(page.items), as_json=as_json)
    if (more := page.total - offset - limit) > 0:
        say(f"There are {more:,} more; add --offset {offset + limit}.")


def _on_status(name: str, about: str) -> Callable[..., None]:
    """The command that calls the method of that name, and shows the status that it gives."""

    def command(sweep_id: SweepId, as_json: AsJson = False, url: Url = None) -> None:
        from nstar.report.text import status_view

        with _service_or_store(url) as source:
            status = getattr(source, name)(sweep_id)
        show(status, status_view(status), as_json=as_json)

    command.__name__, command.__doc__ = name, about
    return command


def priority(
    sweep_id: SweepId,
    priority: Annotated[
        int, typer.Argument(min=1 - 2**31, max=2**31 - 1, help="Higher is sooner.")
    ],
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Change the priority of a sweep that has not ended."""
    from nstar.client import Client
    from nstar.report.text import status_view

    with _service_or_store(url) as source:
        if isinstance(source, Client):
            status = source.set_priority(sweep_id, priority)
        else:
            status = source.set_priority(sweep_id, priority, by=source.caller(settings_with()))
    show(status, status_view(status), as_json=as_json)


def results(sweep_id: SweepId, out: Out = None, as_json: AsJson = False, url: Url = None) -> None:
    """Show a sweep's n* and exponents, as far as it has come, and why any trials failed."""
    with _service_or_store(url) as source:
        if (state := source.status(sweep_id).state) != "succeeded":
            say(f"These results are incomplete: the sweep's state is {state}.")
        _show_results(source, sweep_id, out and writable_folder(out), as_json, followed=False)


def logs(
    sweep_id: SweepId,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the sweep ends.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON for each entry.")
    ] = False,
    url: Url = None,
) -> None:
    """Show what a sweep's workers and plug-ins printed."""
    import nstar.logs

    entry = None
    with _service_or_store(url) as source:
        for entry in nstar.logs.follow(source, sweep_id) if follow else source.logs(sweep_id).items:
            print(entry.model_dump_json() if as_json else entry, flush=True)
    if entry is None:
        say(f"The workers of sweep {sweep_id} have printed nothing.")


def delete(sweep_id: SweepId, url: Url = None) -> None:
    """Forget a sweep that has ended. Its trials stay cached until `nstar prune`."""
    with _service_or_store(url) as source:
        source.delete(sweep_id)
    say(f"Sweep {sweep_id} is deleted.")


COMMANDS: list[Callable[..., None]] = [
    submit,
    plan,
    list_,
    _on_status("status", "Show where a sweep stands."),
    results,
    logs,
    _on_status("cancel", "Stop a sweep. Its finished trials are kept."),
    _on_status("pause", "Start no more of a sweep's jobs until it is resumed."),
    _on_status("resume", "Go on with a paused sweep."),
    _on_status("retry", "Run the trials that failed, or that a cancelled sweep never reached."),
    delete,
]
