"""A whole spec: the sweep and its arms."""

from itertools import chain
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from nstar.errors import InputError, Problem, SpecError
from nstar.plugins.manifest import PluginManifest
from nstar.spec.arms import Arm, Label, Name, Resources, SampleRange, Samples, Sizes
from nstar.spec.axis import Axis
from nstar.spec.base import (
    AS_WRITTEN,
    DOUBLED,
    PILOT,
    REDUCED,
    REPORTED,
    Choice,
    Device,
    Model,
    Task,
    Training,
)
from nstar.spec.consistency import problems_across
from nstar.spec.drafts import drafted
from nstar.spec.errors import abridged, judged, problems_in
from nstar.spec.fields import (
    Count,
    Flag,
    Index,
    Integer,
    Positive,
    Section,
)
from nstar.spec.kinds import Offer, built_ins_marked
from nstar.spec.metrics import AnyMetric, ArmMetrics, Metrics, Unbound, as_listed
from nstar.spec.own_trials import NO_TASK
from nstar.spec.plugins import AnyTask
from nstar.spec.recipe import Recipe

if TYPE_CHECKING:
    from nstar.settings import Settings

PILOT_SEEDS = (3, 8)
"""The fewest and the most. Adding seeds beyond these changes no choice, so the cache serves."""


class SweepSpec(Section):
    """One sweep: which arms to train, on what task, along which axis."""

    model_config = ConfigDict(json_schema_extra=lambda schema: schema["required"].remove("task"))

    name: Name
    """Any text. Sweeps of one name share an MLflow experiment."""
    task: AnyTask | None
    """The input law and the target, selected by its `kind`. It can be left out if each arm has a
    `task` or a `trial` of its own."""
    dims: Sizes | None = None
    """The input dimensions to measure at. It can be left out if each arm lists some."""
    axis: Axis | None = None
    """A field to sweep in place of d. `dims` then holds one value."""
    samples: Samples = SampleRange()
    """`{min, max}` to search for n*, or a list of the exact n to run."""
    target_error: Positive = 0.1
    """The test error that defines n*, relative to the target's variance."""
    metrics: Metrics | None = None
    """Further measurements of each trained model: names, or `{kind: name, ...}` with fields."""
    metric: AnyMetric | None = None
    """The error that defines n*, in place of the task's own. Lower is better."""
    statistic: Literal["median", "mean"] = "median"
    """How the seeds of a cell combine."""
    seeds: Count = 12
    """Trials in each cell."""
    precision: Positive | None = None
    """Add seeds, where they help most, until each exponent's interval has this half-width."""
    max_seeds: Count | None = None
    """The budget of `precision`: the most trials in one cell. Unset: 16 × `seeds`, up to 1,000."""
    root_seed: Index = 0
    """Every random draw derives from it, so another value gives an independent study."""
    test_samples: Count | None = None
    """The size of each test set. Unset: 4096, or fewer where the task says so."""
    arms: Annotated[dict[Label, Arm], Field(min_length=1)]
    """The learners to compare, by label."""
    resources: Resources = Resources()
    """What each worker reserves."""
    effort_check: Flag = False
    """For a fixed `steps`: search again with more training and with less, and warn if n* falls."""
    priority: Integer = 0
    """Higher runs first, among one person's sweeps. `NSTAR_MAX_PRIORITY` caps it."""

    @classmethod
    def parse(
        cls,
        source: bytes | str,
        *,
        settings: "Settings | None" = None,
        plugins: PluginManifest | Offer | None = None,
    ) -> Self:
        """Read YAML or JSON. Raises :class:`nstar.SpecError`, naming every faulty field.

        ``plugins`` are the kinds that a service offers; without it, those of this process count.
        """
        from nstar.settings import load_settings

        spec, problems = cls.draft(source, settings or load_settings(), plugins)
        if problems:
            raise SpecError(problems)
        return spec

    @classmethod
    def draft(
        cls,
        source: bytes | str,
        settings: "Settings",
        plugins: PluginManifest | Offer | None,
    ) -> tuple[Self, list[Problem]]:
        """The spec and its faults. With any, it is fit only for finding more: see ``drafts``."""
        from nstar.spec.reading import read_document

        data = read_document(source, settings)
        if not isinstance(data, dict):
            found = "this one is empty" if data is None else "this is not a mapping"
            raise SpecError([Problem("", f"a spec sets name, task, dims and arms; {found}")])
        data.pop("$schema", None)  # a hint for editors
        spec, problems, data = judged(cls, data, context := {"plugins": plugins})
        if spec is None:
            spec = drafted(cls, Arm, data, context)
            problems = abridged(chain(problems, problems_across(spec)))
        return spec, problems

    @classmethod
    def load(cls, path: str | PathLike[str], *, settings: "Settings | None" = None) -> Self:
        """Read a YAML or JSON file."""
        from nstar.settings import load_settings

        settings = settings or load_settings()
        return cls.parse(read_spec_file(path, settings), settings=settings)

    def to_yaml(self) -> str:
        """The spec with every default filled in. :meth:`parse` reads it back unchanged."""
        from nstar.spec.writing import dump_document

        return dump_document(
            built_ins_marked(self, self.model_dump(mode="json", exclude_none=True))
        )

    def dims_of(self, arm: str) -> tuple[int, ...]:
        """The arm's values of d, ascending."""
        return tuple(sorted(self.arms[arm].dims or self.dims or ()))

    @property
    def most_seeds(self) -> int:
        """The most trials that any cell can have."""
        budget = self.max_seeds or max(min(16 * self.seeds, 1000), self.seeds)
        return budget if self.precision else self.seeds

    @property
    def axis_name(self) -> str:
        return self.axis.field if self.axis else "d"

    def values_of(self, arm: str) -> tuple[float, ...]:
        """The arm's values of x, ascending."""
        return tuple(sorted(self.axis.values)) if self.axis else self.dims_of(arm)

    def d_of(self, arm: str, x: float) -> int:
        """The size of the arm's input at x."""
        return self.dims_of(arm)[0] if self.axis else int(x)

    def task_of(self, arm: str) -> Task:
        own = self.arms[arm]
        return NO_TASK if own.trial else own.task or self.task or NO_TASK

    def metrics_of(self, arm: str) -> ArmMetrics:
        own = self.arms[arm]
        listed, defining = (
            self.metrics if own.metrics is None else own.metrics,
            own.metric or self.metric,
        )
        if isinstance(defining, Unbound) and defining in ("test_error", self.task_of(arm).metric()):
            defining = None
        return ArmMetrics(listed or (), defining)

    def error_of(self, arm: str) -> str:
        """The name of what the arm's ``test_error`` measures."""
        return self.metrics_of(arm).name or self.task_of(arm).metric()

    def samples_of(self, arm: str, x: float) -> SampleRange | tuple[int, ...]:
        """The range to search at x, or the sizes to run, ascending."""
        samples, d = self.arms[arm].samples or self.samples, self.d_of(arm, x)
        return samples.at(d) if isinstance(samples, SampleRange) else tuple(sorted(samples))

    def resources_of(self, arm: str) -> Resources:
        """What the arm's workers reserve, given the devices that its model can use."""
        own = self.arms[arm]
        resources, devices = own.resources or self.resources, own.learner.devices(own.training)
        return resources if "cuda" in devices else Resources(gpus=0)

    def checks_effort(self, arm: str, x: float) -> bool:
        """Whether the arm takes part in the effort check. A length that finds itself needs none,
        and one pass has no other."""
        training = self.sections(arm, x)["training"]
        fixed = training.gradient_trained and not (training.finds_length or training.one_pass)
        return self.effort_check and fixed

    def needs_reserve(self, task: Task) -> bool:
        """Whether any arm on the task has pilots, or anchors that all seeds share.

        All then get one split, and are tested on its rows.
        """
        firsts = (
            (a, x) for a in self.arms if self.task_of(a) == task for x in self.values_of(a)[:1]
        )
        for first in firsts:
            _, learner, training = self.sections(*first).values()
            if training.has_pilots or learner.has_fixed_anchors(task) or self.checks_effort(*first):
                return True
        return False

    def seeds_of(self, effort: float) -> int:
        fewest, most = PILOT_SEEDS
        return min(max(self.seeds, fewest), most) if effort == PILOT else self.seeds

    def sections(self, arm: str, x: float) -> dict[str, Any]:
        """The arm's task, model or trial, and training, with x in the swept field."""
        own = self.arms[arm]
        sections = {
            "task": self.task_of(arm),
            own.learner.role: own.learner,
            "training": own.training,
        }
        if axis := self.axis:
            axis.check_arm(own_trial=bool(own.trial))
            sections[axis.path[0]] = axis.applied(sections[axis.path[0]], x)
        return sections

    def resolved(self, arm: str, x: float) -> tuple[Task, Model, Training]:
        """The arm's task, model and training at x, with a number in every numeric field."""
        (task, model, training), d = self.sections(arm, x).values(), self.d_of(arm, x)
        task = task.at(d)
        return task, model.on(d, task.signature(d)).at(d), training.at(d).on(task)

    def recipe(
        self,
        arm: str,
        x: float,
        *,
        effort: float = REPORTED,
        choice: Choice = AS_WRITTEN,
        device: Device = "cpu",
    ) -> Recipe:
        """All that decides the arm's trials at x. It does not say which field was swept."""
        task, model, training = self.resolved(arm, x)
        training = training.chosen(choice)
        if effort == DOUBLED:
            training = training.doubled()
        elif effort == REDUCED:
            training = training.reduced()
        own_trial, metrics, d = self.arms[arm].trial, self.metrics_of(arm), self.d_of(arm, x)
        return Recipe(
            task=task,
            model=model,
            training=training,
            metrics=() if own_trial else tuple(metric.at(d) for metric in metrics.sections),
            metric=metrics.name,
            d=d,
            root_seed=self.root_seed,
            test_samples=0 if own_trial else self.test_samples or task.default_test_samples(),
            device=device,
            engine=model.engine(training, device),
            pilot=effort == PILOT,
            reserve=task.declared().finite and self.needs_reserve(self.task_of(arm)),
        )

    def path_of(self, arm: str, field: str) -> str:
        """Where the arm gets a field from: itself, or the sweep."""
        return field if getattr(self.arms[arm], field) is None else f"arms.{arm}.{field}"

    _metric_as_listed = field_validator("metric", mode="before")(as_listed)

    @model_validator(mode="before")
    @classmethod
    def _arms_may_bring_their_tasks(cls, data: Any, info: ValidationInfo) -> Any:
        if isinstance(data, dict) and "task" not in data and _all_have_tasks(data.get("arms")):
            (info.context or {}).get("sections", {})[id(data)] = cls
            return {"task": None, **data}
        return data

    @model_validator(mode="wrap")
    @classmethod
    def _axis_gives_its_field(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """A required field can be left out if it is the one swept."""
        try:
            return validate(data)
        except ValidationError as error:
            as_written = error
        try:
            axis = Axis.model_validate(data["axis"])
        except (KeyError, TypeError, ValidationError):
            raise as_written from None
        try:
            return validate(axis.filled(data))
        except ValidationError as error:
            raise min(error, as_written, key=lambda e: len(problems_in(e))) from None

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if problems := abridged(problems_across(self)):
            raise SpecError(problems)
        return self


def _all_have_tasks(arms: Any) -> bool:
    """Of a spec's arms as they were written. A trial makes its own."""
    written = arms.values() if isinstance(arms, dict) and arms else [None]
    fields = (dict(arm) if isinstance(arm, dict | Arm) else {} for arm in written)
    return all(arm.get("trial") or arm.get("task") for arm in fields)


def read_spec_file(path: str | PathLike[str], settings: "Settings") -> bytes:
    """The file's bytes, or just enough of them to see that it is too large."""
    try:
        with Path(path).open("rb") as file:
            return file.read(settings.max_spec_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read the spec {path}: {error.strerror}") from None
