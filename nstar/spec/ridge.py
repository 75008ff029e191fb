"""Kernel ridge regression: its settings, and what it costs whatever the kernel."""

import math
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from nstar.errors import Problem
from nstar.spec.base import BLIND_REACH, Device, Task, Training
from nstar.spec.fields import Count, FollowsD, NonNegative, WordOr
from nstar.spec.inputs import ShapedModel

RIDGE_GRID = tuple(10 ** (half_decades / 2) for half_decades in range(-10, 2))
"""The candidates of `loo` and `oracle`, as multiples of the kernel's mean diagonal."""
VALIDATION_SAMPLES = 512
LEFT_OUT = 1024
"""A fit on features takes its leave-one-out error over so many of the first training points."""
ORACLE = (
    "ridge: oracle chooses the ridge on held-out points that n does not count, "
    "so n* is lower than a learner could reach alone."
)

# Measured on one core. A term is one value of the exp kappa with its share of overheads.
SECONDS_PER_TERM = 1.6e-9
SECONDS_PER_FLOP = 1 / 3.5e10

Anchors = Annotated[Count, Field(le=2**17), FollowsD()]
Ridge = WordOr[Literal["loo", "oracle"], Annotated[NonNegative, Field(le=1e30), FollowsD()]]


class RidgeTraining(Training):
    """Solves (K + ridge I) a = y. There is no intercept."""

    ridge: Ridge = "loo"
    """`loo` takes the least leave-one-out error on the training set. `oracle` takes the least
    error on further held-out points, and is labelled. A number is used as it is."""
    dtype: Literal["float64", "float32"] = "float64"
    """`float32` halves time and memory, but the smallest ridges may then fail to factorise."""

    def disclosures(self) -> tuple[str, ...]:
        return (ORACLE,) if self.ridge == "oracle" else ()


class KernelModel(ShapedModel):
    """What the three kinds of kernel share."""

    training_type: ClassVar[type[Training]] = RidgeTraining
    builds = "curve"
    whole_curve: ClassVar[bool] = True

    def pair_seconds(self, d: int) -> float:
        """An estimate of the time of one entry of the Gram matrix."""
        raise NotImplementedError

    def rank(self, d: int) -> int | None:
        """How many features approximate it, if it has anchors."""
        return None

    def most_paired(self, d: int) -> float:
        """Up to this n it solves on the Gram matrix of the samples, and then on the features'."""
        return self.rank(d) or math.inf

    def feature_seconds(self, d: int) -> float:
        """An estimate of the time that a trial takes to get one input's features."""
        return 0.0

    def numbers_per_sample(self, d: int) -> float:
        """How many numbers the data itself takes."""
        return 2 * d

    def numbers_per_input(self, d: int) -> float:
        """How many numbers are kept for each input."""
        return d

    def numbers_per_tile(self, d: int) -> float:
        """How many numbers are alive at once while a tile of the Gram matrix is computed."""
        return 2**21

    def arm_problems(self, d: int, task: Task, training: RidgeTraining) -> Iterator[Problem]:
        if training.ridge == "oracle" and not task.has_validation():
            message = "oracle needs validation rows, and this task holds none out; use loo"
            yield Problem("training.ridge", message)

    def peaks(self, d: int, training: RidgeTraining) -> tuple[int, ...]:
        """With a fixed ridge, where the polynomials of degree 1, and of 2, are just determined."""
        if isinstance(training.ridge, str):
            return ()
        quadratics = (d + 1) * (d + 2) // 2
        return (d, quadratics) if quadratics <= BLIND_REACH else (d,)

    def engine(self, training: RidgeTraining, device: Device) -> str:
        return "cholesky"

    def memory_bytes(self, d: int, n: int, training: RidgeTraining, test_samples: int) -> float:
        held_out, paired = _held_out(training, test_samples), min(n, self.most_paired(d))
        rows = min(1.2 * paired + 64, paired + 512)  # n is padded to a whole block
        # Three triangles (the Gram matrix, a factor, its inverse), and all ridges' leading rows.
        matrices = 1.5 * rows * (rows + 512) + 1.4 * len(RIDGE_GRID) * min(rows, 256) ** 2
        numbers = matrices + rows * held_out + (rows + held_out) * self.numbers_per_input(d)
        if n > paired and (rank := self.rank(d)):
            # The sum so far, that at one n, its factor, and the anchors' own.
            numbers = max(numbers, rank * (2.5 * rank + 2 * held_out + 6 * LEFT_OUT))
        numbers += (max(rows, n) + held_out) * self.numbers_per_sample(d) + self.numbers_per_tile(d)
        return numbers * (8 if training.dtype == "float64" else 4)

    def seconds(self, d: int, n: int, training: RidgeTraining, test_samples: int) -> float:
        """The time of a curve that ends at n. Smaller n of the same seed add next to nothing."""
        held_out = _held_out(training, test_samples)
        ridges = len(RIDGE_GRID) if isinstance(training.ridge, str) else 1
        paired = min(n, self.most_paired(d))
        gram = ((paired + 4) * (0.58 * paired + held_out) + 512) * self.pair_seconds(d)
        solves = ridges * (0.8 * paired**3 + 250 * paired**2) * SECONDS_PER_FLOP
        if n > paired and (rank := self.rank(d)):
            gram += (n + held_out) * self.feature_seconds(d) + 1.1 * n * rank**2 * SECONDS_PER_FLOP
            factors = min(ridges, 4) * math.ceil(math.log2(n / paired))
            solves += factors * rank**2 * (rank / 3 + LEFT_OUT) * SECONDS_PER_FLOP
        drawing = 1.5e-8 * self.numbers_per_sample(d) * (n + held_out)
        return 4e-3 + drawing + (gram + solves) * (1 if training.dtype == "float64" else 0.55)


def samples_for(dimension: float, task: Task, target_error: float) -> float:
    """A rough n* for a target in a space of that dimension, fitted to the examples."""
    return 2 + dimension * (1.2 + task.noise**2 / target_error)


def _held_out(training: RidgeTraining, test_samples: int) -> int:
    return test_samples + (VALIDATION_SAMPLES if training.ridge == "oracle" else 0)
