"""What the rest of nstar may ask of any task, model or training, whatever its kind.

Methods that take ``d`` are called on sections already resolved at that d. They run in the API
for every submission, so they must be quick, and must not allocate in proportion to d.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Discriminator, Field, Tag

from nstar.errors import Problem
from nstar.plugins.annotations import signature_of
from nstar.plugins.registry import Role, built_in
from nstar.spec.fields import Flag, FollowsD, NonNegative, Section

Device = Literal["cpu", "cuda"]
Standardize = Annotated[
    Annotated[Literal["target"], Tag("<word>")] | Annotated[Flag, Tag("<other>")],
    Discriminator(lambda value: "<word>" if value == "target" else "<other>"),
]

BLIND_REACH = 2048
"""A peak that is only suspected is looked for up to this n, where even a cubic fit is cheap."""


class KindSection(Section):
    """A task, model or loss: a section whose ``kind`` names a registered definition."""

    role: ClassVar[Role]
    numerics: ClassVar[int] = 1
    """A task's and a model's are in every trial's key. Raise it when a change alters results."""

    kind: str

    def problems(self, d: int) -> Iterator[Problem]:
        """Why it is impossible at d. An empty path blames d itself."""
        yield from ()


@dataclass(frozen=True, kw_only=True)
class Signature:
    """What a task's samples are. Learners, metrics and the coding of labels follow from it."""

    shape: tuple[int, ...]
    """Of one input."""
    dtype: Literal["float32", "int64"] = "float32"
    """Of the inputs, as a module gets them. Floats may be drawn at a higher precision."""
    vocabulary: int | None = None
    """How many kinds of token there are, where the inputs are known to be tokens from 0."""
    classes: int | None = None
    targets: int = 1
    """How many amounts there are to predict, where there are no classes."""
    guessed: bool = False
    """Whether it only stands in for a user's task, until a worker has run that."""

    @property
    def target(self) -> Literal["amount", "binary", "multiclass"]:
        return "amount" if not self.classes else "binary" if self.classes == 2 else "multiclass"

    @property
    def outputs(self) -> int:
        """The number of classes or of targets, which a model may ask for."""
        return self.classes or self.targets

    @property
    def columns(self) -> int:
        """The fewest numbers that a model must predict: one will do for two classes."""
        return 1 if self.classes == 2 else self.outputs


class Declared(NamedTuple):
    """What a task's decorator and parameters say, which is known without running it."""

    classify: bool | None
    finite: bool


@cache
def _declared(kind: str) -> Declared:
    found = built_in("task")[kind]
    draws = {"n", "root_seed"} & signature_of(found.definition).parameters.keys()
    return Declared(found.classify, finite=not draws)


class Task(KindSection):
    """An input law and a target."""

    role: ClassVar[Role] = "task"

    noise: Annotated[NonNegative, Field(le=1e6), FollowsD()] = 0.0
    """The standard deviation of the label noise, relative to the target's. For classes, the share
    of the training labels that are drawn again, from all classes alike."""
    standardize: Standardize = False
    """Centre and scale each input and a numeric target, by the n training samples alone. `target`
    leaves the inputs as they are. Built-in models see to their target whatever this says."""

    def standardized(self) -> bool | Literal["target"]:
        return self.standardize

    def declared(self) -> Declared:
        plugin = getattr(self, "plugin", None)
        return Declared(plugin.classify, plugin.finite) if plugin else _declared(self.kind)

    def for_pilots(self) -> Self:
        """This task with samples set aside for pilot trials, if it has only so many."""
        return self

    def pinned(self, path: Path) -> Self:
        """This task with what its `file`, which lies at ``path``, settles: a hash and a size.

        Called once, at submission. Raises ``SpecError`` with paths that start at the task.
        """
        return self

    def class_count(self) -> int | None:
        """None where the target is an amount, and 2 where only a worker can count them."""
        return 2 if self.declared().classify else None

    def signature(self, d: int) -> Signature:
        """A worker corrects it for a task that does not declare its samples."""
        return Signature(shape=(d,), classes=self.class_count(), guessed=hasattr(self, "plugin"))

    def metric(self) -> str:
        """The name of what ``test_error`` measures."""
        return "error_rate" if self.class_count() else "relative_mse"

    def notices(self, path: Path) -> tuple[str, ...]:
        """Sentences on how the task's file was read, shown once at submission."""
        return ()

    def has_validation(self) -> bool:
        """Whether there are held-out samples, apart from the test set, for an oracle."""
        return not self.declared().finite

    def most_test_samples(self) -> int | None:
        """The largest test set on offer, if there is one."""
        return None

    def shared_test_rows(self) -> int | None:
        """How many independent rows or groups all seeds' test sets come from, if they share any."""
        return None

    def default_test_samples(self) -> int:
        return 4096

    def most_samples(self) -> int | None:
        """The largest training set on offer, if there is one."""
        return None

    def most_pilot_samples(self) -> int | None:
        """The same for pilot trials, which see no sample that a reported trial is tested on."""
        return self.most_samples()


class SampledTask(Task):
    """A function of n, d and rng, whose target is in units of its own."""

    numerics: ClassVar[int] = 2

    def standardized(self) -> bool | Literal["target"]:
        """A function with a parameter of this name sees to it itself."""
        return "standardize" not in getattr(self, "arguments", ()) and self.standardize


class Choice(NamedTuple):
    """What pilot trials try or choose for a training. 0 leaves a setting as the spec has it."""

    steps: int = 0
    lr: float = 0.0
    settled: bool = False
    """Whether both longer and shorter training were tried, and did no better."""


AS_WRITTEN = Choice()

PILOT, REDUCED, REPORTED, DOUBLED = 0, 0.5, 1, 2
"""The efforts of trials: for choosing a training, for n*, and either side of it for the check."""


class Training(Section):
    """How a model is fitted. This base is for models that have nothing to set."""

    gradient_trained: ClassVar[bool] = False

    @property
    def finds_length(self) -> bool:
        """Whether pilot trials choose how long it lasts."""
        return False

    @property
    def has_pilots(self) -> bool:
        """Whether pilot trials choose anything for it."""
        return False

    @property
    def follows_samples(self) -> bool:
        """Whether its length or its stopping time depends on n.

        A poor fit to the training set is then no sign that more samples would not help.
        """
        return False

    @property
    def whole_curve(self) -> bool:
        """Whether the trial at a smaller n is the start of that at a larger one."""
        return False

    def chosen(self, choice: Choice) -> Self:
        """With the choice filled in, and nothing left open that a worker needs."""
        return self

    def on(self, task: Task) -> Self:
        """With the defaults that follow from the task filled in."""
        return self

    def keyed(self) -> dict[str, Any]:
        """What enters a trial's key."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude={"engine"})

    def doubled(self) -> Self:
        """The training of the effort check."""
        return self

    def reduced(self) -> Self:
        """Its shorter training, unless pilot trials choose that."""
        return self

    def of_any_length(self) -> Self:
        """The same, with fixed values for what cannot change how its code behaves or compiles."""
        return self

    def disclosures(self) -> tuple[str, ...]:
        """Sentences that must stand beside any result of this training."""
        return ()


class Model(KindSection):
    """A family of functions. Its methods take a ``training`` of its own ``training_type``."""

    role: ClassVar[Role] = "model"
    builds: ClassVar[Literal["module", "estimator", "curve", "trial"]]
    """What its definition returns."""
    training_type: ClassVar[type[Training]] = Training
    whole_curve: ClassVar[bool] = False
    """Whether one fit serves every n, so that a job should hold all the n of a seed."""

    def on(self, d: int, signature: Signature) -> Self:
        """Bound to a task's samples, if it takes its shape from them. This comes before ``at``."""
        return self

    def arm_problems(self, d: int, task: Task, training: Any) -> Iterator[Problem]:
        """Why this model does not go with the task or the training. Paths start at the arm."""
        yield from ()

    def has_fixed_anchors(self, task: Task) -> bool:
        """Whether all seeds share something that it takes from inputs that none is tested on."""
        return False

    def reading_costs(self, d: int, task: Task, inputs: int) -> tuple[float, float]:
        """The seconds and bytes that so many inputs take on this task, beyond those on any."""
        return 0.0, 0.0

    def centres_target(self) -> bool:
        """Whether a built-in model centres a target in units of its own, besides scaling it."""
        return True

    def devices(self, training: Any) -> tuple[Device, ...]:
        """Where it can be fitted."""
        return ("cpu", "cuda")

    def engine(self, training: Any, device: Device) -> str:
        """The name of what fits it, which is part of a trial's key."""
        raise NotImplementedError

    def memory_bytes(self, d: int, n: int, training: Any, test_samples: int) -> float:
        """An estimate of the peak memory of one trial. It must not fall as n grows."""
        raise NotImplementedError

    def seconds(self, d: int, n: int, training: Any, test_samples: int) -> float:
        """An estimate of one trial's time on one core, for plans and for sizing jobs.

        With ``whole_curve``, it is the time of a seed's whole curve up to n.
        """
        raise NotImplementedError

    def seeds_per_pack(self, training: Any) -> int:
        """Jobs waste least with a multiple of this many seeds at each n."""
        return 1

    def disclosures(self) -> tuple[str, ...]:
        """Sentences that must stand beside any result of this model, such as a prior."""
        return ()

    def peaks(self, d: int, training: Any) -> tuple[int, ...]:
        """The sizes at which its error may peak again. Empty if a tuned penalty rules that out."""
        return (d,)

    def expected_samples(self, d: int, task: Task, target_error: float) -> float | None:
        """A rough n* for plans, before any trial has run. It never steers the search."""
        return None

    def theory_gains(self, d: int, task: Task, baseline: "Model") -> dict[str, float]:
        """By name, what theory predicts for the baseline's n* over this model's."""
        return {}

    def theory_exponent(self, task: Task) -> float | None:
        """The slope of log n* against log d that theory predicts on the task, if any."""
        return None
