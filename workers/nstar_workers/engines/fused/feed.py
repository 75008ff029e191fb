"""The samples of a pack of nets, and the order in which compiled code reads them."""

import numpy as np
from numpy.typing import NDArray

from nstar_workers.engines.fused.lanes import aligned, interleaved, on_lanes
from nstar_workers.engines.interface import Indices, ModelBatch
from nstar_workers.engines.steps import batch_order


class Feed:
    """``arrays`` and ``counts`` are the training loop's arguments that concern the data."""

    def __init__(self, batch: ModelBatch, assignment: Indices) -> None:
        data, training, root_seed = batch.data, batch.spec.training, batch.spec.root_seed
        nets, lanes = assignment.ravel(), assignment.size
        n, dataset = batch.n[nets], batch.dataset[nets]
        x = interleaved([data[dataset[c]].x[: n[c]] for c in range(assignment.shape[1])])
        y = aligned(len(x), lanes)
        for lane in range(lanes):
            y[: n[lane], lane] = data[dataset[lane]].y[: n[lane]]
        groups = np.unique(n)
        self._orders = [
            batch_order(root_seed, size, training.batch_size, training.steps)
            for size in groups.tolist()
        ]
        order = self._orders[0]
        self.batch: int = order.shape[1]
        self.arrays: dict[str, NDArray[np.generic]] = {"x": x, "y": y, "order": order}
        self.counts = {"batch": self.batch, "order_stride": 0, "order_size": self.batch}
        if len(groups) > 1:
            self.counts |= {"groups": len(groups), "x_stride": x.shape[1] // lanes}
            self.arrays = {
                "x": aligned(self.batch, x.shape[1]),
                "y": aligned(self.batch, lanes),
                "order": np.arange(self.batch, dtype=np.int32),
                "orders": np.array([one.ctypes.data for one in self._orders], dtype=np.uintp),
                "members": on_lanes((n[:, None] == groups).astype(np.float32)),
                "all_x": x,
                "all_y": y,
            }
        elif order.strides[0]:
            self.counts |= {"order_stride": self.batch, "order_size": order.size}
