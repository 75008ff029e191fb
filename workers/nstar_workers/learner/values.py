"""The numbers that a user's metric or trial returns, and the columns that they may fill."""

import math
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from numbers import Real
from typing import Any

import numpy as np

from nstar.plugins.signatures import global_generators_kept
from nstar.spec.metrics import TASK_ERROR
from nstar.statistics.columns import KNOWN
from nstar_workers.definitions import Definition

ROUNDING = 1e-6
"""An error such as one less an overlap may fall this far below 0."""
TAKEN = KNOWN | {
    *(TASK_ERROR, "constant_error", "failed_ridges", "row_spread", "seen_in_training"),
    *("target_mean", "target_std", "too_small", "test_error_q25", "test_error_q75"),
}
"""Columns that the analysis reads or makes, whether or not a given trial has them."""


def number(definition: Definition, value: Any, what: str = "") -> float:
    """A scalar of Python, NumPy, JAX or torch. ``what`` follows it in a message."""
    found, shape = value, tuple(getattr(value, "shape", ()))
    if hasattr(value, "item") and math.prod(shape) == 1:
        with suppress(Exception):
            found = value.item()
    if not isinstance(found, Real):
        given = "None" if value is None else type(value).__name__
        given = f"an array of shape {shape}" if shape else given
        raise definition.fault(f"returned {given}{what}; it must return one real number")
    return float(found)


def as_error(definition: Definition, value: float, what: str = "") -> float:
    if value < -ROUNDING:
        raise definition.fault(
            f"returned a negative number{what}, and an error must be 0 or more, lower being better"
        )
    return max(value, 0.0)


@contextmanager
def seeded(state: int) -> Iterator[None]:
    """The global generators of Python, NumPy and torch start from it, and are put back after."""
    with global_generators_kept():
        seed_globals(state)
        yield


def seed_globals(state: int) -> None:
    random.seed(state)
    np.random.seed(state)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(state)
