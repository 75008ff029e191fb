"""Where a command's words and files go."""

import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from nstar.atomic import replacing
from nstar.errors import DiskFullError, InputError, UnavailableError
from nstar_services import disk

if TYPE_CHECKING:
    from pydantic import BaseModel
    from rich.console import RenderableType


def show(record: "BaseModel", view: "RenderableType", *, as_json: bool) -> None:
    from nstar.report.text import console

    if as_json:
        print(record.model_dump_json(indent=2), flush=True)
    else:
        console().print(view)


def say(message: str) -> None:
    """Progress and remarks go to stderr, so that stdout holds results alone."""
    print(message, file=sys.stderr, flush=True)


def writable_folder(folder: Path) -> Path:
    """Make the folder now, so that a bad `--out` is found before the work and not after it."""
    folder = Path(os.path.normpath(folder.expanduser().absolute()))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None
    return folder


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Each file is replaced whole or not at all."""
    try:
        for name, content in files.items():
            with replacing(folder / name, durable=False) as file:
                file.write(content)
    except OSError as error:
        if disk.is_full(error):
            raise DiskFullError(disk.message(folder, error.strerror or "")) from None
        raise UnavailableError(f"Cannot write to {folder}: {error.strerror}.") from None
    say(f"Files: {folder}")
