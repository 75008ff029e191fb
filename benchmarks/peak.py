"""The most multiply-adds that one core does in a second."""

import time

from nstar_workers.engines.fused.compiler import load
from nstar_workers.engines.fused.cpu import Cpu
from nstar_workers.engines.fused.ir import Code, Index, Pointer, Sums
from nstar_workers.engines.fused.lanes import aligned

TURNS = 5_000_000


def _chains(cpu: Cpu) -> int:
    """Independent sums: more than the pipelines hold, and few enough to stay in registers."""
    return cpu.registers * 3 // 4


def _module(cpu: Cpu) -> Code:
    code = Code(cpu)
    with code.function("main", "ptr %values, i64 %turns"):
        values = Pointer(code, "%values", cpu.lanes)
        a, b = values[0], values[1]
        sums: Sums = {i: values[i] for i in range(_chains(cpu))}
        with code.loop(Index(code, "%turns"), sums):
            sums.update({i: total.plus(a, b) for i, total in sums.items()})
        for i, total in sums.items():
            values[i] = total
    return code


def multiply_adds_per_second(cpu: Cpu) -> float:
    """The best of a few runs of a loop that does nothing else, in CPU time."""
    loop, values, seconds = load(None, _module, cpu), aligned(_chains(cpu), cpu.lanes), []
    for _ in range(7):
        started = time.process_time()
        loop(values.ctypes.data, TURNS)
        seconds.append(time.process_time() - started)
    return TURNS * values.size / min(seconds)
