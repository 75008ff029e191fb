"""Puts nets on vector lanes, and their data in the layout that compiled code reads."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from nstar_workers.engines.fused.layout import LINE
from nstar_workers.engines.fused.network import input_stride
from nstar_workers.engines.interface import Indices, ModelBatch
from nstar_workers.tasks.source import Floats

_SLAB = 2**16
"""Floats interleaved at a time, so that the part being written stays in the cache."""


def aligned(rows: int, width: int) -> Floats:
    """Zeros that start on a cache line."""
    spare = np.zeros(rows * width + LINE, dtype=np.float32)
    start = -spare.ctypes.data // 4 % LINE
    return spare[start : start + rows * width].reshape(rows, width)


def assign_lanes(batch: ModelBatch, nets: Indices, lanes: int) -> Iterator[Indices]:
    """Split ``nets`` into packs, each given as the net on every lane: ``[lanes / c, c]``.

    The nets of a column read the same samples, so only c copies of the inputs are needed. Nets of
    one n fill whole packs. What is left of several n shares a pack, if their batches are full.
    """
    mixed, mixed_sharing = nets[:0], lanes
    for n in np.unique(batch.n[nets]):
        group = nets[batch.n[nets] == n]
        group = group[np.argsort(batch.dataset[group], kind="stable")]
        _, sizes = np.unique(batch.dataset[group], return_counts=True)
        sharing = math.gcd(lanes, *sizes.tolist())
        for start in range(0, len(group), lanes):
            pack = group[start : start + lanes]
            if len(pack) == lanes or n <= batch.spec.training.batch_size:
                yield _filled(pack, lanes, sharing)
            elif len(mixed) + len(pack) <= lanes:
                mixed, mixed_sharing = np.append(mixed, pack), math.gcd(mixed_sharing, sharing)
            else:
                yield _filled(mixed, lanes, mixed_sharing)
                mixed, mixed_sharing = pack, sharing
    if len(mixed):
        yield _filled(mixed, lanes, mixed_sharing)


def _filled(nets: Indices, lanes: int, sharing: int) -> Indices:
    """Spare lanes repeat the first nets."""
    return np.resize(nets, lanes).reshape(-1, sharing).T


def on_lanes(values: Floats) -> Floats:
    """``[lanes, k]`` as k aligned vectors."""
    vectors = aligned(values.shape[1], len(values))
    vectors[:] = values.T
    return vectors


def interleaved(columns: Sequence[Floats]) -> Floats:
    """Arrays ``[n, d]`` as padded rows of ``[d, column]``. Short columns end in zeros."""
    n, d, width = max(map(len, columns)), columns[0].shape[1], len(columns)
    rows = aligned(n, input_stride(d, width))
    step = max(1, _SLAB // (d * width))
    for start in range(0, n, step):
        for c, column in enumerate(columns):
            slab = column[start : start + step]
            rows[start : start + len(slab), c : d * width : width] = slab
    return rows
