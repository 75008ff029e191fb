"""What the torch engines need of a device: its free memory, its failures, and CUDA graphs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

WARM_UP_CALLS = 3
CPU_COHORT_BYTES = 24 * 2**20
"""Enough nets to spread the cost of a torch call over, and few enough to stay in the cache."""
USABLE_SHARE = 0.5
"""Of a GPU's free memory. Estimates are rough, and other workers may share the card."""


def usable_bytes(device: torch.device) -> float:
    """How much memory one batch of nets may plan to use."""
    if device.type == "cpu":
        return CPU_COHORT_BYTES
    free, _ = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return USABLE_SHARE * (free + cached)


@contextmanager
def memory_errors() -> Iterator[None]:
    """Raise torch's ways of running out of memory as ``MemoryError``."""
    try:
        yield
    except RuntimeError as error:
        signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
        if isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs):
            raise MemoryError(str(error)) from None
        raise


@contextmanager
def flushed_denormals() -> Iterator[None]:
    """The moments of a dead unit decay into denormal numbers, on which many CPUs are slow."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


class Replayed:
    """Calls ``step``; after the first few calls, by replaying a CUDA graph of it.

    ``step`` must keep all that changes between calls in tensors that it updates in place, and
    must never read one from the host. The calls that warm the libraries up are real ones, and
    capturing runs nothing, so n calls make exactly n steps.
    """

    def __init__(self) -> None:
        self._calls = 0
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, step: Callable[[], None]) -> None:
        # The step is not kept: that would tie its owner's memory up in a reference cycle.
        self._calls += 1
        side = _side_stream()
        if self._calls <= WARM_UP_CALLS:
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                step()
            torch.cuda.current_stream().wait_stream(side)
            return
        if self._graph is None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                step()
            self._graph = graph
        self._graph.replay()


@cache
def _side_stream() -> torch.cuda.Stream:
    # One for the process: cuBLAS keeps a workspace for every stream that it has run on.
    return torch.cuda.Stream()
