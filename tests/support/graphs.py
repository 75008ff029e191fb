"""CUDA graphs, imitated on a CPU, with the properties that make code under them go wrong.

Capturing changes no tensor, and refuses to read one. A replay runs no Python: it repeats the
captured operations on the same memory, with every number as it was at the capture.
"""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HOST_READS = ("item", "_local_scalar_dense", "is_nonzero", "nonzero", "lift_fresh")


class Graph(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert func.overloadpacket.__name__ not in HOST_READS, f"{func} cannot be captured"
        if func._schema.is_mutable:
            target = kwargs.get("out", args[0])
            self.overwritten.append((target, target.clone()))
        result = func(*args, **kwargs)
        self.calls.append((func, args, kwargs, result))
        return result

    def replay(self):
        Graph.replays += 1
        for func, args, kwargs, result in self.calls:
            for old, new in zip(
                tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True
            ):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def _capture(graph, **options):
    with graph:
        yield
    for tensor, before in reversed(graph.overwritten):
        tensor.copy_(before)


def imitate_graphs(monkeypatch):
    monkeypatch.setattr(Graph, "replays", 0)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", _capture)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", Mock)
    monkeypatch.setattr("nstar_workers.engines.devices._side_stream", Mock)
