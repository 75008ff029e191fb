"""The commands that work on the database itself, with or without a service running."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nstar_cli.options import settings_with

if TYPE_CHECKING:
    from nstar_services.store import Store


def _store() -> "Store":
    from nstar_services.store import Store

    return Store.open(settings_with())


def prune() -> None:
    """Delete the cached trials that no sweep uses, data files with no sweep and no name, and
    kernels' features that no unfinished sweep needs."""
    from nstar_services.executors.file_cache import FileCache
    from nstar_services.pieces import PieceFolder
    from nstar_services.store.queue import Queue

    FileCache(settings_with()).trim(0)
    with _store() as store:
        unended = (store.spec(header.id) for header in Queue(store.database, "").unended())
        if freed := PieceFolder(settings_with()).prune(unended):
            print(f"Pruned {freed / 2**20:,.1f} MiB of features.")
        files, size = store.prune_files()
        print(f"Pruned {store.prune():,} trials.")
    if files:
        print(f"Pruned {files:,} data files, of {size / 2**20:,.1f} MiB.")


def backup(file: Annotated[Path, typer.Argument(help="A new file.")]) -> None:
    """Write a snapshot of every sweep, trial and stored data file to one file."""
    with _store() as store:
        print(f"Wrote {store.backup(file):,} sweeps to {file.absolute()}.")


def restore(file: Annotated[Path, typer.Argument(help="A file from `nstar backup`.")]) -> None:
    """Fill an empty database from a backup."""
    with _store() as store:
        print(f"Restored {store.restore(file):,} sweeps.")
