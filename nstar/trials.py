"""The nouns that pass between the search, the queue and the workers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from nstar.spec.recipe import Recipe


class Cell(NamedTuple):
    """One arm at one value x of the axis and one n. ``effort`` is 2 in the effort check."""

    arm: str
    x: float
    n: int
    effort: int = 1


@dataclass(frozen=True, kw_only=True)
class Job:
    """Trials of one recipe, as ``(n, seed)`` pairs. No result depends on how they are grouped."""

    recipe: Recipe
    trials: tuple[tuple[int, int], ...]


@dataclass(frozen=True, kw_only=True)
class Trace:
    """The kept net's running loss and P-norm at up to 32 checkpoints of its training."""

    steps: tuple[int, ...]
    loss: tuple[float, ...]
    norm: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class TrialRecord:
    """What a worker measured. A diverged trial has infinite errors; nothing is ever NaN."""

    n: int
    seed: int
    state: Literal["done", "diverged"]
    train_error: float
    test_error: float
    param_norm: float | None
    seconds: float
    extras: Mapping[str, float] = field(default_factory=dict)
    """Further finite measurements. Each becomes a column of the table and a metric in MLflow."""
    trace: Trace | None = None

    @classmethod
    def diverged(
        cls, n: int, seed: int, *, seconds: float = 0.0, extras: Mapping[str, float]
    ) -> Self:
        return cls(
            n=n,
            seed=seed,
            state="diverged",
            train_error=math.inf,
            test_error=math.inf,
            param_norm=None,
            seconds=seconds,
            extras=extras,
        )
