"""Dot-product kernels on the sphere: functions kappa of the cosine t, with kappa(1) = 1.

Each formula is written once, for NumPy and torch alike: ``xp`` is the library of the array.
"""

import math
from types import ModuleType
from typing import Annotated, Any, Literal

from pydantic import Field

from nstar.spec.fields import Count, FollowsD, NonNegativeOfD, Positive, Section

LOG2_E = math.log2(math.e)
"""Exponentials are taken in base 2, which torch computes three times as fast on AMD processors."""

Depth = Annotated[Count, Field(le=1000), FollowsD()]
Bandwidth = Annotated[Positive, Field(ge=1e-4, le=1e4), FollowsD()]


def _arccos(t: Any, xp: ModuleType) -> tuple[Any, Any]:
    """The arc-cosine kernels of degree 0 and 1."""
    t = xp.clip(t, -1, 1)
    step = 1 - xp.arccos(t) / math.pi
    return step, xp.sqrt((1 - t) * (1 + t)) / math.pi + t * step


class Kappa(Section):
    """A positive definite function of the cosine."""

    kind: str

    def __call__(self, t: Any, xp: ModuleType) -> Any:
        raise NotImplementedError

    def cost(self) -> float:
        """The time of one value, relative to that of `exp`."""
        return 1.0


class Exp(Kappa):
    """exp((t - 1) / sigma²), which is the Gaussian kernel on the sphere."""

    kind: Literal["exp"]
    sigma: Bandwidth = 1.0
    """The bandwidth."""

    def __call__(self, t: Any, xp: ModuleType) -> Any:
        return xp.exp2((t - 1) * (LOG2_E / self.sigma**2))


class Laplace(Kappa):
    """exp(-sqrt(2 - 2t) / sigma), the Laplace kernel on the sphere."""

    kind: Literal["laplace"]
    sigma: Bandwidth = 1.0
    """The bandwidth."""

    def __call__(self, t: Any, xp: ModuleType) -> Any:
        return xp.exp2(xp.sqrt(xp.clip(1 - t, 0, 2)) * (-math.sqrt(2) * LOG2_E / self.sigma))

    def cost(self) -> float:
        return 3.5


class Arccos0(Kappa):
    """The kernel of random step features. It cannot learn even degrees of 2 or more."""

    kind: Literal["arccos0"]

    def __call__(self, t: Any, xp: ModuleType) -> Any:
        return 1 - xp.arccos(xp.clip(t, -1, 1)) / math.pi

    def cost(self) -> float:
        return 5.0


class Arccos1(Kappa):
    """The kernel of random ReLU features. At depth 1 it cannot learn odd degrees of 3 or more."""

    kind: Literal["arccos1"]
    depth: Depth = 1
    """Hidden layers."""

    def __call__(self, t: Any, xp: ModuleType) -> Any:
        for _ in range(self.depth):
            t = _arccos(t, xp)[1]
        return t

    def cost(self) -> float:
        return 8.0 * self.depth


class Ntk(Kappa):
    """The tangent kernel of a ReLU net. At depth 1 it cannot learn odd degrees of 3 or more."""

    kind: Literal["ntk"]
    depth: Depth = 2
    """Hidden layers."""

    def __call__(self, t: Any, xp: ModuleType) -> Any:
        tangent = t
        for _ in range(self.depth):
            step, t = _arccos(t, xp)
            tangent = tangent * step + t
        return tangent / (self.depth + 1)

    def cost(self) -> float:
        return 8.5 * self.depth


class Polynomial(Kappa):
    """((t + offset) / (1 + offset))^degree."""

    kind: Literal["polynomial"]
    degree: Depth = 2
    """The power."""
    offset: NonNegativeOfD = 0.0
    """At 0 the kernel is a pure power, and learns only degrees of the same parity."""

    def __call__(self, t: Any, xp: ModuleType) -> Any:
        return ((t + self.offset) / (1 + self.offset) if self.offset else t) ** self.degree


class LinearKappa(Kappa):
    """The cosine itself."""

    kind: Literal["linear"]

    def __call__(self, t: Any, xp: ModuleType) -> Any:
        return t


AnyKappa = Annotated[
    Exp | Laplace | Arccos0 | Arccos1 | Ntk | Polynomial | LinearKappa, Field(discriminator="kind")
]
