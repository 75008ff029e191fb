"""Arguments and options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from nstar.settings import Settings

SpecPath = Annotated[Path, typer.Argument(metavar="SPEC", help="A YAML or JSON spec.")]
SweepId = Annotated[str, typer.Argument(metavar="ID", help="The sweep's id.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Write the report, figures, results and trials here."),
]
Url = Annotated[str | None, typer.Option(help="The service's address, in place of NSTAR_URL.")]
Plugins = Annotated[
    list[str] | None,
    typer.Option("--plugin", help="A module or file that registers models or tasks. Repeatable."),
]
DataDir = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The folder of data files, in place of NSTAR_DATA_DIR."),
]


def settings_with(*, plugins: list[str] | None = None, data_dir: Path | None = None) -> "Settings":
    """The environment's settings, with what the command line adds."""
    from nstar.settings import load_settings

    settings = load_settings()
    sources = ",".join(filter(None, [settings.plugins, *(plugins or ())]))
    if sources:
        from nstar.plugins.loading import absolute

        sources = absolute(sources)  # child processes have another working directory
    folder = data_dir.absolute() if data_dir else settings.data_dir
    return settings.model_copy(update={"plugins": sources, "data_dir": folder})
