"""Runs users' code in the folder that came with its sweep, so that the paths in it hold."""

import json
import os
import secrets
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from nstar_services.executors.messages import WORKING_FOLDER


def entered(given: Mapping[str, Path], code: Sequence[str]) -> Sequence[str]:
    """If a folder is given, move there, and return the code with its files in that folder."""
    for name, entry in given.items():
        if name.startswith(WORKING_FOLDER):
            # Once, as the code may move on from there, unless that copy has since been removed.
            if str(copy := _copy(entry)) not in sys.path or not Path().stat().st_nlink:
                os.chdir(copy)
                sys.path.insert(0, str(copy))
            was, now = (json.dumps(f"{p}/")[:-1] for p in (name[len(WORKING_FOLDER) :], copy))
            return [part.replace(was, now) for part in code]
    return code


def _copy(entry: Path) -> Path:
    """The code may write there, so it gets a copy of the cache's entry, one for each node."""
    copy = entry.with_suffix(".work")
    if not copy.is_dir():
        draft = entry.with_suffix(f".work{secrets.token_hex(4)}")
        try:
            shutil.copytree(entry, draft)
            with suppress(OSError):  # another worker was first
                draft.rename(copy)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return copy
