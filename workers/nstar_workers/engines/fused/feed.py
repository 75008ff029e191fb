"""The samples of a pack of nets, and the order in which compiled code reads them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nstar.spec.training import GradientTraining
from nstar_workers.engines.fused.lanes import aligned, interleaved, on_lanes
from nstar_workers.engines.interface import Indices, Population
from nstar_workers.engines.steps import batch_order
from nstar_workers.tasks.source import Samples


class Feed:
    """``arrays`` and ``counts`` are the training loop's arguments that concern the data."""

    def __init__(
        self,
        training: GradientTraining,
        root_seed: int,
        population: Population,
        seating: Indices,
        data: Sequence[Samples],
    ) -> None:
        nets, lanes = seating.ravel(), seating.size
        n, dataset = population.n[nets], population.dataset[nets]
        x = interleaved([data[dataset[c]].x[: n[c]] for c in range(seating.shape[1])])
        y = aligned(len(x), lanes)
        for lane in range(lanes):
            y[: n[lane], lane] = data[dataset[lane]].y[: n[lane]]
        cohorts = np.unique(n)
        self._orders = [
            batch_order(root_seed, size, training.batch_size, training.steps)
            for size in cohorts.tolist()
        ]
        order = self._orders[0]
        self.batch: int = order.shape[1]
        self.arrays: dict[str, NDArray[np.generic]] = {"x": x, "y": y, "order": order}
        self.counts = {"batch": self.batch, "order_stride": 0, "order_size": self.batch}
        if len(cohorts) > 1:
            self.counts |= {"cohorts": len(cohorts), "x_stride": x.shape[1] // lanes}
            self.arrays = {
                "x": aligned(self.batch, x.shape[1]),
                "y": aligned(self.batch, lanes),
                "order": np.arange(self.batch, dtype=np.int32),
                "orders": np.array([one.ctypes.data for one in self._orders], dtype=np.uintp),
                "members": on_lanes((n[:, None] == cohorts).astype(np.float32)),
                "all_x": x,
                "all_y": y,
            }
        elif order.strides[0]:
            self.counts |= {"order_stride": self.batch, "order_size": order.size}
