"""The cosines between all patches of some maps and a layer's anchors, a few anchors at a time.

Maps are ``[height, width, images, channels]``. A patch is its rows, with channels last.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from nstar.spec.image_costs import tile_side
from nstar_workers.kernels.cosines import NORM_FLOOR
from nstar_workers.kernels.gram import GPU_TILE_FACTOR

BLOCK_NUMBERS = 2**21
"""Cosines made at a time, which then stay in the cache until they are pooled."""


def windows(maps: Tensor, patch: int, tile: int = 1) -> Tensor:
    """A view ``[side, side, down, across, images, channels]`` of what each tile's patches read."""
    reach, (height, width) = patch // 2, maps.shape[:2]
    edges = (reach, reach + -width % tile, reach, reach + -height % tile)
    side = tile + patch - 1
    view = pad(maps, (0, 0, 0, 0, *edges)).unfold(0, side, tile).unfold(1, side, tile)
    return view.permute(4, 5, 0, 1, 2, 3)


def patch_norms(maps: Tensor, patch: int) -> Tensor:
    """``[height, width, images, 1]``."""
    return windows(maps.square().sum(dim=3, keepdim=True), patch).sum(dim=(0, 1)).sqrt()


class PatchCosines:
    """Where it pays, by Toom and Cook's method, in which a tile of t by t patches of side p takes
    (t + p - 1)² products for each channel and anchor, and not t² p²."""

    def __init__(self, anchors: Tensor, patch: int, sides: tuple[int, int], images: int) -> None:
        channels = anchors.shape[1] // patch**2
        self._patch, self._tile = patch, tile_side(patch, channels, sides)
        numbers = BLOCK_NUMBERS * (GPU_TILE_FACTOR if anchors.is_cuda else 1)
        blocks = anchors.split(2 ** max(4, int(math.log2(numbers / math.prod(sides) / images))))
        if self._tile == 1:
            self._filters = [block.T.contiguous() for block in blocks]
            return
        of_inputs, of_taps, self._to_outputs = map(anchors.new_tensor, _toom(self._tile, patch))
        self._of_inputs = of_inputs
        self._filters = [
            (of_taps @ block.T.reshape(patch**2, -1)).view(len(of_taps), channels, -1)
            for block in blocks
        ]

    def __call__(self, maps: Tensor, norms: Tensor) -> Iterator[Tensor]:
        """Maps whose channels are the next anchors. Each may be overwritten."""
        inverse = 1 / norms.clamp_min(NORM_FLOOR)
        if self._tile > 1:
            return self._by_tiles(maps, inverse)
        units = windows(maps, self._patch).permute(2, 3, 4, 0, 1, 5).flatten(3) * inverse
        return (units @ block for block in self._filters)

    def _by_tiles(self, maps: Tensor, inverse: Tensor) -> Iterator[Tensor]:
        (height, width, images, channels), tile = maps.shape, self._tile
        read = windows(maps, self._patch, tile)
        points, (down, across) = len(self._of_inputs), read.shape[2:4]
        carried = (self._of_inputs @ read.reshape(points, -1)).view(points, -1, channels)
        inverse = pad(inverse, (0, 0, 0, 0, 0, -width % tile, 0, -height % tile))
        inverse = inverse.view(down, tile, across, tile, images, 1)
        for block in self._filters:
            products = self._to_outputs @ torch.bmm(carried, block).view(points, -1)
            products = products.view(tile, tile, down, across, images, -1).permute(2, 0, 3, 1, 4, 5)
            cosines = torch.mul(products, inverse, out=maps.new_empty(products.shape))
            # Rounding follows the largest patch of a tile, and may be large beside a blank one.
            whole = cosines.clamp_(-1, 1).view(down * tile, across * tile, images, -1)
            yield whole[:height, :width]


def _toom(tile: int, patch: int) -> list[np.ndarray]:
    """The matrices that carry inputs and taps to the points, and products back to the outputs.

    The points are evenly spaced directions, as homogeneous coordinates, for which float32 loses
    less than for the usual small fractions.
    """
    side = tile + patch - 1
    angles = np.pi * np.arange(side)[:, None] / side

    def powers(count: int) -> np.ndarray:
        return np.sin(angles) ** np.arange(count) * np.cos(angles) ** np.arange(count)[::-1]

    return [np.kron(m, m) for m in (np.linalg.inv(powers(side)).T, powers(patch), powers(tile).T)]
