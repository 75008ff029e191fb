"""How the commands print."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def text(value: object) -> str:
    if isinstance(value, int) and value < 1e15:
        return f"{value:,}"
    return f"{value:.4g}" if isinstance(value, int | float) else str(value)


def show(
    document: Mapping[str, Any],
    as_json: bool,
    *,
    header: Sequence[str] = (),
    rows: Iterable[Sequence[object]],
    note: str = "",
) -> None:
    """Print the document as JSON, or else a table with a note below it."""
    if as_json:
        typer.echo(json.dumps(document, indent=2, allow_nan=False))
        return
    from rich.console import Console
    from rich.table import Table

    table = Table(*header, box=None, pad_edge=False, show_header=bool(header))
    for row in rows:
        table.add_row(*map(text, row))
        for column, value in zip(table.columns, row, strict=True):
            column.justify = "left" if isinstance(value, str) else "right"
    Console(markup=False, highlight=False).print(table)
    if note:
        typer.echo(note)
