"""Gram matrices, computed in tiles that stay in cache.

Training points are taken in blocks with fixed edges, and the last block is padded. So each entry
comes from the same operations on the same shapes whatever the largest n, and repeats bit for bit.
"""

import math
from collections.abc import Iterator
from itertools import count, pairwise
from typing import Protocol

import torch
from torch import Tensor

GPU_TILE_FACTOR = 16
"""A GPU pays for each launch rather than for leaving its cache."""


class KernelFunction(Protocol):
    """A kernel at one d, on one device."""

    tile: int
    """How many pairs are best computed at once on a CPU."""

    def embed(self, x: Tensor) -> Tensor:
        """What is needed of each input ``[n, d]``, along the first axis."""

    def pairs(self, left: Tensor, right: Tensor) -> Tensor:
        """The kernel between every two embedded inputs, ``[len(left), len(right)]``."""


def blocks(n: int) -> Iterator[tuple[int, int]]:
    """The blocks that cover n points. They end on the search's ladder, so it pads nothing."""
    start = 0
    for rung in (round(2 ** (k / 2)) for k in count(12)):
        # Wide blocks make efficient products, but waste work on the zeros of their triangles.
        parts = math.ceil((rung - start) / min(max(96, rung / 12), 512))
        for block in pairwise(start + (rung - start) * part // parts for part in range(parts + 1)):
            if block[0] >= n:
                return
            yield block
        start = rung


def padded(rows: Tensor, length: int) -> Tensor:
    return torch.cat([rows, rows.new_zeros(length - len(rows), *rows.shape[1:])])


def embed(kernel: KernelFunction, x: Tensor) -> Tensor:
    """Training inputs, embedded block by block, and padded to the end of the last."""
    return torch.cat([kernel.embed(padded(x[a:b], b - a)) for a, b in blocks(len(x))])


def lower_triangle(kernel: KernelFunction, train: Tensor, n: int) -> list[Tensor]:
    """For each block, its rows of the Gram matrix as far as the diagonal."""
    triangle = [train.new_zeros(b - a, b) for a, b in blocks(n)]
    for (a, b), rows in zip(blocks(n), triangle, strict=True):
        _fill(rows, kernel, train[a:b], train[:b], n, first=a, lower=True)
    return triangle


def cross(kernel: KernelFunction, train: Tensor, n: int, others: Tensor) -> Tensor:
    """``[n, len(others)]``, between the training points and other embedded inputs."""
    matrix = train.new_zeros(len(train), len(others))
    for a, b in blocks(n):
        _fill(matrix[a:b], kernel, train[a:b], others, n, first=a, lower=False)
    return matrix[:n]


def mean_diagonal(kernel: KernelFunction, x: Tensor) -> float:
    """The mean of K(x, x)."""
    parts = kernel.embed(x).split(max(1, math.isqrt(kernel.tile) // 4))
    return float(torch.cat([kernel.pairs(part, part).diagonal() for part in parts]).mean())


def _fill(
    out: Tensor,
    kernel: KernelFunction,
    left: Tensor,
    right: Tensor,
    n: int,
    *,
    first: int,
    lower: bool,
) -> None:
    """Fills the rows of the block that starts at point ``first``, in whole tiles, as far as n."""
    pairs = kernel.tile * (GPU_TILE_FACTOR if left.is_cuda else 1)
    tallest = _even(len(left), math.isqrt(pairs // 2))
    top = 0
    while top < min(len(left), n - first):
        # The first strips are low, so that a small n pays for little padding.
        strip = left[top : top + min(tallest, max(8, (first + top) // 2))]
        bottom = top + len(strip)
        needed = right[: first + bottom] if lower else right
        width = _even(len(needed), pairs // len(strip))
        for side in range(0, len(needed), width):
            columns = needed[side : side + width]
            out[top:bottom, side : side + len(columns)] = kernel.pairs(strip, columns)
        top = bottom


def _even(length: int, most: int) -> int:
    """The size of the fewest equal parts of at most ``most``."""
    return math.ceil(length / math.ceil(length / max(most, 1)))
