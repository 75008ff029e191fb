"""The building blocks of a spec: strict numbers, and settings that follow d.

A field typed ``CountOfD`` or ``PositiveOfD`` holds a number or a :class:`Scaled`. Type checkers
see the number, which is what it is once :meth:`Section.at` has resolved it.
"""

import math
from collections import Counter
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    GetCoreSchemaHandler,
    Tag,
    ValidationInfo,
    model_validator,
)
from pydantic_core import core_schema

LARGEST_INTEGER = 2**31 - 1

A = TypeVar("A")
B = TypeVar("B")


def _whole(value: Any) -> Any:
    """Let ``2e4`` and ``16.0`` stand for integers."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _yes_or_no(value: Any) -> Any:
    words = {"yes": True, "on": True, "no": False, "off": False}
    return words.get(value.lower(), value) if isinstance(value, str) else value


def plain(x: float) -> float:
    """A whole x as an integer, so that it prints as 64 and not as 64.0."""
    return int(x) if x < 2**53 and x == int(x) else x


def rounded(x: float) -> float:
    """Two x that agree here, as 0.3 and 0.1 + 0.2 do, are one value of the axis."""
    return plain(float(f"{x:.12g}"))


def distinct(values: tuple[float, ...]) -> tuple[float, ...]:
    if repeated := [value for value, count in Counter(values).items() if count > 1]:
        raise ValueError(f"lists {repeated[0]} more than once")
    return values


Integer = Annotated[
    int, Field(strict=True, ge=-LARGEST_INTEGER, le=LARGEST_INTEGER), BeforeValidator(_whole)
]
Index = Annotated[int, Field(strict=True, ge=0, le=LARGEST_INTEGER), BeforeValidator(_whole)]
Count = Annotated[int, Field(strict=True, ge=1, le=LARGEST_INTEGER), BeforeValidator(_whole)]
Real = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Positive = Annotated[float, Field(strict=True, allow_inf_nan=False, gt=0)]
NonNegative = Annotated[float, Field(strict=True, allow_inf_nan=False, ge=0)]
Flag = Annotated[bool, Field(strict=True), BeforeValidator(_yes_or_no)]


class Section(BaseModel):
    """A part of a spec. It is frozen, and refuses fields that it does not know."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _remembered(cls, data: Any, info: ValidationInfo) -> Any:
        # Errors do not say which class refused a field, and a refusal lists the ones it allows.
        if info.context and "sections" in info.context:
            info.context["sections"][id(data)] = cls
        return data

    def at(self, d: int) -> Self:
        """This section with every setting that follows d replaced by its value at d."""
        return self.model_validate({name: _resolve(value, d) for name, value in self})


class Scaled(Section):
    """A setting that follows d: `scale * d**power`, clamped to `min` and `max`."""

    scale: Real = 1.0
    power: Annotated[Real, Field(ge=-16, le=16)] = 1.0
    min: Real | None = None
    max: Real | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min:g}) is above max ({self.max:g})")
        return self

    def value(self, d: int) -> float:
        value = self.scale * float(d) ** self.power
        value = value if self.min is None else max(value, self.min)
        return value if self.max is None else min(value, self.max)


class ScaledInteger(Scaled):
    """A whole number that follows d: `scale * d**power`, clamped and then rounded."""

    def value(self, d: int) -> float:
        value = super().value(d)
        return math.floor(value + 0.5) if math.isfinite(value) else value


def _resolve(value: Any, d: int) -> Any:
    if isinstance(value, Scaled):
        return value.value(d)
    if isinstance(value, Section):
        return value.at(d)
    if isinstance(value, tuple | list):
        return tuple(_resolve(item, d) for item in value)
    return value


class FollowsD:
    """Last in an ``Annotated`` number, lets a :class:`Scaled` stand in its place."""

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> core_schema.CoreSchema:
        scaled = handler.generate_schema(ScaledInteger if source is int else Scaled)
        return core_schema.tagged_union_schema(
            {"<number>": handler(source), "<scaled>": scaled},
            discriminator=lambda v: "<scaled>" if isinstance(v, dict | Scaled) else "<number>",
        )


CountOfD = Annotated[Count, FollowsD()]
RealOfD = Annotated[Real, FollowsD()]
PositiveOfD = Annotated[Positive, FollowsD()]
NonNegativeOfD = Annotated[NonNegative, FollowsD()]


def one_or_list(value: Any) -> str:
    return "<list>" if isinstance(value, list | tuple) else "<one>"


# Unions whose branch follows from the value's form, so that a fault is reported for that one only.
# Tags in angle brackets are left out of the paths in errors.
OneOrList = Annotated[
    Annotated[A, Tag("<one>")] | Annotated[B, Tag("<list>")], Discriminator(one_or_list)
]
WordOr = Annotated[
    Annotated[A, Tag("<word>")] | Annotated[B, Tag("<other>")],
    Discriminator(lambda value: "<word>" if isinstance(value, str) else "<other>"),
]
