"""A dot-product kernel on the whole input, plain or averaged over permutations."""

import math
from collections.abc import Iterator
from typing import Literal

from nstar.errors import Problem, TooLargeError
from nstar.maths.permutations import MOST_ENTRIES, MOST_MEMBERS
from nstar.maths.sphere import multiplicity
from nstar.spec.base import Model, Task
from nstar.spec.groups import AnyGroup, Block, Cyclic, Symmetric, roughly
from nstar.spec.kappas import AnyKappa, Exp
from nstar.spec.kernel_tasks import Invariant, Local
from nstar.spec.ridge import SECONDS_PER_FLOP, SECONDS_PER_TERM, Anchors, KernelModel, samples_for

FOURIER_FROM = 192
"""Shifts from which an FFT gives the cosines faster than a matrix product does."""

Method = Literal["members", "fourier", "blocks", "permanent"]


class Kernel(KernelModel):
    """kappa of the cosine between two inputs, averaged over a group if there is one."""

    kind: Literal["kernel"]
    kappa: AnyKappa = Exp(kind="exp")
    """The function of the cosine."""
    group: AnyGroup | None = None
    """Permutations to average over. A set that is no group is applied to both inputs."""
    anchors: Anchors | None = None
    """Past so many samples, a Nyström approximation that rests on those. Unset: exact."""

    def rank(self, d: int) -> int | None:
        return self.anchors

    def feature_seconds(self, d: int) -> float:
        anchors = self.anchors or 0
        return anchors * (self.pair_seconds(d) + anchors * SECONDS_PER_FLOP)

    def method(self, d: int) -> Method:
        """The fastest exact way to take the average."""
        if isinstance(self.group, Cyclic) and self.group.size(d) >= min(FOURIER_FROM, 2**20 / d):
            return "fourier"
        if isinstance(self.kappa, Exp) and isinstance(self.group, Symmetric) and d > 3:
            return "permanent"
        if isinstance(self.kappa, Exp) and isinstance(self.group, Block):
            return "blocks"
        return "members"

    def terms(self, d: int) -> int:
        """Terms in the average for one pair of inputs. Raises ``TooLargeError`` if too many."""
        if self.group is None:
            return 1
        match self.method(d), self.group:
            case "fourier", _:
                log10 = self.group.log10_size(d)
            case "blocks", Block(length=length):
                if length**2 > MOST_ENTRIES:
                    raise TooLargeError(
                        f"a block of {length:,} is too large to average over: the limit is "
                        f"{math.isqrt(MOST_ENTRIES):,}. Use shorter blocks, or `cyclic`"
                    )
                log10 = math.log10(d)
            case "permanent", _:
                log10 = math.log10(d) + (d - 1) * math.log10(2)
            case _:
                return self.group.terms(d)
        if log10 > math.log10(MOST_MEMBERS + 0.5):
            members = roughly(self.group.log10_size(d))
            estimate = f"{members} members make {roughly(log10)} terms for each pair of inputs"
            raise self.group.too_large(d, estimate, MOST_MEMBERS)
        return round(10**log10)

    def problems(self, d: int) -> Iterator[Problem]:
        if self.group is not None and (
            faults := list(self.unless_rows(d, "a kernel with a group"))
        ):
            yield from faults
            return
        if self.group is not None and (faults := list(self.group.problems(d))):
            yield from (fault.under("group") for fault in faults)
            return
        try:
            self.terms(d)
        except TooLargeError as error:
            with_exp = self.model_copy(update={"kappa": Exp(kind="exp")})
            helps = with_exp.method(d) != self.method(d) and not any(with_exp.problems(d))
            hint = ". The `exp` kappa needs far fewer terms" if helps else ""
            yield Problem("group", f"{error}{hint}")

    def pair_seconds(self, d: int) -> float:
        value = self.kappa.cost() * SECONDS_PER_TERM
        product = 2 * d * SECONDS_PER_FLOP
        each = {
            "members": value + product,
            "fourier": value + 3e-9 + 2 * product / self.terms(d),
            "blocks": value + product / d * getattr(self.group, "length", 1),
            "permanent": 0.6 * value,
        }
        return 2e-9 + self.terms(d) * each[self.method(d)]

    def numbers_per_tile(self, d: int) -> float:
        if self.method(d) == "permanent":
            return 2**21 + 4096 * (2 * math.comb(d, d // 2) + d)
        return 2**21 + 4096 * d

    def expected_samples(self, d: int, task: Task, target_error: float) -> float | None:
        if isinstance(task, Local):
            dimension = 0.65 * d**2
        elif isinstance(task, Invariant):
            # Harmonics up to degree k leave a share of about 1/k of a jump unexplained.
            degree = round(min(2.3 / target_error, 50)) if task.target == "rough" else task.degree
            dimension = min(sum(multiplicity(d, k) for k in range(degree + 1)), 10**12)
        else:
            return None
        if self.group is not None:
            # Only small groups gain their whole size at a reachable n.
            dimension /= min(10 ** min(self.group.log10_size(d), 12), 3 * d, dimension / 4)
        return samples_for(dimension, task, target_error)

    def theory_exponent(self, task: Task) -> float | None:
        # The limit of large d: n* follows the number of harmonics up to the target's degree.
        if isinstance(task, Local) and self.group is None:
            return 2.0
        if isinstance(task, Invariant) and task.target == "polynomial":
            shifts = self.group == task.group == Cyclic(kind="cyclic")
            if isinstance(task.degree, int) and (shifts or self.group is None):
                return float(task.degree - shifts)
        return None

    def theory_gains(self, d: int, task: Task, baseline: Model) -> dict[str, float]:
        group = self.group
        if not (isinstance(task, Invariant) and group == task.group and task.group.closed):
            return {}
        if group is None or baseline != self.model_copy(update={"group": None}):
            return {}
        gains = {"|G|": float(group.size(d))}
        if task.target == "polynomial":
            gains[f"R_{task.degree}"] = float(group.dimension_ratio(d, task.degree))
        return gains
