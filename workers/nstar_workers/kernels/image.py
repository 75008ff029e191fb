"""The convolutional kernel for images.

A layer's state holds the products of all pairs of pixels, as ``[groups, (h w a), (h w b)]`` for a
images against b. Pixels vary slowest, so pooling is a few wide matrix products at any image size.
A tile of the Gram matrix is one group. Images against themselves are many groups of one each.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nstar.spec.image_kernels import ImageKernel, ImageLayer
from nstar_workers.kernels.cosines import (
    CACHED_NUMBERS,
    NORM_FLOOR,
    kappa_of_cosines,
    kappa_of_products,
)

WHITENING_PATCH = 3
WHITENING_POWER = -1 / 4


def whitened(images: Tensor) -> Tensor:
    """``[n, channels, height, width]``, each partly whitened by the statistics of its patches."""
    n, channels, height, width = images.shape

    def summed(patches: Tensor) -> Tensor:
        return functional.fold(patches, (height, width), WHITENING_PATCH)

    patches = functional.unfold(images.double(), WHITENING_PATCH)
    overlaps = summed(torch.ones_like(patches[:1]))
    by_channel = patches.view(n, channels, WHITENING_PATCH**2, -1)
    centred = (by_channel - by_channel.mean(dim=2, keepdim=True)).view(patches.shape)
    patches = functional.unfold(summed(centred) / overlaps, WHITENING_PATCH)
    energies, directions = torch.linalg.eigh(patches @ patches.mT)
    gains = torch.where(energies > 1e-16 * energies[:, -1:], energies**WHITENING_POWER, 0)
    patches = (directions * gains[:, None]) @ directions.mT @ patches
    return (summed(patches) / overlaps).to(images.dtype)


def pooling_matrix(layer: ImageLayer, side: int) -> np.ndarray:
    """``[outputs, side]``. Gaussian taps past the edge are dropped, and the rest not rescaled."""
    if isinstance(layer.pooling, str):
        return np.eye(side) if layer.pooling == "none" else np.full((1, side), 1 / side)
    s = layer.pooling
    offsets = np.arange(side) - s * np.arange(1, layer.output_side(side) + 1)[:, None]
    total = np.exp(-((np.arange(-s, s + 1) / s) ** 2)).sum()
    return np.where(abs(offsets) <= s, np.exp(-((offsets / s) ** 2)) / total, 0)


class Layer:
    """One layer, on maps of one size."""

    def __init__(self, spec: ImageLayer, sides: tuple[int, int], like: Tensor) -> None:
        self.spec, self.sides = spec, sides
        self._rows, self._columns = (like.new_tensor(pooling_matrix(spec, s)) for s in sides)
        self.pooled_sides = len(self._rows), len(self._columns)

    def from_pixels(self, left: Tensor, right: Tensor) -> Tensor:
        """The first layer, from images ``[groups, images, channels, height, width]``."""
        (left, left_norms), (right, right_norms) = self._patches(left), self._patches(right)
        # A strip is pooled, and so shrunk, while it is still in cache.
        strips = right.split(max(64, CACHED_NUMBERS // left_norms.numel()), dim=1)
        values = (kappa_of_products(self.spec.kappa, left, strip) for strip in strips)
        half = torch.cat([self.pool(strip.mul_(left_norms)).mT for strip in values], dim=1)
        return self.pool(half.mul_(right_norms)).mT

    def patch_products(self, state: Tensor) -> Tensor:
        """Sums along the diagonals of the state: first down the images, then across."""
        (height, width), reach = self.sides, self.spec.patch // 2
        images = [length // (height * width) for length in state.shape[1:]]
        sums = state.reshape(-1, height, width, images[0], height, width, images[1])
        for axis, side in ((1, height), (2, width)):
            terms, sums = sums, sums.clone(memory_format=torch.contiguous_format)
            for shift in range(1, min(reach + 1, side)):
                for to, of in ((0, shift), (shift, 0)):
                    part = terms.narrow(axis, of, side - shift).narrow(axis + 3, of, side - shift)
                    sums.narrow(axis, to, side - shift).narrow(axis + 3, to, side - shift).add_(
                        part
                    )
        return sums.view(state.shape)

    def from_products(self, products: Tensor, left_norms: Tensor, right_norms: Tensor) -> Tensor:
        """A later layer. Norms are ``[groups, (h w images), 1]``."""
        products /= left_norms.clamp_min(NORM_FLOOR)
        products /= right_norms.clamp_min(NORM_FLOOR).mT
        half = self.pool(kappa_of_cosines(self.spec.kappa, products).mul_(left_norms))
        return self.pool((half.mT * right_norms).contiguous()).mT

    def _patches(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Unit patches ``[groups, (h w images), numbers]``, and their norms."""
        side = self.spec.patch
        windows = functional.pad(images, [side // 2] * 4).unfold(3, side, 1).unfold(4, side, 1)
        patches = windows.permute(0, 3, 4, 1, 2, 5, 6).flatten(4).flatten(1, 3)
        norms = torch.linalg.vector_norm(patches, dim=2, keepdim=True)
        return patches / norms.clamp_min(NORM_FLOOR), norms

    def pool(self, state: Tensor) -> Tensor:
        """Pools the pixels of the state's rows."""
        if self.spec.pooling == "none":
            return state
        (groups, _, columns), (height, width) = state.shape, self.sides
        pooled = self._rows @ state.reshape(groups, height, -1)
        pooled = self._columns @ pooled.view(groups * len(self._rows), width, -1)
        return pooled.view(groups, -1, columns)


class ImageLayers:
    """An embedded image is its pixels, then the norms of its patches in each later layer."""

    def __init__(self, model: ImageKernel, d: int, like: Tensor) -> None:
        self._shape, self._whiten = model.shape_at(d), model.whiten
        sides = model.sides(d)[:-1]
        self._first, *self._later = (
            Layer(spec, side, like) for spec, side in zip(model.layers, sides, strict=True)
        )
        self._lengths = [d, *(height * width for height, width in sides[1:])]
        self.tile = max(1, 2**20 // (sides[0][0] * sides[0][1]) ** 2)

    def embed(self, x: Tensor) -> Tensor:
        images = x.view(-1, *self._shape).permute(0, 3, 1, 2)
        return torch.cat([self._embed(part) for part in images.split(max(1, self.tile // 8))])

    def _embed(self, images: Tensor) -> Tensor:
        images = whitened(images) if self._whiten else images
        parts = [images.flatten(1)]
        if self._later:
            state = self._first.from_pixels(images[:, None], images[:, None])
            for layer in self._later:
                products = layer.patch_products(state)
                parts.append(products.diagonal(dim1=1, dim2=2).clamp_min(0).sqrt())
                state = layer.from_products(products, parts[-1][..., None], parts[-1][..., None])
        return torch.cat(parts, dim=1)

    def pairs(self, left: Tensor, right: Tensor) -> Tensor:
        height, width, channels = self._shape
        pixels, *norms = zip(*(x.split(self._lengths, dim=1) for x in (left, right)), strict=True)
        state = self._first.from_pixels(*(x.view(1, -1, channels, height, width) for x in pixels))
        for layer, (ours, theirs) in zip(self._later, norms, strict=True):
            columns = ours.T.reshape(1, -1, 1), theirs.T.reshape(1, -1, 1)
            state = layer.from_products(layer.patch_products(state), *columns)
        by_pixel = state[0].unflatten(0, (-1, len(left))).unflatten(2, (-1, len(right)))
        return by_pixel.diagonal(dim1=0, dim2=2).sum(dim=2)
