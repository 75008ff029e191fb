"""`nstar files`: the data files that a user keeps on a service."""

from pathlib import Path
from typing import Annotated

import typer

from nstar_cli.options import AsJson, Url
from nstar_cli.output import say, show
from nstar_cli.sweeps import service_client

Owner = Annotated[str | None, typer.Option(help="For the operator: whose files. Unset: your own.")]

app = typer.Typer(help="Keep data files on a service, under names.", no_args_is_help=True)


@app.command()
def upload(
    path: Annotated[Path, typer.Argument(help="A file, or a folder of images.")],
    name: Annotated[str | None, typer.Option(help="What specs call it. Unset: its own.")] = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Store a file that your specs can then name, wherever you submit them from."""
    from nstar.report.text import files_view

    with service_client(url) as client:
        stored = client.upload(path, name)
    show(stored, files_view([stored]), as_json=as_json)


@app.command("list")
def list_(
    limit: Annotated[int, typer.Option(min=1, max=1000)] = 100,
    offset: Annotated[int, typer.Option(min=0, help="Files to skip.")] = 0,
    owner: Owner = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """List your uploads."""
    from nstar.report.text import files_view

    with service_client(url) as client:
        page = client.uploads(limit=limit, offset=offset, owner=owner)
    show(page, files_view(page.items), as_json=as_json)
    if (more := page.total - offset - limit) > 0:
        say(f"There are {more:,} more; add --offset {offset + limit}.")


@app.command()
def delete(
    name: Annotated[str, typer.Argument(help="The upload's name.")],
    owner: Owner = None,
    url: Url = None,
) -> None:
    """Forget an upload. Sweeps that use it keep their copy."""
    with service_client(url) as client:
        client.delete_upload(name, owner=owner)
    say(f"{name!r} is deleted. `nstar prune` frees its room, once no sweep uses it.")
