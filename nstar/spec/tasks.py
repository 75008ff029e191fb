"""The tasks of Wang and Wu."""

from collections.abc import Iterator
from typing import Literal

from nstar.errors import Problem
from nstar.spec.base import Task
from nstar.spec.fields import PositiveOfD


class Separation(Task):
    """The product of two sums of differences of squares, on standard normal inputs."""

    kind: Literal["separation"]
    truncation: PositiveOfD = 10.0
    """The target is clipped to plus or minus this."""

    def problems(self, d: int) -> Iterator[Problem]:
        if d % 4:
            nearest = max(1, round(d / 4)) * 4
            yield Problem("", f"separation needs a multiple of 4, not d={d}; try {nearest}")
