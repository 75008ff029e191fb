"""The convolutional kernel for images of Mairal (2016), as Bietti (2021) ran it on CIFAR-10."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, field_validator

from nstar.errors import Problem
from nstar.spec.base import Task
from nstar.spec.fields import Count, CountOfD, Flag, Section, WordOr
from nstar.spec.image_costs import ANCHOR_IMAGES, FeatureCosts, LayerSize, feature_costs
from nstar.spec.kappas import AnyKappa, Exp
from nstar.spec.kernel_tasks import Images
from nstar.spec.ridge import SECONDS_PER_FLOP, SECONDS_PER_TERM, Anchors, KernelModel, RidgeTraining

Shape = tuple[int, int, int]
UNLABELLED = (
    f"The anchors come from up to {ANCHOR_IMAGES:,} training images, without their labels. "
    "n* counts labelled images only."
)


class ImageLayer(Section):
    """Patches, a kernel between them, and pooling."""

    kappa: AnyKappa = Exp(kind="exp", sigma=0.6)
    """The function of the cosine between two patches. It is multiplied by both their norms."""
    patch: Count = 3
    """The side of a patch, which is odd. Edges are padded with zeros."""
    pooling: WordOr[Literal["none", "global"], CountOfD] = "none"
    """`none`, `global`, or a factor s: 2s + 1 Gaussian taps at stride s, leaving side / s - 1."""

    @field_validator("patch")
    @classmethod
    def _odd(cls, patch: int) -> int:
        if patch % 2 == 0:
            raise ValueError(f"must be odd, so that it has a centre; try {patch + 1}")
        return patch

    def output_side(self, side: int) -> int:
        if isinstance(self.pooling, str):
            return side if self.pooling == "none" else 1
        return side // self.pooling - 1


class ImageKernel(KernelModel):
    """Layers of patch kernels and pooling. An input is an image's rows, with channels last."""

    kind: Literal["image_kernel"]
    layers: Annotated[tuple[ImageLayer, ...], Field(min_length=1, max_length=16)] = (
        ImageLayer(pooling=2),
        ImageLayer(pooling=5),
    )
    """The default is the best row of Bietti's table. It needs images of at least 22 by 22."""
    whiten: Flag = True
    """Partly whiten each image's 3 by 3 patches, by that image's own statistics."""
    shape: tuple[Count, Count, Count] | None = None
    """Height, width and channels. Unset: a square of 1 or 3 channels, whichever has d numbers."""
    anchors: tuple[Anchors, ...] | None = None
    """For each layer, how many patches a Nyström approximation of it rests on. Unset: exact."""

    def shape_at(self, d: int) -> Shape:
        """The image's shape. Its product is not d where there is none."""
        channels = 1 if math.isqrt(d) ** 2 == d else 3
        side = math.isqrt(d // channels)
        return self.shape or (side, side, channels)

    def sides(self, d: int) -> list[tuple[int, int]]:
        """The height and width that enter each layer, and those that leave the last."""
        sides = [self.shape_at(d)[:2]]
        for layer in self.layers:
            sides.append((layer.output_side(sides[-1][0]), layer.output_side(sides[-1][1])))
        return sides

    def problems(self, d: int) -> Iterator[Problem]:
        if faults := list(self.unless_rows(d, self.kind)):
            yield from faults
            return
        if math.prod(self.shape_at(d)) != d:
            message = f"d={d} is not {self.shape or 'a square of 1 or 3 channels'}"
            yield Problem("shape", f"{message}; give [height, width, channels] with that product")
            return
        if self.anchors is not None and len(self.anchors) != len(self.layers):
            yield Problem("anchors", f"needs a number for each of the {len(self.layers)} layers")
        sides = self.sides(d)
        if self.whiten and min(sides[0]) < 3:
            yield Problem("whiten", "needs images of at least 3 by 3")
        for place, layer in enumerate(self.layers):
            image = "{} by {}".format(*sides[place])
            if layer.patch > 2 * max(sides[place]) + 1:
                yield Problem(f"layers[{place}].patch", f"is too wide for a map of {image}")
            if min(sides[place + 1]) < 1:
                message = f"{layer.pooling} leaves nothing of a map of {image}"
                yield Problem(f"layers[{place}].pooling", f"{message}; use less, or `global`")
                return

    def arm_problems(self, d: int, task: Task, training: RidgeTraining) -> Iterator[Problem]:
        yield from super().arm_problems(d, task, training)
        if isinstance(task, Images) and (shape := task.shape_at(d)) not in (None, self.shape_at(d)):
            yield Problem("model.shape", f"the task's images at d={d} need {list(shape or ())}")

    def has_fixed_anchors(self, task: Task) -> bool:
        # On other tasks, or with pixels that are scaled anew at each n, they follow the seed.
        return bool(self.anchors) and isinstance(task, Images) and task.standardize is not True

    def reading_costs(self, d: int, task: Task, inputs: int) -> tuple[float, float]:
        if not self.anchors:
            return 0.0, 0.0
        if isinstance(task, Images) and self.has_fixed_anchors(task):
            # The images that anchors come from, as bytes and as floats, and one round's of them.
            return 0.0, 10 * d * min(task.rows or ANCHOR_IMAGES, ANCHOR_IMAGES)
        # Nothing is stored, so the trial makes its features, from inputs that it holds and scales.
        costs = self.feature_costs(d)
        seconds = costs.anchor_seconds + inputs * (costs.trunk_seconds + costs.last_seconds)
        return seconds, 3 * 8 * d * (inputs + ANCHOR_IMAGES)

    def disclosures(self) -> tuple[str, ...]:
        return (UNLABELLED,) if self.anchors else ()

    def feature_costs(self, d: int) -> FeatureCosts:
        anchors, sides = self.anchors or (), self.sides(d)
        channels = (self.shape_at(d)[2], *anchors)
        return feature_costs(
            [
                LayerSize(
                    layer.patch,
                    channels[i],
                    count,
                    sides[i],
                    math.prod(sides[i + 1]),
                    layer.kappa.cost(),
                )
                for i, (layer, count) in enumerate(zip(self.layers, anchors, strict=True))
            ]
        )

    def rank(self, d: int) -> int | None:
        return self.anchors[-1] * math.prod(self.sides(d)[-1]) if self.anchors else None

    def peaks(self, d: int, training: RidgeTraining) -> tuple[int, ...]:
        """With anchors, also where its features are just determined."""
        peaks, rank = super().peaks(d, training), self.rank(d)
        return (*peaks, rank) if peaks and rank else peaks

    def most_paired(self, d: int) -> float:
        return super().most_paired(d) / 2

    def feature_seconds(self, d: int) -> float:
        return 2e-9 * (self.rank(d) or 0)  # they are read; making them is counted once, apart

    def pair_seconds(self, d: int) -> float:
        if rank := self.rank(d):
            return 2 * rank * SECONDS_PER_FLOP
        first_patch = self.layers[0].patch ** 2 * self.shape_at(d)[2]
        seconds = 0.0
        for place, (height, width) in enumerate(self.sides(d)[:-1]):
            layer = self.layers[place]
            flops = 2 * first_patch if place == 0 else 0
            flops += 0 if layer.pooling == "none" else 2 * height
            terms = layer.kappa.cost() + (0.5 if place == 0 else 1.2 * layer.patch)
            seconds += (height * width) ** 2 * (terms * SECONDS_PER_TERM + flops * SECONDS_PER_FLOP)
        return seconds

    def expected_samples(self, d: int, task: Task, target_error: float) -> float | None:
        # Pooling takes away most of the dependence on the size of the image.
        return task.signature(d).columns / target_error

    def numbers_per_input(self, d: int) -> float:
        return self.rank(d) or d + sum(height * width for height, width in self.sides(d))

    def numbers_per_sample(self, d: int) -> float:
        return d / 8 if self.anchors else super().numbers_per_sample(d)

    def numbers_per_tile(self, d: int) -> float:
        if self.anchors:
            return self.feature_costs(d).numbers
        height, width, _ = self.shape_at(d)
        return 2**23 + 6 * (height * width) ** 2 + 64 * d * self.layers[0].patch ** 2
