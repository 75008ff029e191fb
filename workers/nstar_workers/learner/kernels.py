"""The kernel that a trial fits: the model's own, or the product of features that approximate it."""

from typing import cast

import torch
from torch import Tensor

from nstar.spec.image_costs import ANCHOR_IMAGES
from nstar.spec.image_kernels import ImageKernel
from nstar.spec.pieces import pieces
from nstar.spec.recipe import Recipe
from nstar.spec.ridge import KernelModel, RidgeTraining
from nstar_workers.datasets import Dataset, TrialSamples
from nstar_workers.definitions import Definition
from nstar_workers.kernels.anchors import OfFeatures, Projection
from nstar_workers.kernels.gram import KernelFunction
from nstar_workers.kernels.image_features import ImageFeatures, find_anchors
from nstar_workers.learner.pieces import Numbered, StoredFeatures, image_source, stored_anchors
from nstar_workers.streams import Purpose, stream


def exact_kernel(recipe: Recipe, device: str) -> KernelFunction:
    return Definition(recipe.model, recipe.d)(like=_like(recipe, device))


def _like(recipe: Recipe, device: str) -> Tensor:
    dtype = cast(RidgeTraining, recipe.training).dtype
    return torch.empty(0, dtype=getattr(torch, dtype), device=device)


class Kernels:
    """Those of one seed. Where features are stored, ``data`` has row numbers for its inputs."""

    def __init__(self, recipe: Recipe, seed: int) -> None:
        self._recipe, self._seed, self._model = recipe, seed, cast(KernelModel, recipe.model)
        self.like = _like(recipe, recipe.device)
        """A tensor with the type and the device of the inputs."""
        self.data = self.own_data = Dataset(recipe, seed)
        if pieces(recipe):
            self.data = self.own_data.served_by(Numbered(image_source(recipe, seed)))

    def pairs_samples(self, n: int) -> bool:
        return n <= self._model.most_paired(self._recipe.d)

    def for_trials(self, samples: TrialSamples) -> KernelFunction:
        if pieces(self._recipe):
            return OfFeatures(StoredFeatures(self._recipe))
        return self.on(self._recipe.device, samples)

    def on(self, device: str, samples: TrialSamples) -> KernelFunction:
        """For inputs as the task gives them, once they are scaled as these samples are."""
        recipe, model = self._recipe, self._model
        if isinstance(model, ImageKernel) and model.anchors:
            anchors = [each.to(device) for each in self._image_anchors(model, samples)]
            return OfFeatures(ImageFeatures([model], recipe.d, anchors).first)
        if self.pairs_samples(len(samples.own.y)):
            return exact_kernel(recipe, device)
        first = _like(recipe, device).new_tensor(samples.train.x[: model.rank(recipe.d)])
        return OfFeatures(Projection(exact_kernel(recipe, device), first))

    def _image_anchors(self, model: ImageKernel, samples: TrialSamples) -> list[Tensor]:
        recipe = self._recipe
        if pieces(recipe):
            return stored_anchors(recipe)
        x = self.data.train(min(ANCHOR_IMAGES, self.data.most_samples or ANCHOR_IMAGES)).x
        rng = stream(recipe.root_seed, Purpose.INIT, recipe.d, self._seed)
        return find_anchors(model, recipe.d, self.like.new_tensor(samples.scaling.inputs(x)), rng)
