"""Finds the plug-ins that the operator named, imports them, and describes what they register."""

import os
import re
import subprocess
import sys
import tempfile
from importlib.metadata import entry_points
from pathlib import Path

from pydantic import BaseModel

from nstar.plugins.bundles import Bundle, gather, is_file_name, root_of
from nstar.plugins.faults import PluginError
from nstar.plugins.importing import registrations
from nstar.plugins.manifest import PluginEntry, PluginManifest
from nstar.plugins.registry import REGISTERED, Registration, Role
from nstar.plugins.signatures import describe

ENTRY_POINTS = "nstar.plugins"
IMPORT_SECONDS = 300


class Loaded(BaseModel, frozen=True):
    manifest: PluginManifest = PluginManifest()
    bundles: tuple[Bundle, ...] = ()


def sources(setting: str) -> list[str]:
    """The files and modules in ``NSTAR_PLUGINS``, and those of installed entry points."""
    installed = sorted(point.module for point in entry_points(group=ENTRY_POINTS))
    return list(dict.fromkeys([*_listed(setting), *installed]))


def absolute(setting: str) -> str:
    """The same setting, for a process with another working directory."""

    def anchored(source: str) -> str:
        if is_file_name(source):
            return str(Path(source).expanduser().absolute())
        return f"{Path.cwd()}{os.sep}:{source}" if root_of(source) == Path.cwd() else source

    return ",".join(anchored(source).replace(",", r"\,") for source in _listed(setting))


def load(names: list[str]) -> Loaded:
    """Import the plug-ins into this process."""
    bundles = {bundle.sha256: bundle for bundle in map(gather, names)}
    seen: dict[tuple[Role, str], Registration] = {}
    descriptions: list[PluginEntry] = []
    for sha256, bundle in bundles.items():
        if not (found := registrations(bundle)):
            path = bundle.modules[bundle.entry].path
            raise PluginError(f'{path} registers nothing: use @nstar.model("name") or @nstar.task')
        for registration in found:
            # One plug-in may import another, which then registers the same lines again.
            first = seen.setdefault((registration.role, registration.kind), registration)
            if first is registration:
                descriptions.append(describe(registration, sha256))
            elif first.place != registration.place:
                raise registration.fault(f"is registered twice:\n  {first.place}")
    return Loaded(
        manifest=PluginManifest(descriptions=tuple(descriptions)), bundles=tuple(bundles.values())
    )


def load_apart(names: list[str]) -> Loaded:
    """As :func:`load`, but in a process of its own, which takes torch and any crash with it."""
    if not names:
        return Loaded()
    with tempfile.TemporaryDirectory(prefix="nstar-") as folder:
        reply = Path(folder, "reply.json")
        command = [sys.executable, "-P", "-m", "nstar.plugins", str(reply), *names]
        try:
            ended = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=IMPORT_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise PluginError(
                f"importing {', '.join(names)} took over {IMPORT_SECONDS} s"
            ) from None
        if not reply.exists():
            said = ended.stderr.decode(errors="replace")[-2000:]
            message = f"importing {', '.join(names)} ended Python with code {ended.returncode}"
            raise PluginError(f"{message}\n{said}".strip())
        loaded = Loaded.model_validate_json(reply.read_bytes())
    if loaded.manifest.fault:
        raise PluginError(loaded.manifest.fault)
    return loaded


def manifest_here(setting: str) -> PluginManifest:
    """For specs read in Python: the named plug-ins, and any that were imported as usual."""
    imported = {(r.role, r.kind): describe(r, None) for r in REGISTERED}
    named = load(sources(setting)).manifest.descriptions
    return PluginManifest(descriptions=(*imported.values(), *named))


def _listed(setting: str) -> list[str]:
    parts = re.split(r"(?<!\\),", setting)  # a folder's name may hold a comma
    return [name for part in parts if (name := part.strip().replace(r"\,", ","))]
