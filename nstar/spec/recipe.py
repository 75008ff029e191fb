"""An arm of a spec at one point of the axis, and the key that its trials are stored under."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property

from nstar.plugins.manifest import PluginRef
from nstar.spec.base import Device, Model, Task, Training
from nstar.spec.kinds import Plugged

NUMERICS = 1
"""Part of every trial's key. Raise it when a change alters the draws or results of all kinds."""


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
