"""The tasks of Bietti's study of invariance, locality and depth."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field

from nstar.data import files
from nstar.data.images import ImageSet, read_images
from nstar.data.splits import Sizes, independent_sizes
from nstar.errors import InputError, Problem, SpecError, TooLargeError
from nstar.maths.sphere import multiplicity
from nstar.spec.base import Task
from nstar.spec.fields import Count, Flag, FollowsD, Index, NonNegative
from nstar.spec.groups import AnyGroup, Cyclic

MOST_TARGET_STEPS = 1_000_000
TEST_SAMPLES = 1024
"""Each test point costs a row of kernel values, so these tasks take fewer than the others."""


class KernelTask(Task):
    def default_test_samples(self) -> int:
        return TEST_SAMPLES


class Invariant(KernelTask):
    """A random function on the unit sphere, averaged over permutations of the coordinates."""

    kind: Literal["invariant"]
    group: AnyGroup = Cyclic(kind="cyclic")
    """A group makes the target invariant. A `deformation` set makes it stable."""
    target: Literal["polynomial", "rough"] = "polynomial"
    """`polynomial` has equal variance at each degree from 1 to `degree`. `rough` is the indicator
    of a spherical cap."""
    degree: Annotated[Count, Field(le=100), FollowsD()] = 3
    """The top degree K of the `polynomial` target."""
    threshold: Annotated[NonNegative, Field(lt=1), FollowsD()] = 0.7
    """The cosine at the edge of the `rough` target's cap."""

    def problems(self, d: int) -> Iterator[Problem]:
        if d < 2:
            yield Problem("", "invariant needs d of at least 2")
        elif faults := list(self.group.problems(d)):
            yield from (fault.under("group") for fault in faults)
        else:
            try:
                self.group.terms(d)
            except TooLargeError as error:
                yield Problem("group", str(error))
            else:
                yield from self._cost_problems(d)
        if self.target == "rough" and (1 - self.threshold**2) ** ((d - 1) / 2) < 1e-3:
            yield Problem(
                "threshold",
                f"at d={d} the cap holds under one input in a thousand; "
                "try {scale: 1.5, power: -0.5, max: 0.7}",
            )

    def _cost_problems(self, d: int) -> Iterator[Problem]:
        if self.target == "rough":
            return
        if multiplicity(d, self.degree) > 10**300:
            yield Problem("degree", f"has over 1e300 harmonics at d={d}; lower it")
        # Each degree runs its own recurrence for every member. A set's variance takes every pair.
        size = self.group.size(d)
        steps = size * self.degree * (self.degree + 1) // 2
        steps *= 1 if self.group.closed else 1 + size // TEST_SAMPLES
        if steps > MOST_TARGET_STEPS:
            yield Problem(
                "degree",
                f"{self.degree} over {size:,} members takes {steps:,} steps for each label, "
                f"against a limit of {MOST_TARGET_STEPS:,}. Lower it, or d",
            )


class Local(KernelTask):
    """The sum of the products of neighbours, on uniform signs round a ring."""

    kind: Literal["local"]

    numerics: ClassVar[int] = 2

    def problems(self, d: int) -> Iterator[Problem]:
        if d < 3:
            yield Problem("", "local needs d of at least 3")


class Interaction(KernelTask):
    """Independent patches on a sphere: the product of the sums of their first two coordinates."""

    kind: Literal["interaction"]
    patch: Annotated[Count, Field(ge=2), FollowsD()] = 3
    """Coordinates in a patch. It must divide d."""

    def problems(self, d: int) -> Iterator[Problem]:
        if d % self.patch:
            yield Problem("", f"interaction needs a multiple of its patch, {self.patch}, not d={d}")


class Images(Task):
    """Labelled images from a data file. d is height × width × channels, or that of a
    smaller square to which they are shrunk. The metric is the error rate."""

    kind: Literal["images"]
    file: Annotated[str, Field(min_length=1, max_length=1024)]
    """A folder, tar or zip with pictures as `train/<class>/*` and `test/<class>/*`, or with
    CIFAR-10's batches (Python or binary). Or an `.npz` of `x` and `y`."""
    test_rows: Count | None = None
    """Images held out for testing, drawn anew for each seed. Unset: the file's own test set, or
    else a quarter of the images."""
    validation_rows: Index = 0
    """Further images held out, for `ridge: oracle`."""
    reserve: Flag = False
    """Draw test sets from a fixed part of the images, and leave the rest to pilot trials. It is
    turned on at submission if an arm on this task has its steps or rate chosen, or is an
    `image_kernel` with anchors."""
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = None
    """The hash of the file. Filled in at submission; if given, it must match."""
    shape: tuple[Count, Count, Count] | None = None
    """Height, width and channels. Filled in at submission."""
    rows: Count | None = None
    """Images besides the file's own test set. Filled in at submission."""
    own_test_rows: Index = 0
    """Images in the file's own test set. Filled in at submission."""
    classes: Count | None = None
    """Distinct labels. Filled in at submission."""
    split: tuple[Index, Count, Index, Index] | None = None
    """Where some images are identical: the images held out, those for training, those for choosing
    a training length, and the distinct ones that test sets come from. Filled in at submission."""

    takes_folders: ClassVar[bool] = True
    numerics: ClassVar[int] = 2

    def for_pilots(self) -> Self:
        return self.model_copy(update={"reserve": True})

    def pinned(self, path: Path) -> Self:
        try:
            sha256 = files.digest(path)
            if self.sha256 not in (None, sha256):
                raise InputError(f"its hash is now {sha256}; remove `sha256` to use it as it is")
            images = self._read(path, sha256)
            found = {
                "sha256": sha256,
                "shape": images.x.shape[1:],
                "rows": len(images.x) - images.test_rows,
                "own_test_rows": images.test_rows,
                "classes": images.classes,
            }
            task = self.model_copy(update=found)
            split = images.split_of_copies(task.held_out_rows(), reserve=self.reserve)
        except InputError as error:
            raise SpecError(Problem("file", line) for line in str(error).splitlines()) from None
        return task.model_copy(update={"split": split and tuple(split.sizes(by_group=False))})

    def notices(self, path: Path) -> tuple[str, ...]:
        notes = self._read(path, self.sha256).notes if self.sha256 else ()
        copies = ["Some images are identical. None is both trained and tested on."]
        return tuple(f"{self.file}: {note}" for note in (*notes, *(copies if self.split else ())))

    def _read(self, path: Path, sha256: str) -> ImageSet:
        def verified() -> Path:
            if files.digest(path) != sha256:
                raise InputError("it changed while it was read; submit again once it is complete")
            return path

        return read_images(sha256, verified)

    def shape_at(self, d: int) -> tuple[int, int, int] | None:
        """The shape of the images served at d, if it is known and there is one."""
        if self.shape is None or math.prod(self.shape) == d:
            return self.shape
        height, width, channels = self.shape
        side = math.isqrt(d // channels)
        shrinks = height == width > side and side * side * channels == d
        return (side, side, channels) if shrinks else None

    def held_out_rows(self) -> int:
        """How many of ``rows`` are kept for testing."""
        return self.test_rows or (0 if self.own_test_rows else max(1, (self.rows or 0) // 4))

    def problems(self, d: int) -> Iterator[Problem]:
        if self.shape is not None and self.shape_at(d) is None:
            height, width, channels = self.shape
            smaller = f", or {channels} × a smaller square" if height == width else ""
            yield Problem(
                "",
                f"the images are {height} × {width} × {channels}, so d must be "
                f"{math.prod(self.shape)}{smaller}, not {d}",
            )
        if (left := self.most_samples()) is not None and left < 1:
            yield Problem("test_rows", f"leaves none of the {self.rows} images for training")

    def class_count(self) -> int:
        return self.classes or 2

    def has_validation(self) -> bool:
        return self.validation_rows > 0

    def most_test_samples(self) -> int | None:
        return (self._sizes(self.rows).test or self.own_test_rows) if self.rows else self.test_rows

    def default_test_samples(self) -> int:
        return self.test_rows or min(self.most_test_samples() or TEST_SAMPLES, TEST_SAMPLES)

    def most_samples(self) -> int | None:
        if self.rows is None:
            return None
        return self._sizes(self.rows).train - self.validation_rows

    def most_pilot_samples(self) -> int | None:
        return self.rows and self._sizes(self.rows).pilot_train

    def shared_test_rows(self) -> int | None:
        return self.rows and (
            self._sizes(self.rows).shared if self.held_out_rows() else self.own_test_rows
        )

    def _sizes(self, rows: int) -> Sizes:
        if self.split:
            return Sizes(*self.split)
        return independent_sizes(rows, self.held_out_rows(), reserve=self.reserve)
