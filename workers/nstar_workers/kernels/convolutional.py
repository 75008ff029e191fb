"""Convolutional kernels on a ring of O positions.

M[u, v] is the kernel between patch u of one input and patch v of the other. Pooling by a filter h
on both sides weighs M[u, u + j] by h's autocorrelation a[j], so most of these kernels need only the
sums c_j of M's diagonals, and only for the offsets j that the filters reach.
"""

import numpy as np
import torch
from torch import Tensor

from nstar.maths.sphere import eigenvalues
from nstar.spec.conv_kernels import ConvKernel, SecondLayer, Taps, pooling_filter
from nstar_workers.kernels.cosines import CACHED_NUMBERS, kappa_of_products, unit
from nstar_workers.kernels.gram import KernelFunction


def build(model: ConvKernel, d: int, like: Tensor) -> KernelFunction:
    """``like`` gives the device and the type of the inputs to come."""
    if (second := model.second_layer) is None:
        return OneLayer(model, d, like)
    return (SquaredSums if model.sums_diagonals(d) else TwoLayers)(model, second, d, like)


def _autocorrelation(h: Taps) -> Taps:
    """By direct sums, so that an offset out of reach has a weight of exactly 0."""
    return np.correlate(np.concatenate([h, h[:-1]]), np.trim_zeros(h, "b"))[: len(h)]


def _circulant(h: Taps) -> Taps:
    places = np.arange(len(h))
    return h[(places[:, None] - places) % len(h)]


class Patches:
    """The patches of an input, and the kernel between them."""

    def __init__(self, model: ConvKernel, d: int, like: Tensor) -> None:
        self.positions = d // model.stride
        self.filter = pooling_filter(model.pooling, self.positions)
        self.tile = max(1, CACHED_NUMBERS // self.positions)
        windows = (np.arange(0, d, model.stride)[:, None] + np.arange(model.patch)) % d
        self._windows = torch.tensor(windows, device=like.device)
        self._kappa = model.kappa
        self._mean = eigenvalues(model.patch, model.kappa, max_degree=0)[0] if model.centred else 0

    def embed(self, x: Tensor) -> Tensor:
        return unit(x[:, self._windows])

    def diagonal_sums(self, left: Tensor, right: Tensor, offsets: list[int]) -> Tensor:
        """c_j for each offset, ``[offsets, pairs]``."""
        ring = left.transpose(0, 1).repeat(2, 1, 1)
        right = right.transpose(0, 1).contiguous()
        ones = left.new_ones(self.positions)
        sums = left.new_empty(len(offsets), len(left) * right.shape[1])
        for out, j in zip(sums, offsets, strict=True):
            values = kappa_of_products(self._kappa, ring[j : j + self.positions], right)
            torch.mv(values.view(self.positions, -1).T, ones, out=out)
        return self._centred(sums, self.positions)

    def matrix(self, left: Tensor, right: Tensor) -> Tensor:
        """M, ``[O, O, pairs]``."""
        values = kappa_of_products(self._kappa, left.flatten(0, 1), right.flatten(0, 1))
        values = values.view(len(left), self.positions, len(right), self.positions)
        return self._centred(values.permute(1, 3, 0, 2).flatten(2), 1)

    def _centred(self, sums: Tensor, terms: int) -> Tensor:
        return (sums - terms * self._mean) / (1 - self._mean) if self._mean else sums


class OneLayer(Patches):
    """K is the sum over j of a[j] c_j."""

    def __init__(self, model: ConvKernel, d: int, like: Tensor) -> None:
        super().__init__(model, d, like)
        weights = _autocorrelation(self.filter)
        self._offsets = np.flatnonzero(weights).tolist()
        self._weights = like.new_tensor(weights[self._offsets])

    def pairs(self, left: Tensor, right: Tensor) -> Tensor:
        sums = self.diagonal_sums(left, right, self._offsets)
        return (self._weights @ sums).view(len(left), len(right))


class SquaredSums(Patches):
    """Two layers, where the second patch is the whole ring or the first pooling is global.

    Then K is |S2|² / O times the sum over j of a2[j] (a1 * c)[j]².
    """

    def __init__(self, model: ConvKernel, second: SecondLayer, d: int, like: Tensor) -> None:
        super().__init__(model, d, like)
        patch = second.span(self.positions)
        weights = _autocorrelation(pooling_filter(second.pooling, self.positions))
        mixing = _circulant(_autocorrelation(self.filter))[weights > 0]
        self._offsets = np.flatnonzero(mixing.any(axis=0)).tolist()
        self._mixing = like.new_tensor(mixing[:, self._offsets])
        self._weights = like.new_tensor(weights[weights > 0] * patch**2 / self.positions)

    def pairs(self, left: Tensor, right: Tensor) -> Tensor:
        pooled = self._mixing @ self.diagonal_sums(left, right, self._offsets)
        return (self._weights @ pooled.square_()).view(len(left), len(right))


class TwoLayers(Patches):
    """Any filters, and a second patch of any length."""

    def __init__(self, model: ConvKernel, second: SecondLayer, d: int, like: Tensor) -> None:
        super().__init__(model, d, like)
        self.tile = max(1, CACHED_NUMBERS // self.positions**2)
        ring = np.arange(self.positions)
        diagonals = ring * self.positions + (ring + ring[:, None]) % self.positions
        self._diagonals = torch.tensor(diagonals, device=like.device)
        self._pooling = like.new_tensor(_circulant(self.filter))
        self._patches = like.new_tensor(_circulant(np.where(ring < second.span(len(ring)), 1.0, 0)))
        weights = _autocorrelation(pooling_filter(second.pooling, self.positions))
        self._weights = like.new_tensor(weights)

    def pairs(self, left: Tensor, right: Tensor) -> Tensor:
        matrix = self.matrix(left, right)
        pooled = self._pooling @ (self._pooling @ matrix.flatten(1)).view(matrix.shape)
        # A second-layer patch is a run along one of the diagonals.
        products = self._patches @ pooled.flatten(0, 1)[self._diagonals]
        return (self._weights @ products.square_().sum(dim=1)).view(len(left), len(right))
