"""The `nstar` command. Every command imports what it needs when it runs, so `--help` is instant."""

import gc
import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from nstar import __version__
from nstar.errors import NstarError
from nstar_cli import examples, files, fit, run, service, sweeps, tokens, upkeep
from nstar_papers.bietti import commands as bietti
from nstar_papers.wang_wu import commands as wang_wu
from nstar_services import disk

app = typer.Typer(
    help="How many samples n does a model need as the input dimension d grows?",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_PANELS: dict[str, list[Callable[..., None]]] = {
    "On this machine": [run.run, fit.fit, service.ui, examples.examples, examples.schema],
    "With a service": sweeps.COMMANDS,
    "Running a service": [service.serve, service.api, upkeep.prune, upkeep.backup, upkeep.restore],
}
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(command.__name__.rstrip("_"), rich_help_panel=panel)(command)
app.command(
    rich_help_panel="Running a service",
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)(service.node)
app.command(
    rich_help_panel="With a service",
    context_settings={"ignore_unknown_options": True},  # a negative number is no option
)(sweeps.priority)
app.add_typer(tokens.app, name="token", rich_help_panel="Running a service")
app.add_typer(files.app, name="files", rich_help_panel="With a service")

theory = typer.Typer(help="Exact results and bounds of the two sources.", no_args_is_help=True)
theory.add_typer(wang_wu.app)
theory.add_typer(bietti.app)
app.add_typer(theory, name="theory", rich_help_panel="On this machine")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"nstar {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Exit codes: 0 for success, 1 when a sweep or the service fails, 2 for bad input."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # labels may not fit the locale
    if isinstance(sys.stderr, io.TextIOWrapper) and sys.stderr is sys.__stderr__:
        sys.stderr = disk.forgiving(sys.stderr)
    gc.set_threshold(100_000)  # a command is mostly imports, which make no garbage
    try:
        app(prog_name="nstar")
    except NstarError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
    finally:
        gc.freeze()  # or the exit would search all of it
