"""What a sweep varies in place of d: one numeric field of the task, the model or the training."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, Field, WrapValidator
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from nstar.errors import Problem, SpecError
from nstar.spec.errors import choices
from nstar.spec.fields import Positive, Section, distinct

S = TypeVar("S", bound=Section)

SECTIONS = ("task", "model", "training")
WIDEST = 1e15
"""Values lie within this factor of 1, so that the search's powers of their ratios stay finite."""


def _dotted(field: str) -> str:
    section, *names = field.split(".")
    if field in ("d", "dims"):
        raise ValueError("d is swept by default; remove axis, and list the values in dims")
    if section not in SECTIONS or not names or not all(name.isidentifier() for name in names):
        raise ValueError("must name a field of task, model or training, such as model.width")
    return field


def _as_written(value: Any, check: ValidatorFunctionWrapHandler) -> Any:
    """A plug-in's untyped parameter can tell 8 from 8.0, and so can its trials' keys."""
    if not 1 / WIDEST <= check(value) <= WIDEST:
        raise ValueError(f"must be from {1 / WIDEST:g} to {WIDEST:g}, not {value:g}")
    return value


class Axis(Section):
    """Sweep one field at a fixed d."""

    field: Annotated[str, Field(max_length=200), AfterValidator(_dotted)]
    """A numeric field of `task`, `model` or `training`, such as `model.width`."""
    values: Annotated[
        tuple[Annotated[Positive, WrapValidator(_as_written)], ...],
        Field(min_length=1, max_length=10_000),
        AfterValidator(distinct),
    ]
    """The values to measure at. Each replaces whatever an arm gives for the field."""

    @property
    def section(self) -> str:
        return self.field.partition(".")[0]

    @property
    def names(self) -> list[str]:
        """The way from the section to the field."""
        return self.field.split(".")[1:]

    def applied(self, section: S, x: float) -> S:
        """The section with x in the field, not yet validated."""
        return _with(section, self.names, self.values[self.values.index(x)])

    def filled(self, spec: dict[str, Any]) -> dict[str, Any]:
        """A spec as it was written, with the first value wherever it leaves the field out."""

        def fill(part: Any, names: Sequence[str]) -> Any:
            if not isinstance(part, dict):
                return part
            name, *rest = names
            if not rest:
                return {name: self.values[0], **part}
            return {**part, name: fill(part[name], rest)} if name in part else part

        path, arms = self.field.split("."), spec.get("arms")
        if isinstance(arms, dict):
            spec = {**spec, "arms": {label: fill(arm, path) for label, arm in arms.items()}}
        return fill(spec, path)


def _with(section: Any, names: Sequence[str], x: float) -> Any:
    name, *rest = names
    fields = dict(section) if isinstance(section, Section) else {}
    if name not in fields:
        allowed = [field for field in fields if field not in ("kind", "plugin")]
        raise SpecError([Problem("", f"there is no field {name!r}{choices(name, allowed)}")])
    return section.model_copy(update={name: _with(fields[name], rest, x) if rest else x})
