"""Finds the plug-ins that the operator named, imports them, and describes what they register."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import IO

from pydantic import TypeAdapter

from nstar.plugins.bundles import Bundle, gather, is_file_name, root_of
from nstar.plugins.faults import PluginError
from nstar.plugins.importing import keep
from nstar.plugins.manifest import PluginEntry, PluginManifest
from nstar.plugins.reads import edited
from nstar.plugins.registry import Registration, Role
from nstar.plugins.signatures import describe
from nstar.plugins.stacks import INSIST, Source, ending
from nstar.settings import plain_environment

ENTRY_POINTS = "nstar.plugins"
IMPORT_SECONDS = 300
BUNDLES = TypeAdapter(tuple[Bundle, ...])


def sources(setting: str) -> list[str]:
    """The files and modules in ``NSTAR_PLUGINS``, and those of installed entry points."""
    folders = tuple((p, p.stat().st_mtime_ns) for p in map(Path, sys.path) if os.access(p, os.F_OK))
    return list(dict.fromkeys([*_listed(setting), *_installed(folders)]))


@lru_cache(maxsize=1)
def _installed(folders: object) -> list[str]:
    """Every section of a spec asks. The answer changes only with a folder of the import path."""
    return sorted(point.module for point in entry_points(group=ENTRY_POINTS))


def absolute(setting: str) -> str:
    """The same setting, for a process with another working directory."""

    def anchored(source: str) -> str:
        if is_file_name(source):
            return str(Path(source).expanduser().absolute())
        return f"{Path.cwd()}{os.sep}:{source}" if root_of(source) == Path.cwd() else source

    return ",".join(anchored(source).replace(",", r"\,") for source in _listed(setting))


def gathered(setting: str) -> tuple[Bundle, ...]:
    return tuple(map(gather, sources(setting)))


def describe_here(bundles: Iterable[Bundle]) -> PluginManifest:
    """Import the plug-ins into this process."""
    seen: dict[tuple[Role, str], Registration] = {}
    descriptions: list[PluginEntry] = []
    for bundle in {bundle.sha256: bundle for bundle in bundles}.values():
        if not (found := keep(bundle).registrations()):
            raise PluginError(
                f'{bundle.path} registers nothing: use @nstar.model("name"), '
                "task, loss, metric or trial"
            )
        for registration in found:
            # One plug-in may import another, which then registers the same lines again.
            first = seen.setdefault((registration.role, registration.kind), registration)
            if first is registration:
                descriptions.append(describe(registration, bundle.sha256))
            elif first.place != registration.place:
                raise registration.fault(f"is registered twice:\n  {first.place}")
    return PluginManifest(descriptions=tuple(descriptions))


def describe_apart(bundles: tuple[Bundle, ...]) -> PluginManifest:
    """As :func:`describe_here`, in a process of its own, which takes torch and any crash away.

    They are imported again only if they, what they read or the environment have changed.
    """
    if not bundles:
        return PluginManifest()
    setting = (Path.cwd(), *os.environ.items())
    if edited(_described(bundles, setting).read):
        _described.cache_clear()
    return _described(bundles, setting)


@lru_cache(maxsize=8)
def _described(bundles: tuple[Bundle, ...], setting: object) -> PluginManifest:
    importing = f"importing {', '.join(bundle.path for bundle in bundles)}"
    with tempfile.TemporaryDirectory(prefix="nstar-") as folder:
        # A file and not a pipe, which a process that a plug-in leaves behind would hold open.
        output, stacks = Path(folder, "output"), Path(folder, "stacks")
        stacks.touch()
        with output.open("wb") as file:
            code = _exit_code(folder, BUNDLES.dump_json(bundles), file)
        if not (reply := Path(folder, "reply.json")).exists():
            how = (
                f"took over {IMPORT_SECONDS} s"
                if code is None
                else f"ended Python, which {ending(code)}"
            )
            said = output.read_bytes()[-2000:].decode(errors="replace").strip()
            lines = Source(bundles).traceback(stacks.read_text(errors="replace"))
            raise PluginError(f"{importing} {how}", "\n".join(filter(None, [said, lines])))
        manifest = PluginManifest.model_validate_json(reply.read_bytes())
    if manifest.fault:
        raise PluginError(manifest.fault)
    return manifest


def _exit_code(folder: str, bundles: bytes, output: IO[bytes]) -> int | None:
    """None if it takes too long. It is then asked where it is, and killed."""
    command = [sys.executable, "-P", "-m", "nstar.plugins", folder]
    with subprocess.Popen(
        command, env=plain_environment(), stdin=subprocess.PIPE, stdout=output, stderr=output
    ) as process:
        try:
            process.communicate(bundles, IMPORT_SECONDS)
        except subprocess.TimeoutExpired:
            process.send_signal(INSIST)
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
            return None
        finally:
            process.kill()
    return process.returncode


def _listed(setting: str) -> list[str]:
    parts = re.split(r"(?<!\\),", setting)  # a folder's name may hold a comma
    return [name for part in parts if (name := part.strip().replace(r"\,", ","))]
