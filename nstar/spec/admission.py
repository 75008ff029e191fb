"""What a service checks and fixes in a spec before it queues it: files, and limits."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from pydantic import ByteSize

from nstar.data.places import Places
from nstar.errors import DataFileError, InputError, Problem, SpecError
from nstar.settings import Settings
from nstar.spec.arms import Arm, SampleRange
from nstar.spec.base import DOUBLED, PILOT, REPORTED, Choice, Task
from nstar.spec.consistency import MOST_CURVES, count_curves, possible_values, problems_across
from nstar.spec.drafts import Unknown, known, without
from nstar.spec.errors import abridged, validated
from nstar.spec.fields import Scaled
from nstar.spec.kinds import Plugged
from nstar.spec.losses import loss_problem
from nstar.spec.pieces import stored_bytes
from nstar.spec.recipe import Recipe
from nstar.spec.sweep import SweepSpec
from nstar.spec.training import GradientTraining

CELLS_PER_SEARCH = 12
"""What one search for n* counts as, against the limit on trials."""
CELLS_DEEPENED = 3
"""The same for the cells at one x to which `precision` adds seeds."""

Holder = TypeVar("Holder", SweepSpec, Arm)
Find = Callable[..., Path]
"""Gives the path of a file that a spec names, as `Places.find` does."""


class NamedFile(NamedTuple):
    name: str
    sha256: str | None
    may_be_folder: bool


def file_of(task: Task) -> NamedFile | None:
    if isinstance(task, Plugged) or not (name := getattr(task, "file", None)):
        return None
    return NamedFile(name, getattr(task, "sha256", None), getattr(task, "takes_folders", False))


@dataclass(frozen=True)
class Admitted:
    """The spec as it will run, and a sentence for each way in which it was changed."""

    spec: SweepSpec
    notices: tuple[str, ...]
    on_disk: Mapping[str, Path] = field(default_factory=dict)
    """By digest, those of its files that were found on this machine, and may not be stored yet."""


def admit(
    spec: SweepSpec, settings: Settings, found: Iterable[Problem] = (), find: Find | None = None
) -> Admitted:
    """Raises :class:`SpecError` for a spec past a limit, or one whose files cannot be used.

    ``found`` are the faults of a draft. They are raised together with those of its sound parts.
    Without ``find``, files are those of the data folder.
    """
    problems = [*found, *known(_count_problems, spec, settings)]
    if count_curves(spec) > MOST_CURVES:
        raise SpecError(abridged(problems))
    paths: dict[Task, Path] = {}
    find = find or Places(settings.data_folder).find
    pinned, unusable = _pinned(spec, find, paths, sound=not problems)
    if pinned is not spec:  # a file's shape can rule out a d or a model
        problems += [*unusable, *abridged(problems_across(spec := pinned))]
    arms = dict(spec.arms)
    cuts: list[str] = []
    for label in spec.arms:
        values = list(known(possible_values, spec, label) if problems else spec.values_of(label))
        problems += known(_target_problems, spec, label, values)
        try:
            samples, notice = _fitted_samples(spec, label, values, settings)
        except SpecError as error:
            problems += error.problems
            continue
        except (Unknown, InputError):  # it depends on a faulty field, or on an arm without the axis
            continue
        if notice:
            arms[label] = arms[label].model_copy(update={"samples": samples})
            cuts.append(notice)
    if problems:
        raise (DataFileError if unusable else SpecError)(abridged(problems))
    stored = _disk_notices(spec, settings)
    read = (note for task in tasks_of(spec) if task in paths for note in task.notices(paths[task]))
    return Admitted(spec.model_copy(update={"arms": arms}), (*read, *cuts, *stored))


def tasks_of(spec: SweepSpec) -> list[Task]:
    """Each task that an arm has, once, as far as it is sound."""
    each = (known(lambda label: [spec.task_of(label)], label) for label in spec.arms)
    return list({task: None for found in each for task in found})


def _disk_notices(spec: SweepSpec, settings: Settings) -> list[str]:
    """A full disk would stop every sweep, so features past the limit are refused."""
    size, limit = stored_bytes(spec), settings.max_feature_bytes
    if size > limit:
        message = (
            f"their features would take {_size(size)} of disk; the limit is {_size(limit)} "
            "(NSTAR_MAX_FEATURE_BYTES). Use more pooling, fewer anchors in the last layer, "
            "or fewer arms"
        )
        raise SpecError([Problem("arms", message)])
    return [f"Features take {_size(size)} of disk, until `nstar prune`."] if size else []


def _count_problems(spec: SweepSpec, settings: Settings) -> Iterator[Problem]:
    if len(spec.arms) > settings.max_arms:
        message = f"there are {len(spec.arms)}; the limit is {settings.max_arms} (NSTAR_MAX_ARMS)"
        yield Problem("arms", message)
    if spec.seeds > settings.max_seeds:
        yield Problem("seeds", f"must be at most {settings.max_seeds} (NSTAR_MAX_SEEDS)")
        return
    if spec.most_seeds > settings.max_seeds:
        yield Problem("max_seeds", f"must be set to at most {settings.max_seeds} (NSTAR_MAX_SEEDS)")
        return
    if count_curves(spec) > MOST_CURVES:
        return
    trials = sum(count for label in spec.arms for count in known(_trial_counts, spec, label))
    if trials > settings.max_trials:
        yield Problem(
            "seeds",
            f"the sweep has about {trials:,} trials; the limit is {settings.max_trials:,} "
            "(NSTAR_MAX_TRIALS). Use fewer seeds, dims, samples or arms",
        )


def _trial_counts(spec: SweepSpec, label: str) -> Iterator[int]:
    arm = spec.arms[label]
    samples = arm.samples or spec.samples
    cells = CELLS_PER_SEARCH if isinstance(samples, SampleRange) else len(samples)
    yield cells * spec.seeds * len(spec.values_of(label))
    for x in possible_values(spec, label):
        checked, training = spec.checks_effort(label, x), arm.training
        yield 2 * checked * cells * spec.seeds
        if isinstance(training, GradientTraining):
            rates = len(training.piloted_rates)
            contests = checked + rates * (rates > 1 or training.finds_length)
            yield contests * CELLS_PER_SEARCH * spec.seeds_of(PILOT)
        yield min(cells, CELLS_DEEPENED) * (spec.most_seeds - spec.seeds)


def _pinned(
    spec: SweepSpec, find: Find, paths: dict[Task, Path], *, sound: bool
) -> tuple[SweepSpec, list[Problem]]:
    """The spec with what its files hold, and the faults of those that cannot be used.

    ``paths`` is told where the file of each pinned task lies.
    """
    problems: list[Problem] = []

    def pin(holder: Holder, path: str) -> Holder:
        try:
            if (task := holder.task) is None:
                return holder
            found = task.for_pilots() if sound and spec.needs_reserve(task) else task
            file = None
            if named := file_of(found):
                found, file = _with_file(found, named, find)
            if found is task:
                return holder
            checked = validated(type(found), found.model_dump(), {})
            paths.update({checked: file} if file else {})
            return holder.model_copy(update={"task": checked})
        except Unknown:
            return holder
        except SpecError as error:
            problems.extend(problem.under(path) for problem in error.problems)
            return without(holder, "task")

    pinned = pin(spec, "task")
    arms = {label: pin(arm, f"arms.{label}.task") for label, arm in spec.arms.items()}
    same = all(arms[label] is arm for label, arm in spec.arms.items())
    return pinned if same else pinned.model_copy(update={"arms": arms}), problems


def _with_file(task: Task, named: NamedFile, find: Find) -> tuple[Task, Path]:
    try:
        path = find(named.name, named.sha256, allow_folder=named.may_be_folder)
    except InputError as error:
        raise SpecError([Problem("file", str(error))]) from None
    try:
        return task.pinned(path), path
    except SpecError as error:  # a copy in a cache is not called what its user calls it
        names = repr(path.name), repr(named.name)
        raise SpecError(
            Problem(p.path, p.message.replace(*names)) for p in error.problems
        ) from None


def _target_problems(spec: SweepSpec, label: str, values: Iterable[float]) -> Iterator[Problem]:
    """Whether a table has classes is known only once it is read."""
    for x in values:
        task, _, training = spec.resolved(label, x)
        if task.class_count():
            if task.noise > 1:
                message = "for classes, is the share of labels drawn again, and must be at most 1"
                yield Problem(f"{spec.path_of(label, 'task')}.noise", message)
        elif isinstance(training, GradientTraining) and (
            problem := loss_problem(training.loss, signs=True)
        ):
            yield Problem(f"arms.{label}.training.loss", problem)


def _fitted_samples(
    spec: SweepSpec, label: str, values: Iterable[float], settings: Settings
) -> tuple[SampleRange | tuple[int, ...], str | None]:
    """The arm's samples, cut to the rows and the memory there are, with a notice if they were."""
    samples = spec.arms[label].samples or spec.samples
    path, limit = spec.path_of(label, "samples"), settings.max_trial_memory
    caps: list[tuple[int, str]] = []
    least = 0
    for x in values:
        recipe = _largest_recipe(spec, label, x)
        sizes = spec.samples_of(label, x)
        low, high = (sizes[0], sizes[-1]) if isinstance(sizes, tuple) else (sizes.min, sizes.max)
        least, where = max(least, low), f"{spec.axis_name}={x}"
        if (held_out := recipe.task.most_test_samples()) and (spec.test_samples or 0) > held_out:
            raise SpecError([Problem("test_samples", f"the task holds out only {held_out} rows")])
        rows = recipe.task.most_samples()
        if rows is not None and rows < high:
            if rows < low:
                message = f"the smallest n is {low}, but the data has only {rows} training rows"
                raise SpecError([Problem(path, message)])
            caps.append((rows, f"the data has {rows} training rows"))
            high = max(n for n in sizes if n <= rows) if isinstance(sizes, tuple) else rows
        if recipe.memory_bytes(high) > limit:
            if isinstance(sizes, tuple) or recipe.memory_bytes(low) > limit:
                n = high if isinstance(sizes, tuple) else low
                message = (
                    f"one trial at {where}, n={n} needs about {_size(recipe.memory_bytes(n))} of "
                    f"memory; the limit is {_size(limit)} (NSTAR_MAX_TRIAL_MEMORY). "
                    "Use a smaller d, n, model or test_samples"
                )
                raise SpecError([Problem(f"arms.{label}", message)])
            most = bisect_right(range(1, high), float(limit), key=recipe.memory_bytes)
            caps.append((most, f"a larger n at {where} needs over {_size(limit)} of memory"))
    if not caps:
        return samples, None
    cap, reason = min(caps)
    notice = f"Arm {label!r} stops at n={cap}: {reason}."
    if isinstance(samples, tuple):
        return tuple(n for n in samples if n <= cap), notice
    lowered = {"max": _capped(samples.max, cap)}
    if least > cap:
        lowered["min"] = _capped(samples.min, cap)
    return samples.model_copy(update=lowered), notice


def _largest_recipe(spec: SweepSpec, label: str, x: float) -> Recipe:
    """The one that needs most memory, of all that the search may ask for."""
    *_, training = spec.resolved(label, x)
    if not isinstance(training, GradientTraining):
        return spec.recipe(label, x)
    choice = Choice(training.max_steps if training.finds_length else 0, training.piloted_rates[0])
    effort = DOUBLED if spec.checks_effort(label, x) else REPORTED
    return spec.recipe(label, x, effort=effort, choice=choice)


def _capped(size: int | Scaled, cap: int) -> int | Scaled:
    if not isinstance(size, Scaled):
        return min(size, cap)
    least = size.min and min(size.min, float(cap))
    return size.model_copy(update={"min": least, "max": float(min(size.max or cap, cap))})


def _size(size: float) -> str:
    return ByteSize(min(size, 1e30)).human_readable(separator=" ")
