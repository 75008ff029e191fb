"""Turns generated modules into callable machine code, and keeps that code on disk."""

import ctypes
import hashlib
import logging
import uuid
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

import nstar.architecture
from nstar_workers.engines import steps
from nstar_workers.engines.fused.cpu import Cpu
from nstar_workers.engines.fused.ir import Code

Generator = Callable[..., Code]
_DIGEST_BYTES = hashlib.sha256().digest_size

logger = logging.getLogger(__name__)


def _source_digest() -> str:
    digest = hashlib.sha256(llvmlite.__version__.encode())
    own = sorted(Path(__file__).parent.glob("*.py"))
    for source in (*own, Path(nstar.architecture.__file__), Path(steps.__file__)):
        digest.update(source.read_bytes())
    return digest.hexdigest()


# Taken at import, so that a process that outlives an upgrade does not file old code as new.
_VERSION = _source_digest()


class Compiled:
    """A module's ``main``, loaded. The code is unloaded when this object is dropped."""

    def __init__(self, cpu: Cpu, object_code: bytes) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(cpu))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address("main")
        self._function = ctypes.CFUNCTYPE(None)(self.address)

    def __call__(self, *arguments: int) -> None:
        """Call it with addresses and 64-bit integers. Other threads run meanwhile."""
        self._function(*map(ctypes.c_void_p, arguments))


@lru_cache(maxsize=128)
def load(folder: Path | None, generate: Generator, cpu: Cpu, *shape: Hashable) -> Compiled:
    """``generate(cpu, *shape)``, compiled now or read from the cache in ``folder``."""
    if folder is None:
        return Compiled(cpu, compile_module(generate(cpu, *shape)))
    identity = (_VERSION, generate.__name__, cpu.triple, cpu.name, cpu.feature_list, shape)
    path = folder / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.o"
    object_code = _read(path)
    if object_code is None:
        object_code = compile_module(generate(cpu, *shape))
        _write(path, object_code)
    return Compiled(cpu, object_code)


def compile_module(code: Code) -> bytes:
    machine = _machine(code.cpu)
    return machine.emit_object(_parse(code, machine))


def assembly(code: Code) -> str:
    """The machine code as text, to read when tuning."""
    machine = _machine(code.cpu)
    return machine.emit_assembly(_parse(code, machine))


def _parse(code: Code, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(str(code), llvm.create_context())
    module.triple, module.data_layout = code.cpu.triple, str(machine.target_data)
    module.verify()
    return module


def _machine(cpu: Cpu) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(cpu.triple)
    return target.create_target_machine(cpu=cpu.name, features=cpu.feature_list, opt=2, jit=True)


def _seal(path: Path, object_code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + object_code).digest()


def _read(path: Path) -> bytes | None:
    """The file's code if it is whole. LLVM would end the process on a damaged one."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    object_code, seal = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
    return object_code if seal == _seal(path, object_code) else None


def _write(path: Path, object_code: bytes) -> None:
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(object_code + _seal(path, object_code))
        draft.replace(path)
    except OSError as error:
        logger.info("Compiled code cannot be kept in %s: %s", path.parent, error)
        with suppress(OSError):
            draft.unlink()
