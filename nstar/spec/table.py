"""A task on the user's own data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, SerializerFunctionWrapHandler, model_serializer

from nstar.data.files import digest
from nstar.data.limits import Limit
from nstar.data.splits import Sizes, Split, independent_sizes
from nstar.errors import InputError, Problem, SpecError
from nstar.spec.base import Standardize, Task
from nstar.spec.fields import Count, Flag, Index, Real, Section

if TYPE_CHECKING:
    from nstar.data.dataset import TableData

LEAST_ROWS = 8
MOST_TEST_ROWS = 4096
TIES = ("group", "time")


def _as_name(value: object) -> object:
    """YAML reads a column called 2024 as a number."""
    return str(value) if type(value) is int else value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | int | float) else value


Name = Annotated[str, Field(min_length=1, max_length=1000), BeforeValidator(_as_name)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_as_list)]


class TableShape(Section):
    """What a data file was found to hold."""

    rows: Count
    """The rows that can be used, for training and testing together."""
    features: Count
    """The features, with each text column counted by its categories."""
    classes: Count | None = None
    """The number of classes, in classification."""
    split: tuple[Count, Count, Index, Count] | None = None
    """Where groups, time or copies shape the split: the test rows, the training rows, those for
    choosing a training length, and the independent rows or groups that test sets come from."""


class TableTask(Task):
    """Rows of a table or an `.npz`. They are split into training and test
    rows, by group and by time where the file has them. A d below the number of features takes d of
    them, and a larger d appends standard normal noise features."""

    kind: Literal["table"]
    file: Name
    """The name of a data file: a table in a common format, or `.npz` with an array `x`."""
    target: Name = "y"
    """The column or array to predict."""
    features: Names | None = None
    """The columns to learn from, in order. Unset: all others, except identifiers."""
    ignore: Names = ()
    """Columns to leave out."""
    classify: Flag | None = None
    """Treat the target as classes, and measure the error rate. Unset: only if it is text."""
    take: Literal["first", "random"] = "first"
    """Which features a smaller d takes: the `first` d, or a `random` d for each seed."""
    standardize: Standardize = True
    """Centre and scale each feature and a numeric target, by the n training samples alone. `target`
    leaves the features as they are. Built-in models see to their target whatever this says."""
    group: Name | None = "auto"
    """The column whose groups each stay on one side of the split. `auto` takes one that is named
    like an identifier and has at least 20 values, which repeat, or else one whose rows are repeated
    measurements. `null` takes none."""
    time: Name | None = "auto"
    """The column whose latest rows are the test set. `auto` takes a column of dates or times
    along which neighbouring rows are correlated. `null` takes none."""
    copies: Literal["auto", "together", "split"] = "auto"
    """Whether rows with equal features stay `together` on one side of the split. With `auto` they
    do, unless their targets differ or the features take so few values that repeats are expected."""
    missing: Literal["mean", "drop"] = "mean"
    """Fill a missing feature with its `mean` over the n training samples, or `drop` its row."""
    missing_values: (
        Annotated[tuple[Real | Name, ...], BeforeValidator(_as_list), Field(max_length=100)] | None
    ) = None
    """Numbers or words that stand for an empty cell. Unset: a file is refused if a number such as
    -200 recurs far from the rest of its column. An empty list keeps such numbers."""
    header: Flag | None = None
    """`false` names the columns `1`, `2`, and so on. Unset: if the file plainly has none."""
    test_rows: Count | None = None
    """Rows held out for testing. Unset: a quarter of them, and at most 4096."""
    reserve: Flag = False
    """Draw test sets from a fixed part of the rows, and leave the rest to pilot trials. It is
    turned on at submission if an arm on this task has its steps or rate chosen."""
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = None
    """The file's hash, filled in at submission. If it is given, the file must match."""
    shape: TableShape | None = None
    """Filled in at submission."""

    numerics: ClassVar[int] = 2

    @model_serializer(mode="wrap")
    def _with_nulls(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        # Left out of a saved spec as unset, these would be read back as `auto`.
        return handler(self) | {name: None for name in TIES if getattr(self, name) is None}

    def problems(self, d: int) -> Iterator[Problem]:
        if self.target in (self.features or ()):
            yield Problem("features", f"holds the target, {self.target!r}")
        for name in TIES:
            if getattr(self, name) == self.target != "auto":
                yield Problem(name, f"is the target, {self.target!r}")
        if self.shape and self.wanted_test_rows() > self.shape.rows - 2:
            message = f"leaves nothing to train on: the file has {self.shape.rows} usable rows"
            yield Problem("test_rows", message)
        elif self.reserve and self.most_pilot_samples() == 0:
            message = "leaves no rows to choose a training on; lower it, or fix the steps and lr"
            yield Problem("test_rows", message)

    def for_pilots(self) -> Self:
        return self.model_copy(update={"reserve": True})

    def pinned(self, path: Path) -> Self:
        sha256, found, _ = self._surveyed(path)
        if self.sha256 not in (None, sha256):
            message = f"{self.file!r} has changed, and its hash is now {sha256}; remove this field"
            raise SpecError([Problem("sha256", f"{message} to use the file as it is")])
        return self.model_copy(update={"sha256": sha256, **found})

    def notices(self, path: Path) -> tuple[str, ...]:
        return tuple(f"{self.file}: {note}" for note in self._surveyed(path)[2])

    def class_count(self) -> int | None:
        # Until the file is read, all that is known is that there are at least two.
        return self.shape.classes if self.shape else 2 if self.classify else None

    def metric(self) -> str:
        return super().metric() if self.class_count() else "noisy_mse"

    def has_validation(self) -> bool:
        return False

    def wanted_test_rows(self) -> int:
        quarter = self.shape.rows // 4 if self.shape else MOST_TEST_ROWS
        return self.test_rows or min(quarter, MOST_TEST_ROWS)

    def default_test_samples(self) -> int:
        return sizes.test if (sizes := self._sizes()) else self.wanted_test_rows()

    def most_test_samples(self) -> int | None:
        return self.default_test_samples() if self.shape else self.test_rows

    def most_samples(self) -> int | None:
        return sizes.train if (sizes := self._sizes()) else None

    def most_pilot_samples(self) -> int | None:
        return sizes.pilot_train if (sizes := self._sizes()) else None

    def shared_test_rows(self) -> int | None:
        return sizes.shared if (sizes := self._sizes()) else None

    def _sizes(self) -> Sizes | None:
        if self.shape is None:
            return None
        if self.shape.split:
            return Sizes(*self.shape.split)
        return independent_sizes(self.shape.rows, self.wanted_test_rows(), reserve=self.reserve)

    def read(self, path: Path) -> TableData:
        """The file's inputs and labels, before any split or scaling."""
        from nstar.data.content import Choices
        from nstar.data.dataset import read_dataset

        choices = Choices(**{field.name: getattr(self, field.name) for field in fields(Choices)})
        return read_dataset(path.read_bytes(), choices, max_bytes=_max_bytes())

    def split(self, data: TableData) -> Split:
        units = np.arange(len(data.y)) if data.units is None else data.units
        ordered = data.time is not None
        times = None if data.group is None else data.times
        wanted = self.wanted_test_rows()
        return Split(units, wanted, ordered=ordered, reserve=self.reserve, times=times)

    def _surveyed(self, path: Path) -> tuple[str, dict[str, Any], tuple[str, ...]]:
        try:
            Limit(_max_bytes()).check_bytes(path.stat().st_size)
            sha256 = digest(path)
            return sha256, *_survey(self.model_copy(update={"sha256": sha256, "shape": None}), path)
        except InputError as error:
            raise SpecError([Problem("file", str(error))]) from None


@lru_cache(maxsize=64)
def _survey(task: TableTask, path: Path) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The fields that the file settles, and notes on it.

    The task holds the file's hash, so a plan and the submission after it read the file once.
    """
    dataset = task.read(path)
    rows, features = dataset.x.shape
    if rows < LEAST_ROWS:
        message = f"has {rows} usable rows, and at least {LEAST_ROWS} are needed."
        raise InputError(" ".join([message, *dataset.notes]))
    shape = TableShape(rows=rows, features=features, classes=dataset.classes)
    if dataset.units is not None:
        split = task.model_copy(update={"shape": shape}).split(dataset)
        sizes = split.sizes(by_group=dataset.group is not None)
        if dataset.times is not None:
            from nstar.data.autocorrelation import effective_rows

            test = split.draw(np.random.default_rng(0))[0]
            x, y, times = dataset.x[test], dataset.y[test], dataset.times[test]
            worth = effective_rows(x, y, times, classes=dataset.classes is not None)
            sizes = sizes._replace(shared=min(sizes.shared, worth))
        shape = shape.model_copy(update={"split": tuple(sizes)})
    return {"shape": shape, "group": dataset.group, "time": dataset.time}, dataset.notes


def _max_bytes() -> int:
    from nstar.settings import load_settings  # late: engines import specs without its library

    return load_settings().max_table_bytes
