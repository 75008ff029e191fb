"""The files that a spec names and this machine has, for a client to send with it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nstar.data.places import OutsideError, Places
from nstar.errors import DataFileError, InputError, Problem
from nstar.settings import Settings
from nstar.spec.reading import read_document

_TAKES_FOLDERS = {"table": False, "images": True}
"""For each kind of task that has a `file`."""


def local_files(spec: object, source: bytes, settings: Settings) -> dict[str, Path]:
    """By name. It is for the service to judge the spec, and to find the files that are not here."""
    try:
        document = read_document(source, settings)
    except InputError:
        return {}
    found, problems = {}, []
    for path, task in _tasks(document):
        kind, name = task.get("kind"), task.get("file")
        if isinstance(kind, str) and kind in _TAKES_FOLDERS and type(name) in (str, int):
            places, name = Places.around(spec, settings), str(name)
            try:
                if file := places.look(name, allow_folder=_TAKES_FOLDERS[kind]):
                    found[name] = file
            except InputError as error:
                # A whole path may well be one in the service's data folder.
                if not (isinstance(error, OutsideError) and os.path.isabs(name)):  # noqa: PTH117
                    problems.append(Problem(f"{path}.file", str(error)))
    if problems:
        raise DataFileError(problems)
    return found


def _tasks(document: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    arms = document.get("arms") if isinstance(document, dict) else None
    labelled = arms.items() if isinstance(arms, dict) else ()
    holders = {"task": document} | {f"arms.{label}.task": arm for label, arm in labelled}
    for path, holder in holders.items():
        if isinstance(holder, dict) and isinstance(task := holder.get("task"), dict):
            yield path, task
