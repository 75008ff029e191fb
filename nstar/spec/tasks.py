"""The tasks of Wang and Wu."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from nstar.errors import Problem
from nstar.spec.base import Task
from nstar.spec.fields import Integer, PositiveOfD, WordOr

MOST_COORDINATES = 64

SparseFunction = Literal["product", "sum", "sum_of_squares", "max", "centred_product"]
Coordinate = WordOr[Literal["middle", "random"], Integer]


class Separation(Task):
    """The product of two sums of differences of squares, on standard normal inputs."""

    kind: Literal["separation"]
    truncation: PositiveOfD = 10.0
    """The target is clipped to plus or minus this."""

    def problems(self, d: int) -> Iterator[Problem]:
        if d % 4:
            nearest = max(1, round(d / 4)) * 4
            yield Problem("", f"separation needs a multiple of 4, not d={d}; try {nearest}")


class Sparse(Task):
    """A function of a few coordinates of u, uniform on [0, 1]^d. Learners see u standardised."""

    kind: Literal["sparse"]
    function: SparseFunction = "product"
    """`centred_product` multiplies the u - 1/2, so that no coordinate says anything alone."""
    coordinates: Annotated[
        tuple[Coordinate, ...], Field(min_length=1, max_length=MOST_COORDINATES)
    ] = (0, -1)
    """Indices from 0; -1 is the last. `middle` is d // 2. `random` is drawn anew for each seed."""

    def fixed_coordinates(self, d: int) -> list[int]:
        """The coordinates that are not random, as indices from 0."""
        named = (c for c in self.coordinates if c != "random")
        return [d // 2 if isinstance(c, str) else c % d for c in named]

    def problems(self, d: int) -> Iterator[Problem]:
        outside = [
            Problem(f"coordinates[{place}]", f"{c} is not between {-d} and {d - 1}, at d={d}")
            for place, c in enumerate(self.coordinates)
            if isinstance(c, int) and not -d <= c < d
        ]
        repeated = [c for c, count in Counter(self.fixed_coordinates(d)).items() if count > 1]
        if outside:
            yield from outside
        elif repeated:
            yield Problem("coordinates", f"input {repeated[0]} is named more than once at d={d}")
        elif len(self.coordinates) > d:
            yield Problem("coordinates", f"{len(self.coordinates)} are too many for d={d}")
