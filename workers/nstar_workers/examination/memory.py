"""Findings by fingerprint, kept beside the compiled code, so that a cached sweep traces nothing."""

import hashlib
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

import nstar_workers
from nstar.atomic import replacing
from nstar.plugins.reads import digest
from nstar.settings import load_settings
from nstar.spec.recipe import Recipe

R = TypeVar("R", bound=BaseModel)


def recall(recipe: Recipe, kind: type[R]) -> R | None:
    try:
        return kind.model_validate_json(_path(recipe).read_bytes())
    except (OSError, ValueError):
        return None


def remember(recipe: Recipe, findings: BaseModel) -> None:
    # They can always be found again.
    with suppress(OSError), replacing(_path(recipe), durable=False) as file:
        file.write(findings.model_dump_json().encode())


def _path(recipe: Recipe) -> Path:
    content = recipe.subject.key, recipe.fingerprint and recipe.fingerprint.digest, _finder()
    name = hashlib.sha256(repr(content).encode()).hexdigest()[:32]
    return load_settings().cache_folder / "findings" / f"{name}.json"


@cache
def _finder() -> tuple[str, ...]:
    """Another compiler, or another kind of processor, may find otherwise."""
    files = sorted(Path(nstar_workers.__file__).parent.rglob("*.py"))
    return platform.machine(), *(digest(str(file)) for file in files)
