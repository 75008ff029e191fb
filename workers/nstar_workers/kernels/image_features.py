"""An image kernel approximated layer by layer, as in Mairal's convolutional kernel networks.

Each layer puts in place of a patch its projection on the span of that layer's anchors, in the
kernel's own space. The products of two images' last maps then approximate the kernel.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from nstar.spec.image_costs import BATCH, IMAGES_PER_ROUND, ROUNDS, patches_per_round
from nstar.spec.image_kernels import ImageKernel, ImageLayer
from nstar_workers.kernels import anchors as nystrom
from nstar_workers.kernels.cosines import NORM_FLOOR, kappa_of_cosines, unit
from nstar_workers.kernels.gram import padded
from nstar_workers.kernels.image import Layer, whitened
from nstar_workers.kernels.patches import PatchCosines, patch_norms, windows

JITTER = 1e-4
"""Added to the anchors' Gram matrix. It bounds how much float32's rounding is magnified."""


class FeatureLayer:
    """Layers that differ only in kappa and pooling, which share their anchors and cosines."""

    def __init__(
        self, specs: Sequence[ImageLayer], anchors: Tensor, sides: tuple[int, int]
    ) -> None:
        self._patch = specs[0].patch
        self._cosines = PatchCosines(anchors, self._patch, sides, BATCH)
        self._layers = [Layer(spec, sides, anchors) for spec in specs]
        exact = unit(anchors.double())
        cosines = exact @ exact.T
        grams = (kappa_of_cosines(spec.kappa, cosines.clone()) for spec in specs)
        self._roots = [nystrom.root(gram, JITTER).to(anchors.dtype) for gram in grams]

    def __call__(self, maps: Tensor) -> list[Tensor]:
        """Each one's next maps."""
        norms = patch_norms(maps, self._patch)
        blocks: list[list[Tensor]] = [[] for _ in self._layers]
        for cosines in self._cosines(maps, norms):
            for layer, done in zip(self._layers, blocks, strict=True):
                own = cosines if layer is self._layers[-1] else cosines.clone()
                values = kappa_of_cosines(layer.spec.kappa, own).mul_(norms)
                pooled = layer.pool(values.reshape(1, len(maps) * maps.shape[1], -1))
                done.append(pooled.view(*layer.pooled_sides, maps.shape[2], -1))
        joined = (torch.cat(done, dim=3) for done in blocks)
        return [
            nystrom.over_root(values.flatten(0, 2), root).reshape(values.shape)
            for values, root in zip(joined, self._roots, strict=True)
        ]


class ImageFeatures:
    """The features of models with one ``trunk``, in float32. ``anchors`` are each layer's."""

    def __init__(self, models: Sequence[ImageKernel], d: int, anchors: Sequence[Tensor]) -> None:
        self._trunk = _Trunk(models[0], d, anchors[0].device)
        for each in anchors[:-1]:
            self._trunk.extend(each)
        lasts = [model.layers[-1] for model in models]
        self._last = FeatureLayer(lasts, anchors[-1], models[0].sides(d)[-2])

    def __call__(self, x: Tensor) -> list[Tensor]:
        """``[n, features]`` for each model, from inputs ``[n, d]``."""
        batches = [self._last(maps) for maps in self._trunk.batches(x)]
        return [
            torch.cat([maps.permute(2, 0, 1, 3).flatten(1) for maps in own])[: len(x)]
            for own in zip(*batches, strict=True)
        ]

    def first(self, x: Tensor) -> Tensor:
        return self(x)[0]


def find_anchors(model: ImageKernel, d: int, x: Tensor, rng: np.random.Generator) -> list[Tensor]:
    """For each layer, the centres of the patches that the layers before it make of these images."""
    trunk, found = _Trunk(model, d, x.device), list[Tensor]()
    for layer, count, sides in zip(model.layers, model.anchors or (), model.sides(d), strict=False):
        if found:
            trunk.extend(found[-1])
        drawn = min(patches_per_round(count), len(x) * math.prod(sides))
        rounds = (
            trunk.sample(x[rng.permutation(len(x))[:IMAGES_PER_ROUND]], layer.patch, wanted, rng)
            for wanted in (count, *[drawn] * ROUNDS)
        )
        found.append(nystrom.spherical_means(rounds, count))
    return found


class _Trunk:
    """Whitening and the first few layers."""

    def __init__(self, model: ImageKernel, d: int, device: torch.device) -> None:
        self._model, self._d, self._device = model, d, device
        self._layers: list[FeatureLayer] = []

    def extend(self, anchors: Tensor) -> None:
        place = len(self._layers)
        sides = self._model.sides(self._d)[place]
        self._layers.append(FeatureLayer([self._model.layers[place]], anchors, sides))

    def batches(self, x: Tensor) -> Iterator[Tensor]:
        for part in x.split(BATCH):
            images = padded(part, BATCH).to(self._device).view(-1, *self._model.shape_at(self._d))
            images = images.permute(0, 3, 1, 2)
            images = whitened(images) if self._model.whiten else images
            maps = images.permute(2, 3, 0, 1).float().contiguous()
            for layer in self._layers:
                (maps,) = layer(maps)
            yield maps

    def sample(self, x: Tensor, patch: int, count: int, rng: np.random.Generator) -> Tensor:
        """So many unit patches, drawn in proportion to their norms, as the kernel weighs them."""
        drawn = []
        shares = np.diff(np.linspace(0, count, -(-len(x) // BATCH) + 1).round()).astype(int)
        for maps, share in zip(self.batches(x), shares, strict=True):
            norms = patch_norms(maps, patch).squeeze(3).cpu().numpy() + NORM_FLOOR**2
            # The earliest of exponential clocks, so that a patch is drawn twice only if need be.
            order = np.argsort(rng.exponential(size=norms.shape) / norms, axis=None)
            real = max(1, np.count_nonzero(norms > NORM_FLOOR))
            at = np.unravel_index(np.resize(order[:real], share), norms.shape)
            drawn.append(windows(maps, patch).permute(2, 3, 4, 0, 1, 5)[at].flatten(1))
        return unit(torch.cat(drawn))
