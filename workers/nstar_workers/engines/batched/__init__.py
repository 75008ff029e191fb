"""The batched engine: many nets in each torch call, on a CPU or a GPU."""

from nstar_workers.engines.batched.engine import BatchedEngine

__all__ = ["BatchedEngine"]
