"""The Triton engine: on a GPU, one program takes each strided net through its training steps."""

from nstar_workers.engines.triton.engine import TritonEngine

__all__ = ["TritonEngine"]
