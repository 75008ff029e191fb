"""Makes the pieces of an image kernel's features, and reads them back by the numbers of rows."""

import hashlib
import io
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import cast
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from nstar.data import files
from nstar.data.splits import Rows
from nstar.errors import InputError
from nstar.spec.image_costs import ANCHOR_IMAGES
from nstar.spec.image_kernels import ImageKernel
from nstar.spec.pieces import MARK_BYTES, Making, pieces
from nstar.spec.recipe import Recipe
from nstar_workers.definitions import Definition
from nstar_workers.kernels.image_features import ImageFeatures, find_anchors
from nstar_workers.streams import Purpose, stream
from nstar_workers.tasks.images import ImageSource
from nstar_workers.tasks.source import Samples

_UNREADABLE = (OSError, ValueError, EOFError, BadZipFile)


class Numbered:
    """A seed's samples, with the number of its row in the file in place of each image."""

    def __init__(self, source: ImageSource) -> None:
        self._source, self.facts = source, source.facts

    def train(self, n: int) -> Samples:
        return Samples(self._source.train_rows[:n, None], self._source.train_labels(n))

    def test(self, count: int) -> Samples:
        return self._samples(self._source.test_rows[:count])

    def validation(self, count: int) -> Samples:
        return self._samples(self._source.validation_rows[:count])

    def _samples(self, rows: Rows) -> Samples:
        return Samples(rows[:, None], self._source.labels[rows])


def image_source(recipe: Recipe, seed: int = 0) -> ImageSource:
    return Definition(recipe.task, recipe.d)(root_seed=recipe.root_seed, seed=seed, pilot=False)


@torch.inference_mode()
def make(making: Making) -> dict[str, bytes]:
    """The content of each piece, by its name."""
    wanted, recipes = making.pieces, making.recipes
    content = [io.BytesIO() for _ in wanted]
    if (rows := wanted[0].rows) is None:
        np.savez(content[0], *(each.cpu().numpy() for each in _found_anchors(recipes[0])))
        return {wanted[0].name: content[0].getvalue()}
    x, anchors = _inputs(recipes[0], np.array(rows)), _marked_anchors(recipes[0])
    for file, features in zip(content, _features(recipes, anchors)(x), strict=True):
        np.save(file, features.cpu().numpy())
        file.write(anchors.mark)
    return {piece.name: file.getvalue() for piece, file in zip(wanted, content, strict=True)}


def stored_anchors(recipe: Recipe) -> list[Tensor]:
    """They are found again if they are no longer stored, or cannot be read."""
    if path := files.given(pieces(recipe)[0].name):
        with suppress(*_UNREADABLE), path.open("rb") as file, np.load(file) as arrays:
            return [torch.tensor(each, device=recipe.device) for each in arrays.values()]
    return _found_anchors(recipe)


@dataclass(frozen=True)
class _Anchors:
    """Another processor may find other anchors, so a piece ends with the mark of its own."""

    mark: bytes
    layers: list[Tensor] = field(compare=False)


def _marked_anchors(recipe: Recipe) -> _Anchors:
    layers = stored_anchors(recipe)
    content = b"".join(each.cpu().numpy().tobytes() for each in layers)
    return _Anchors(hashlib.sha256(content).digest()[:MARK_BYTES], layers)


class StoredFeatures:
    """Those of the images whose rows are given. Any that no sound piece holds are computed."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._pieces = recipe, pieces(recipe)[1:]
        self._width = cast(ImageKernel, recipe.model).feature_costs(recipe.d).features
        self._anchors = _marked_anchors(recipe)

    def __call__(self, numbers: Tensor) -> Tensor:
        rows = numbers.flatten().long().cpu().numpy()
        features = np.empty((len(rows), self._width), np.float32)
        places, within = np.divmod(rows, len(self._pieces[0].rows or ()))
        lacking = np.ones(len(rows), dtype=bool)
        for place in np.unique(places):
            if path := files.given(self._pieces[place].name):
                # Mapped for a moment only, so that the pages read do not add up in this process.
                with suppress(*_UNREADABLE), path.open("rb") as file:
                    file.seek(-MARK_BYTES, os.SEEK_END)
                    if file.read() == self._anchors.mark:
                        wanted = places == place
                        features[wanted] = np.load(path, mmap_mode="r")[within[wanted]]
                        lacking[wanted] = False
        if lacking.any():
            computed = _features((self._recipe,), self._anchors)
            features[lacking] = computed.first(_inputs(self._recipe, rows[lacking])).cpu()
        return torch.from_numpy(features)


@lru_cache(maxsize=1)
def _features(recipes: Sequence[Recipe], anchors: _Anchors) -> ImageFeatures:
    models = [cast(ImageKernel, recipe.model) for recipe in recipes]
    return ImageFeatures(models, recipes[0].d, anchors.layers)


@lru_cache(maxsize=1)
def _found_anchors(recipe: Recipe) -> list[Tensor]:
    if not len(rows := image_source(recipe).untested_rows()[:ANCHOR_IMAGES]):
        raise InputError("anchors need images that are never tested on; set `reserve: true`")
    x, rng = _inputs(recipe, rows), stream(recipe.root_seed, Purpose.INIT, recipe.d)
    return find_anchors(cast(ImageKernel, recipe.model), recipe.d, x.to(recipe.device), rng)


def _inputs(recipe: Recipe, rows: Rows) -> Tensor:
    return torch.from_numpy(image_source(recipe).images(rows).reshape(len(rows), -1))
