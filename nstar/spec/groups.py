"""Groups and sets of permutations of the input's coordinates."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field, field_validator

from nstar.errors import Problem, TooLargeError
from nstar.maths import molien, permutations
from nstar.maths.permutations import CycleType, Permutations
from nstar.maths.sphere import multiplicity
from nstar.spec.fields import CountOfD, Index, Section


def roughly(log10: float) -> str:
    """A count given by its logarithm, which may be far beyond a float."""
    if log10 < 7:
        return f"{round(10**log10):,}"
    return f"{10 ** (log10 % 1):.1f}e{math.floor(log10)}"


class Group(Section):
    """Permutations to average over. Methods but ``problems`` need a d that has no problems."""

    closed: ClassVar[bool] = True
    """Whether it is a group. If not, a kernel must be averaged on both sides."""
    smaller: ClassVar[str]
    """How to get one that is small enough."""

    kind: str

    def problems(self, d: int) -> Iterator[Problem]:
        """Why it does not act on d coordinates."""
        yield from ()

    def size(self, d: int) -> int:
        return len(self.members(d))

    def log10_size(self, d: int) -> float:
        """Quick for every d. Raises ``TooLargeError`` if only a listing could tell."""
        return math.log10(self.size(d))

    def members(self, d: int) -> Permutations:
        """Every member, one to a row. Raises ``TooLargeError`` if they are too many."""
        raise NotImplementedError

    def terms(self, d: int) -> int:
        """The most terms in a plain average of a kernel. Raises ``TooLargeError`` if too many."""
        log10, most = self.log10_size(d), permutations.most_members(d)
        if log10 > math.log10(most + 0.5):
            raise self.too_large(d, f"{roughly(log10)} members", most)
        return self.size(d)

    def molien(self, d: int, max_degree: int) -> list[Fraction]:
        """The mean trace of a member on the homogeneous polynomials of each degree."""
        return molien.mean_series(self._cycle_types(d), max_degree)

    def decay(self, d: int) -> int | None:
        """The beta of gamma(k) = 1/size + O(k^-beta), or None if there is only the identity."""
        return molien.decay_exponent(self._cycle_types(d), d)

    def dimension_ratio(self, d: int, degree: int) -> Fraction:
        """R_K, the gain to expect on a target of degree K: its harmonics over the invariant ones.

        It nears the group's size only as K grows.
        """
        total = sum(multiplicity(d, k) for k in range(degree + 1))
        return Fraction(total) / sum(molien.harmonics(self.molien(d, degree)))

    def too_large(self, d: int, estimate: str, most: int) -> TooLargeError:
        return TooLargeError(
            f"{self.kind} at d={d} is too large to average over: {estimate}, "
            f"against a limit of {most:,}. {self.smaller}"
        )

    def _cycle_types(self, d: int) -> Counter[CycleType]:
        return _listed_cycle_types(self, d)


@lru_cache(maxsize=4)
def _listed_cycle_types(group: Group, d: int) -> Counter[CycleType]:
    return permutations.cycle_types(group.members(d))


class Cyclic(Group):
    """The rotations of the coordinates."""

    smaller: ClassVar[str] = "Lower d, or rotate by a larger `step`"

    kind: Literal["cyclic"]
    step: CountOfD = 1
    """Rotate by multiples of this. The length of an image's row gives its row shifts."""

    def problems(self, d: int) -> Iterator[Problem]:
        if d % self.step:
            yield Problem("step", f"{self.step} does not divide d={d}")

    def size(self, d: int) -> int:
        return d // self.step

    def members(self, d: int) -> Permutations:
        self.terms(d)
        return permutations.shifts(d, self.step)

    def _cycle_types(self, d: int) -> Counter[CycleType]:
        return molien.rotation_types(d, self.size(d))


class Block(Group):
    """Consecutive blocks of coordinates, each rotated on its own."""

    smaller: ClassVar[str] = "Lower d, or take fewer and longer blocks"

    kind: Literal["block"]
    length: CountOfD = 2
    """Coordinates in a block. It must divide d."""

    def problems(self, d: int) -> Iterator[Problem]:
        if d % self.length:
            yield Problem("length", f"{self.length} does not divide d={d}")

    def size(self, d: int) -> int:
        return self.length ** (d // self.length)

    def log10_size(self, d: int) -> float:
        return d // self.length * math.log10(self.length)

    def members(self, d: int) -> Permutations:
        self.terms(d)
        return permutations.block_shifts(d, self.length)

    def molien(self, d: int, max_degree: int) -> list[Fraction]:
        one = molien.mean_series(molien.rotation_types(self.length, self.length), max_degree)
        return list(map(Fraction, molien.power(list(map(int, one)), d // self.length)))

    def decay(self, d: int) -> int | None:
        # The slowest term comes from a member that moves one block and fixes the others.
        fixed = ((1, d - self.length),) if d > self.length else ()
        rotations = molien.rotation_types(self.length, self.length)
        moved = {cycles + fixed: 1 for cycles in rotations if cycles[0][0] > 1}
        return molien.decay_exponent(moved, d)


class Symmetric(Group):
    """Every permutation of the coordinates."""

    smaller: ClassVar[str] = "Lower d, or use a subgroup: `cyclic`, `block` or `generated`"

    kind: Literal["symmetric"]

    def size(self, d: int) -> int:
        return math.factorial(d)

    def log10_size(self, d: int) -> float:
        return math.lgamma(d + 1) / math.log(10)

    def members(self, d: int) -> Permutations:
        self.terms(d)
        return np.array(list(itertools.permutations(range(d))), dtype=np.intp)

    def molien(self, d: int, max_degree: int) -> list[Fraction]:
        # The elementary symmetric polynomials, of degrees 1 to d, generate the invariants freely.
        degrees = tuple((degree, 1) for degree in range(1, min(d, max_degree + 1) + 1))
        return list(map(Fraction, molien.cycle_series(degrees, max_degree)))

    def decay(self, d: int) -> int | None:
        return 1 if d > 1 else None


class Generated(Group):
    """The group that given permutations generate."""

    smaller: ClassVar[str] = "Give fewer generators, or use `cyclic`, `block` or `symmetric`"

    kind: Literal["generated"]
    permutations: Annotated[
        tuple[Annotated[tuple[Index, ...], Field(min_length=1)], ...],
        Field(min_length=1, max_length=64),
    ]
    """Each lists where coordinates 0 to d-1 go, as in `[1, 2, 0]`."""

    @field_validator("permutations")
    @classmethod
    def _are_permutations(cls, rows: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
        d = len(rows[0])
        for place, row in enumerate(rows):
            if sorted(row) != list(range(d)):
                raise ValueError(f"entry {place} must hold each of 0 to {d - 1} once")
        return tuple(sorted(set(rows)))

    def problems(self, d: int) -> Iterator[Problem]:
        if (length := len(self.permutations[0])) != d:
            yield Problem("permutations", f"act on {length} coordinates, not on d={d}")

    def members(self, d: int) -> Permutations:
        if (members := permutations.closure(self.permutations)) is None:
            most = permutations.most_members(d)
            raise self.too_large(d, f"more than {most:,} members", most)
        return members


class Deformation(Group):
    """The permutations that are locally close to a shift. They are not a group."""

    closed: ClassVar[bool] = False
    smaller: ClassVar[str] = "Lower d or `epsilon`"

    kind: Literal["deformation"]
    epsilon: Index = 2
    """A member changes the offset between two coordinates by at most this times their distance."""
    distance: Literal["cyclic", "linear"] = "cyclic"
    """`cyclic` wraps around, and only then are the shifts members."""

    def size(self, d: int) -> int:
        if self.epsilon >= 2:
            return super().size(d)
        cyclic = self.distance == "cyclic"
        return d * len(permutations.rigid_steps(d, self.epsilon, cyclic)) if cyclic else 1

    def members(self, d: int) -> Permutations:
        cyclic, members = self.distance == "cyclic", None
        if self.epsilon >= 2:
            members = permutations.deformations(d, self.epsilon, cyclic)
        elif self.size(d) <= permutations.most_members(d):
            shifts = permutations.shifts(d, 1 if cyclic else d)
            steps = permutations.rigid_steps(d, self.epsilon, cyclic)
            members = np.concatenate([step * shifts % d for step in steps])
        if members is None:
            raise TooLargeError(
                f"deformation at d={d} is too large to list: at least "
                f"{roughly(self._log10_least(d))} members. {self.smaller}"
            )
        return members

    def terms(self, d: int) -> int:
        most = permutations.most_members(d)
        # Pairs with the same quotient share a term, and there are at most d! quotients.
        every = math.factorial(min(d, 20))
        most_pairs = permutations.MOST_ENTRIES if every <= most else most
        log10_pairs = 2 * self._log10_least(d)
        if log10_pairs <= math.log10(most_pairs):
            log10_pairs = 2 * self.log10_size(d)
        if log10_pairs > math.log10(most_pairs):
            raise self.too_large(d, f"at least {roughly(log10_pairs)} pairs of members", most_pairs)
        return min(self.size(d) ** 2, every)

    def _log10_least(self, d: int) -> float:
        """From epsilon 2 on, every product of disjoint swaps of neighbours is a member."""
        if self.epsilon < 2:
            return self.log10_size(d)
        return (d - 1) * math.log10((1 + math.sqrt(5)) / 2)


AnyGroup = Annotated[
    Cyclic | Block | Symmetric | Generated | Deformation, Field(discriminator="kind")
]
