"""A dot-product kernel averaged over permutations, by four exact methods."""

import math
from functools import lru_cache
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from nstar.maths import permutations
from nstar.spec.groups import Block, Cyclic, Group
from nstar.spec.kappas import LOG2_E, Exp, Kappa
from nstar.spec.kernels import Kernel
from nstar_workers.kernels.cosines import (
    CACHED_NUMBERS,
    kappa_of_cosines,
    kappa_of_products,
    unit,
)
from nstar_workers.kernels.gram import KernelFunction


def build(model: Kernel, d: int, like: Tensor) -> KernelFunction:
    """``like`` gives the device and the type of the inputs to come."""
    kappa, group = model.kappa, model.group
    if group is None:
        return Plain(kappa)
    match model.method(d), kappa, group:
        case "fourier", _, Cyclic(step=step):
            return Fourier(kappa, d // step, step)
        case "blocks", Exp(), Block(length=length):
            return BlockProduct(kappa, length, like)
        case "permanent", Exp(), _:
            return Permanent(kappa, d)
    return Members(kappa, group, d, like)


class Plain:
    tile = CACHED_NUMBERS

    def __init__(self, kappa: Kappa) -> None:
        self._kappa = kappa

    def embed(self, x: Tensor) -> Tensor:
        return unit(x)

    def pairs(self, left: Tensor, right: Tensor) -> Tensor:
        return kappa_of_products(self._kappa, left, right)


class Members(Plain):
    """A term for each member of a group, or for each distinct quotient of two members of a set.

    The quotients average a set on both sides. On one side alone it would not be a kernel.
    """

    def __init__(self, kappa: Kappa, group: Group, d: int, like: Tensor) -> None:
        super().__init__(kappa)
        members, weights = _weighted_members(group, d)
        self._members = torch.tensor(members, device=like.device)
        self._weights = like.new_tensor(weights)
        self.tile = max(CACHED_NUMBERS // len(members), 4096)

    def pairs(self, left: Tensor, right: Tensor) -> Tensor:
        a, b, d = len(left), len(right), left.shape[1]
        chunk = max(1, CACHED_NUMBERS // (a * max(b, d)))
        total = left.new_zeros(a * b)
        for members, weights in zip(
            self._members.split(chunk), self._weights.split(chunk), strict=True
        ):
            orbits = left[:, members].transpose(0, 1).reshape(-1, d)
            values = kappa_of_products(self._kappa, orbits, right)
            total.addmv_(values.view(-1, a * b).T, weights)
        return total.view(a, b)


@lru_cache(maxsize=2)
def _weighted_members(group: Group, d: int) -> tuple[permutations.Permutations, list[float]]:
    members = group.members(d)
    counts = np.ones(len(members), dtype=np.intp)
    if not group.closed:
        members, counts = permutations.quotients(members)
    return members, (counts / counts.sum()).tolist()


class Fourier(Plain):
    """The cosines at all shifts, as one cross-correlation."""

    def __init__(self, kappa: Kappa, shifts: int, step: int) -> None:
        super().__init__(kappa)
        self._shifts, self._step = shifts, step
        self.tile = max(1, CACHED_NUMBERS // shifts)

    def embed(self, x: Tensor) -> Tensor:
        rows = unit(x).view(-1, self._shifts, self._step).mT
        return torch.view_as_real(torch.fft.rfft(rows)).contiguous()

    def pairs(self, left: Tensor, right: Tensor) -> Tensor:
        left, right = torch.view_as_complex(left), torch.view_as_complex(right)
        spectra = torch.einsum("asf,bsf->abf", left.conj(), right)
        return kappa_of_cosines(self._kappa, torch.fft.irfft(spectra, self._shifts)).mean(dim=-1)


def _pieces(x: Tensor, length: int) -> Tensor:
    """``[n, pieces, length + 2]``: each piece of a unit vector, then 1 and minus half its mass.

    With the last two swapped on one side, a product of pieces is minus half their squared distance.
    These add up to t - 1, and none is positive, so no exponential overflows.
    """
    pieces = unit(x).view(len(x), -1, length)
    mass = pieces.square().sum(dim=2, keepdim=True)
    mass += (1 - mass.sum(dim=1, keepdim=True)) / pieces.shape[1]  # a blank input has none
    return torch.cat([pieces, torch.ones_like(mass), mass / -2], dim=2)


class BlockProduct:
    """The exp kappa factors over blocks, so each is averaged alone: d terms in all."""

    def __init__(self, kappa: Exp, length: int, like: Tensor) -> None:
        self._scale, self._length = LOG2_E / kappa.sigma**2, length
        swap = np.tile([length + 1, length], (length, 1))
        self._shifts = torch.tensor(np.hstack([permutations.shifts(length), swap])).to(like.device)
        self.tile = max(1, CACHED_NUMBERS // max(length, length**2 // 64))

    def embed(self, x: Tensor) -> Tensor:
        return _pieces(x, self._length)

    def pairs(self, left: Tensor, right: Tensor) -> Tensor:
        product = left.new_ones(len(left), len(right))
        for ours, theirs in zip((left * self._scale).unbind(1), right.unbind(1), strict=True):
            product *= (ours[:, self._shifts] @ theirs.T).exp2_().mean(dim=1)
        return product


class Permanent:
    """The mean of the exp kappa over all permutations is a permanent: d 2^(d-1) positive terms."""

    def __init__(self, kappa: Exp, d: int) -> None:
        self._scale, self._d = LOG2_E / kappa.sigma**2, d
        self.tile = 8192 if d <= 8 else 4096

    def embed(self, x: Tensor) -> Tensor:
        return _pieces(x, 1)

    def pairs(self, left: Tensor, right: Tensor) -> Tensor:
        d = self._d
        columns = (right[:, :, [0, 2, 1]] * self._scale).permute(1, 2, 0).contiguous()
        # sums[S] is the permanent of the first |S| rows, on the columns in S.
        sums: dict[tuple[int, ...], Tensor] = {(): left.new_ones(())}
        for row in range(d):
            entries = (left[:, row] @ columns).exp2_().unbind()
            previous, sums = sums, {}
            for subset in combinations(range(d), row + 1):
                total = sums[subset] = previous[subset[1:]] * entries[subset[0]]
                for i in range(1, row + 1):
                    total.addcmul_(previous[subset[:i] + subset[i + 1 :]], entries[subset[i]])
        return sums[tuple(range(d))] / math.factorial(d)
