"""Puts nets on vector lanes, and their data in the layout that compiled code reads."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from nstar_workers.engines.fused.network import LINE, input_stride
from nstar_workers.engines.interface import Indices, Population
from nstar_workers.tasks.source import Floats

_SLAB = 2**16
"""Floats interleaved at a time, so that the part being written stays in the cache."""


def aligned(rows: int, width: int) -> Floats:
    """Zeros that start on a cache line."""
    spare = np.zeros(rows * width + LINE, dtype=np.float32)
    start = -spare.ctypes.data // 4 % LINE
    return spare[start : start + rows * width].reshape(rows, width)


def seatings(population: Population, nets: Indices, lanes: int) -> Iterator[Indices]:
    """Split ``nets`` into packs of one n, each as the net on every lane: ``[lanes / c, c]``.

    The nets of a column learn from one data set, so only c copies of the inputs are needed. Spare
    columns repeat others.
    """
    for n in np.unique(population.n[nets]):
        cohort = nets[population.n[nets] == n]
        cohort = cohort[np.argsort(population.dataset[cohort], kind="stable")]
        _, sizes = np.unique(population.dataset[cohort], return_counts=True)
        sharing = math.gcd(lanes, *sizes.tolist())
        for start in range(0, len(cohort), lanes):
            yield np.resize(cohort[start : start + lanes], lanes).reshape(-1, sharing).T


def on_lanes(values: Floats) -> Floats:
    """``[lanes, k]`` as k aligned vectors."""
    vectors = aligned(values.shape[1], len(values))
    vectors[:] = values.T
    return vectors


def interleaved(columns: Sequence[Floats]) -> Floats:
    """Arrays ``[n, d]`` as n padded rows of ``[d, column]``."""
    (n, d), width = columns[0].shape, len(columns)
    rows = aligned(n, input_stride(d, width))
    step = max(1, _SLAB // (d * width))
    for start in range(0, n, step):
        for c, column in enumerate(columns):
            rows[start : start + step, c : d * width : width] = column[start : start + step]
    return rows
