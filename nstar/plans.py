"""What a sweep would cost, worked out before anything is spent."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol

from nstar.status import ArmEngine, Reply

if TYPE_CHECKING:
    from nstar.ladder import Outcome
    from nstar.spec.admission import Admitted
    from nstar.spec.base import Device
    from nstar.spec.pieces import Piece
    from nstar.spec.recipe import Recipe
    from nstar.spec.sweep import SweepSpec
    from nstar.trials import Cell, CurveKey


class PlannedTrials(Reply):
    total: int
    cached: int
    to_run: int


class Cost(Reply):
    trials: PlannedTrials
    exact: bool
    """Whether the counts are exact: for lists of n, and for a search that is wholly cached."""
    cpu_seconds: float
    """Estimated time on one CPU core. Time on a GPU is not modelled."""
    peak_memory_bytes: int
    """The estimate for the largest trial, which is what one worker needs."""


class Plan(Cost):
    seconds: float
    """Estimated time to train on `workers` idle cores, without start-up."""
    workers: int
    arms: dict[str, Cost]
    engines: tuple[ArmEngine, ...] = ()
    """What will train each arm. Where its code fails, an arm is left out, and a notice says why."""
    notices: tuple[str, ...]
    spec: dict[str, Any]
    """The spec as it would run, with defaults filled in."""


class Cache(Protocol):
    def cached_counts(self, recipe: "Recipe", seeds: int, first: int) -> Mapping[int, int]:
        """For each n, how many of the seeds in ``range(first, seeds)`` are stored."""

    def cached_outcomes(self, recipe: "Recipe", seeds: int, first: int) -> Mapping[int, "Outcome"]:
        """The cells in which all of them are."""


Examine = Callable[[dict[tuple[str, float], "Recipe"]], Mapping[tuple[str, float], "Recipe | str"]]
"""Settles recipes, by arm and x. A text in place of one is its fault."""


def make_plan(
    admitted: "Admitted", stored: Cache, examine: Examine, *, workers: int, cores_per_gpu: float
) -> Plan:
    from nstar.spec.engines import arm_engines
    from nstar.spec.placement import prefers_gpu
    from nstar.spec.surveys import sizes_fault, task_notices

    spec = admitted.spec
    recipes = {(arm, x): spec.recipe(arm, x) for arm in spec.arms for x in spec.values_of(arm)}
    faults: dict[str, str] = {}
    for (arm, x), found in examine(recipes).items():
        if isinstance(found, str):
            faults.setdefault(arm, f"Arm {arm!r} is not measured, since it fails here: {found}")
            found = recipes[arm, x]
        gpus = spec.resources_of(arm).gpus
        on_gpu = prefers_gpu(found, cores_per_gpu) if gpus == "auto" else gpus > 0
        device: Device = "cuda" if on_gpu else "cpu"
        recipes[arm, x] = found.as_examined(found.fingerprint, found.findings, device)
    counted: set[Piece] = set()
    arms = {arm: _cost(spec, arm, recipes, stored, counted) for arm in spec.arms}
    notices = [*admitted.notices, *faults.values()]
    for arm in spec.arms:
        findings = {x: recipes[arm, x].findings for x in spec.values_of(arm)}
        notices += task_notices(spec, arm, findings)
        if fault := sizes_fault(spec, arm, findings):
            notices.append(f"Arm {arm!r} will fail in part. {fault}")
    costs = arms.values()
    cpu_seconds = sum(cost.cpu_seconds for cost in costs)
    return Plan(
        trials=_trials(sum(c.trials.total for c in costs), sum(c.trials.cached for c in costs)),
        exact=all(cost.exact for cost in costs),
        cpu_seconds=cpu_seconds,
        peak_memory_bytes=max(cost.peak_memory_bytes for cost in costs),
        seconds=cpu_seconds / workers,
        workers=workers,
        arms=arms,
        engines=arm_engines(spec.axis_name, ((*at, recipe) for at, recipe in recipes.items())),
        notices=tuple(dict.fromkeys(notices)),
        spec=spec.model_dump(mode="json", exclude_none=True),
    )


def _trials(total: int, cached: int) -> PlannedTrials:
    return PlannedTrials(total=total, cached=cached, to_run=total - cached)


def _cost(
    spec: "SweepSpec",
    arm: str,
    examined: Mapping[tuple[str, float], "Recipe"],
    stored: Cache,
    counted: set["Piece"],
) -> Cost:
    """Features are charged to the first arm that needs them, and added to those ``counted``."""
    from nstar.search import planned_cells
    from nstar.spec.pieces import pieces, seconds_of

    @cache
    def recipe_of(curve: "CurveKey") -> "Recipe":
        recipe = spec.recipe(arm, curve.x, effort=curve.effort, choice=curve.choice)
        found = examined[arm, curve.x]
        return recipe.as_examined(found.fingerprint, found.findings, found.device)

    @cache
    def outcomes(curve: "CurveKey", seeds: range) -> Mapping[int, "Outcome"]:
        recipe = recipe_of(curve)
        return stored.cached_outcomes(recipe, seeds.stop, seeds.start) if recipe.settled else {}

    @cache
    def counts(curve: "CurveKey", seeds: range) -> Mapping[int, int]:
        recipe = recipe_of(curve)
        return stored.cached_counts(recipe, seeds.stop, seeds.start) if recipe.settled else {}

    def seeds_of(cell: "Cell") -> range:
        return cell.more or range(spec.seeds_of(cell.effort))

    def finished(cell: "Cell") -> "Outcome | None":
        return outcomes(cell.curve, seeds_of(cell)).get(cell.n)

    findings = {x: examined[arm, x].findings for x in spec.values_of(arm)}
    cells, exact = planned_cells(spec, arm, finished, findings)
    total, cached, memory = 0, 0, 0.0
    times: dict[tuple[CurveKey, range | None], list[float]] = {}
    for cell in cells:
        recipe, seeds = recipe_of(cell.curve), len(seeds_of(cell))
        done = counts(cell.curve, seeds_of(cell)).get(cell.n, 0)
        total, cached = total + seeds, cached + done
        if done < seeds:
            times.setdefault((cell.curve, cell.more), []).append(
                (seeds - done) * recipe.seconds(cell.n)
            )
            memory = max(memory, recipe.memory_bytes(cell.n))
    seconds = (
        max(own) if recipe_of(curve).whole_curve else sum(own) for (curve, _), own in times.items()
    )
    before = seconds_of(counted)
    counted.update(piece for curve, _ in times for piece in pieces(recipe_of(curve)))
    return Cost(
        trials=_trials(total, cached),
        exact=exact,
        cpu_seconds=sum(seconds) + seconds_of(counted) - before,
        peak_memory_bytes=int(memory),
    )
