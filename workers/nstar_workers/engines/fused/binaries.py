"""A graph's machine code, compiled now or read from the cache on disk."""

import hashlib
import logging
import pickle
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llvmlite

from nstar.atomic import replacing
from nstar.plugins.traces import patched
from nstar.settings import load_settings
from nstar_workers.engines import steps
from nstar_workers.engines.fused.codegen.blocking import layout_of
from nstar_workers.engines.fused.codegen.compiler import compile_module
from nstar_workers.engines.fused.codegen.cpu import Cpu
from nstar_workers.engines.fused.codegen.driver import Arena, generate
from nstar_workers.engines.fused.graph import Graph
from nstar_workers.engines.fused.optimizer import Method
from nstar_workers.engines.fused.schedule import prediction_schedule, training_schedule

_DIGEST_BYTES = hashlib.sha256().digest_size

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Binary:
    object_code: bytes
    arena: Arena
    draws: bool
    tiled: bool


def _source_digest() -> str:
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for source in (*sorted(Path(__file__).parent.rglob("*.py")), Path(steps.__file__)):
        digest.update(source.read_bytes())
    return digest.hexdigest()


# Taken at import, so that a process that outlives an upgrade does not file old code as new.
_VERSION = _source_digest()


@cache
def cache_folder() -> Path:
    """Read once, since reading the settings takes as long as training a small net."""
    return load_settings().cache_folder


def binary(cpu: Cpu, graph: Graph, method: Method | None, batch: int | None) -> Binary:
    """For training by that method, or without one for predictions. It uses the graph up."""
    target = cpu.triple, cpu.name, cpu.feature_list, cpu.lanes
    identity = _VERSION, target, graph.digest(), method, batch
    path = cache_folder() / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.bin"
    if (content := _read(path)) is not None:
        return pickle.loads(content)
    schedule = training_schedule(graph, method) if method else prediction_schedule(graph)
    code, arena = generate(layout_of(cpu, schedule, batch), schedule)
    found = Binary(compile_module(code), arena, bool(graph.draws), graph.tiled)
    if not patched("builtins", "math", "numpy"):  # or other sweeps would run what that has made
        _write(path, pickle.dumps(found))
    return found


def _seal(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _read(path: Path) -> bytes | None:
    """The file's content if it is whole. LLVM would end the process on damaged code."""
    try:
        sealed = path.read_bytes()
    except OSError:
        return None
    content, seal = sealed[:-_DIGEST_BYTES], sealed[-_DIGEST_BYTES:]
    return content if seal == _seal(path, content) else None


def _write(path: Path, content: bytes) -> None:
    try:
        with replacing(path, durable=False) as file:
            file.write(content + _seal(path, content))
    except OSError as error:
        logger.info("Compiled code cannot be kept in %s: %s", path.parent, error)
