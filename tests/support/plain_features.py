"""An image kernel's Nyström features as one would first write them in torch."""

import torch
from torch.nn import functional

from nstar_workers.kernels.image import pooling_matrix, whitened
from nstar_workers.kernels.image_features import JITTER


class PlainFeatures:
    """Each layer is a convolution, kappa, pooling, and a product with an inverse square root."""

    def __init__(self, model, d, anchors, dtype=torch.float32):
        self._model, self._shape, self._dtype, self._layers = model, model.shape_at(d), dtype, []
        for spec, own, sides in zip(model.layers, anchors, model.sides(d), strict=False):
            filters = own.view(len(own), spec.patch, spec.patch, -1).permute(0, 3, 1, 2)
            cosines = (own.double() @ own.double().T).clamp(-1, 1)
            raised = spec.kappa(cosines, torch) + JITTER * torch.eye(len(own), dtype=torch.float64)
            root = torch.linalg.cholesky(raised, upper=True).inverse()
            rows, columns = (torch.tensor(pooling_matrix(spec, side)) for side in sides)
            self._layers.append((spec, *(t.to(dtype) for t in (filters, root, rows, columns))))

    def __call__(self, x):
        return torch.cat([self._batch(part) for part in x.split(8)])

    def _batch(self, x):
        maps = x.view(-1, *self._shape).permute(0, 3, 1, 2)
        maps = (whitened(maps) if self._model.whiten else maps).to(self._dtype)
        for spec, filters, root, rows, columns in self._layers:
            maps, reach = maps.contiguous(memory_format=torch.channels_last), spec.patch // 2
            ones = maps.new_ones(1, 1, spec.patch, spec.patch)
            norms = functional.conv2d(maps.square().sum(1, True), ones, padding=reach).sqrt()
            cosines = functional.conv2d(maps, filters, padding=reach) / norms.clamp_min(1e-6)
            values = (norms * spec.kappa(cosines, torch)).permute(0, 2, 3, 1)
            pooled = columns @ (rows @ values.flatten(2)).unflatten(2, values.shape[2:])
            maps = (pooled @ root).permute(0, 3, 1, 2)
        return maps.flatten(1)
