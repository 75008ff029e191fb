"""An arm of a spec at one point of the axis, and the key that its trials are stored under."""

import hashlib
import json
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from nstar.data.splits import Sizes
from nstar.plugins.manifest import PluginRef
from nstar.spec.base import Device, Model, Signature, Task, Training
from nstar.spec.costs import NetCosts
from nstar.spec.findings import Findings, Fingerprint, Size
from nstar.spec.inputs import ShapedModel
from nstar.spec.kinds import Plugged
from nstar.spec.metrics import Metric
from nstar.spec.models import ModuleModel

NUMERICS = 1
"""Part of every trial's key. Raise it when a change alters the draws or results of all kinds."""
GPU_NUMERICS = 1
"""The same for modules on a GPU alone."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that decides a trial but its n and seed. ``d`` is the size of the input.

    A trial is stored under ``(key, n, seed)``. No name, label, axis or list order enters the
    key, so resuming, extending and repeating a sweep are one mechanism.
    """

    task: Task
    model: Model
    training: Training
    metrics: tuple[Metric, ...] = ()
    metric: str | None = None
    """What stands for the test error: one of the metrics, or a key that an own trial returns."""
    d: int
    root_seed: int
    test_samples: int
    device: Device
    engine: str
    fingerprint: Fingerprint | None = None
    findings: Findings | None = None
    pilot: bool = False
    """Whether its trials are for choosing a training. They draw from seeds of their own."""
    reserve: bool = False
    """Whether a finite population keeps points that are never tested on, for pilot trials."""
    classes: int | None = None
    """Set by a worker, for trials whose samples hold more classes than the task first showed."""

    @cached_property
    def key(self) -> str:
        # Defaults are left out, so that a field added in a later release keeps old keys valid.
        content: dict[str, Any] = {
            "task": self.task.model_dump(mode="json", exclude_defaults=True),
            "model": self.model.model_dump(mode="json", exclude_defaults=True),
            "training": self.training.keyed(),
            "draws": [self.d, self.root_seed, self.test_samples, *["pilot"] * self.pilot],
            "runs_on": [self.device, self.engine],
            "numerics": [NUMERICS, self.task.numerics, self.model.numerics],
        }
        if self.reserve:
            content["reserve"] = True
        if self.task.declared().classify:
            content["classify"] = True
        measures = {m.kind: m.model_dump(mode="json", exclude_defaults=True) for m in self.metrics}
        if measures or self.metric:
            content["metrics"] = [measures, self.metric]
        if self.fingerprint:
            content["code"] = self.fingerprint.digest
            by_role = content["training"] | content | {"trial": content["model"]}
            for own in self.users_sections:
                del (measures[own.kind] if own.role == "metric" else by_role[own.role])["plugin"]
        if (self.device, self.engine) == ("cuda", "module"):
            content["gpu_numerics"] = GPU_NUMERICS
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]

    @property
    def users_sections(self) -> tuple[Plugged, ...]:
        """Those of its task, model, loss and metrics that are a user's."""
        sections = (self.task, self.model, *dict(self.training).values(), *self.metrics)
        return tuple(section for section in sections if isinstance(section, Plugged))

    @property
    def plugins(self) -> tuple[PluginRef, ...]:
        return tuple(section.plugin for section in self.users_sections)

    @property
    def user_code(self) -> bool:
        return bool(self.plugins)

    @property
    def users_learner(self) -> bool:
        """Whether its model or its loss is a user's."""
        return any(section.role in ("model", "loss") for section in self.users_sections)

    @cached_property
    def subject(self) -> Self:
        """What a worker examines. Recipes that differ only in how long they train share it."""
        plain = self.training.of_any_length()
        engine = getattr(plain, "engine", "")  # as it is asked for
        unexamined: dict[str, Any] = {"fingerprint": None, "findings": None, "pilot": False}
        return replace(self, training=plain, device="cpu", engine=engine, **unexamined)

    @property
    def settled(self) -> bool:
        """Whether its key is final. Until then, no trial may be looked up or stored under it."""
        unknown = self.user_code or self.needs_findings or self.task.declared().finite
        return self.findings is not None or not unknown

    @property
    def needs_findings(self) -> bool:
        """Whether only a worker can tell what trains the model, and at what cost."""
        if isinstance(self.model, ModuleModel):
            return not self.model.known_to_compile(self._training)
        return isinstance(self.model, Plugged)

    @property
    def may_compile(self) -> bool:
        """Whether it takes the fused engine if nothing in its code prevents that."""
        wanted = isinstance(self.model, ModuleModel) and self._training.engine != "module"
        return wanted and self.device == "cpu"

    def with_findings(self, findings: Findings) -> Self:
        """The recipe on the engine that these call for."""
        if not self.may_compile:
            engine = self.model.engine(self.training, self.device)
        else:
            engine = "module" if findings.obstacle else "fused"
        return replace(self, findings=findings, engine=engine)

    def as_examined(
        self, fingerprint: Fingerprint | None, findings: Findings | None, device: Device
    ) -> Self:
        """On that device, with what was found of any recipe that has the same ``subject``."""
        engine = self.model.engine(self.training, device)
        recipe = replace(self, fingerprint=fingerprint, findings=None, device=device, engine=engine)
        return recipe.with_findings(findings) if findings else recipe

    @property
    def signature(self) -> Signature:
        """As far as it is known."""
        survey = self.findings and self.findings.task
        return survey.signature if survey else self.task.signature(self.d)

    @property
    def _population(self) -> Sizes | None:
        return self.findings.task.rows if self.findings and self.findings.task else None

    def most_samples(self) -> int | None:
        """The largest training set on offer, if there is one and it is known."""
        return rows.train if (rows := self._population) else self.task.most_samples()

    def most_pilot_samples(self) -> int | None:
        return rows.pilot_train if (rows := self._population) else self.task.most_pilot_samples()

    def shared_test_rows(self) -> int | None:
        return rows.shared if (rows := self._population) else self.task.shared_test_rows()

    @property
    def size(self) -> Size | None:
        """The model's, if it is known."""
        model = self.model.on(self.d, self.signature)
        declared = model.size(self.d) if isinstance(model, ModuleModel) else None
        return declared or (self.findings.size if self.findings else None)

    @property
    def width(self) -> int:
        """What stands for d in a built-in model's costs and peaks: the numbers in one input."""
        if not isinstance(self.model, ShapedModel):
            return self.d
        if isinstance(self.model, ModuleModel):  # it makes tokens one-hot a batch at a time
            return math.prod(self.signature.shape)
        return self.model.on(self.d, self.signature).input_width(self.d)

    @property
    def whole_curve(self) -> bool:
        """Whether one fit serves every n, so that a job should hold all the n of a seed."""
        return self.model.whole_curve or self.training.whole_curve

    def seconds(self, n: int) -> float:
        """An estimate of one trial's time on one core."""
        if self.findings and (fit := self.findings.fit_seconds):
            return fit[0] + n * fit[1]
        reading, _ = self.model.reading_costs(self.d, self.task, n + self.test_samples)
        return reading + self._costs.seconds(self.width, n, self._training, self.test_samples)

    def memory_bytes(self, n: int) -> float:
        """An estimate of one trial's peak memory."""
        _, reading = self.model.reading_costs(self.d, self.task, n + self.test_samples)
        return reading + self._costs.memory_bytes(self.width, n, self._training, self.test_samples)

    def seeds_per_pack(self) -> int:
        """Jobs waste least with a multiple of this many seeds at each n."""
        return self._costs.seeds_per_pack(self._training)

    @property
    def _training(self) -> Any:
        """Its type is the model's ``training_type``."""
        return self.training

    @property
    def _costs(self) -> Model | NetCosts:
        if not isinstance(self.model, ModuleModel):
            return self.model
        return NetCosts(
            net=self.size or Size(0, 0, 0),  # until it is measured, the data alone counts
            compiled=self.engine == "fused",
            step_seconds=self.findings.step_seconds if self.findings else None,
        )
