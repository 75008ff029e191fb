"""The nouns that pass between the search, the queue and the workers."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, Self

from nstar.plugins.manifest import PluginRef
from nstar.spec.base import Device, Model, Task, Training
from nstar.spec.kinds import Plugged

NUMERICS = 1
"""Part of every trial's key. Raise it when a change alters the draws or results of all kinds."""


class Cell(NamedTuple):
    """One arm at one value x of the axis and one n. ``effort`` is 2 in the effort check."""

    arm: str
    x: float
    n: int
    effort: int = 1


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that decides a trial but its n and seed. ``d`` is the size of the input.

    A trial is stored under ``(key, n, seed)``. No name, label, axis or list order enters the
    key, so resuming, extending and repeating a sweep are one mechanism.
    """

    task: Task
    model: Model
    training: Training
    d: int
    root_seed: int
    test_samples: int
    device: Device
    engine: str

    @cached_property
    def key(self) -> str:
        # Defaults are left out, so that a field added in a later release keeps old keys valid.
        content = {
            "task": self.task.model_dump(mode="json", exclude_defaults=True),
            "model": self.model.model_dump(mode="json", exclude_defaults=True),
            "training": self.training.model_dump(
                mode="json", exclude_defaults=True, exclude={"engine"}
            ),
            "draws": [self.d, self.root_seed, self.test_samples],
            "runs_on": [self.device, self.engine],
            "numerics": [NUMERICS, self.task.numerics, self.model.numerics],
        }
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]

    @property
    def plugins(self) -> tuple[PluginRef, ...]:
        """Those of its task, model and loss that are a user's."""
        sections = (self.task, self.model, *dict(self.training).values())
        return tuple(section.plugin for section in sections if isinstance(section, Plugged))

    @property
    def user_code(self) -> bool:
        return bool(self.plugins)

    def seconds(self, n: int) -> float:
        """An estimate of one trial's time on one core."""
        return self.model.seconds(self.d, n, self.training, self.test_samples)

    def memory_bytes(self, n: int) -> float:
        """An estimate of one trial's peak memory."""
        return self.model.memory_bytes(self.d, n, self.training, self.test_samples)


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
