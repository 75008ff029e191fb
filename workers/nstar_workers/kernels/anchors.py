"""Anchors, and the map from a kernel's values at them to features whose products approximate it."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from nstar.errors import InputError
from nstar_workers.kernels import gram
from nstar_workers.kernels.cosines import unit

ROWS = 1024
"""Points that are compared with the centres at a time."""
MOST_RAISES = 16
"""Of the jitter, tenfold each. A finite matrix is factorised before the last."""


class OfFeatures:
    """The kernel that is the product of two inputs' features."""

    tile = 2**20

    def __init__(self, features: Callable[[Tensor], Tensor]) -> None:
        self._features = features

    def embed(self, x: Tensor) -> Tensor:
        return self._features(x).to(x)

    def pairs(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right.T


class Projection:
    """An input's features: its projection, in the kernel's space, on the span of the anchors."""

    def __init__(self, kernel: gram.KernelFunction, anchors: Tensor) -> None:
        self._kernel, self._count = kernel, len(anchors)
        self._anchors = gram.embed(kernel, anchors)
        own = gram.cross(kernel, self._anchors, self._count, self._anchors[: self._count])
        # No more than rounding could take from an eigenvalue, so that anchors may be dependent.
        jitter = 8 * torch.finfo(own.dtype).eps * max(float(own.trace()), 1)
        self._root = root(own, jitter).to(own.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        values = gram.cross(self._kernel, self._anchors, self._count, self._kernel.embed(x))
        return over_root(values.T, self._root)


def spherical_means(batches: Iterable[Tensor], count: int) -> Tensor:
    """Unit centres for unit points. The first are the first points, and each batch is seen once.

    A centre is the direction of the sum of the points nearest to it, of which earlier ones fade.
    """
    batches = iter(batches)
    sums = next(batches)[:count].clone()
    for points in batches:
        centres = unit(sums)
        sums *= 0.5
        for part in points.split(ROWS):
            # Unlike `index_add_`, this adds in the same order every time on a GPU.
            sums.index_put_(((part @ centres.T).argmax(dim=1),), part, accumulate=True)
    return unit(sums)


def root(matrix: Tensor, jitter: float) -> Tensor:
    """The triangular U with Uᵀ U = matrix + jitter I, in float64. Features are values over U.

    They then fall in size from first to last, which is what lets float32 solve for their weights.
    The jitter is raised if need be, as a kappa with a cusp magnifies rounding between near inputs.
    """
    raised = matrix.to(torch.float64, copy=True)
    for power in range(MOST_RAISES):
        raised.diagonal().copy_(matrix.diagonal()).add_(jitter * 10**power)
        upper, failed = torch.linalg.cholesky_ex(raised, upper=True)
        if not failed:
            return upper
    raise InputError("the kernel is not finite at its anchors; scale the inputs")


def over_root(values: Tensor, upper: Tensor) -> Tensor:
    """``[n, anchors]``, from the kernel's values between n inputs and the anchors."""
    return torch.linalg.solve_triangular(upper, values, upper=True, left=False)
