"""The fused engine: the whole training loop as generated machine code, with nets on the lanes."""

from nstar_workers.engines.fused.engine import FusedEngine

__all__ = ["FusedEngine"]
