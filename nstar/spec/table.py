"""A task on the user's own data."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import BeforeValidator, Field

from nstar.data.files import digest, locate
from nstar.data.limits import Limit
from nstar.errors import InputError, Problem, SpecError
from nstar.spec.base import Task
from nstar.spec.fields import Count, Flag, Section

if TYPE_CHECKING:
    from nstar.data.dataset import TableData

LEAST_ROWS = 8
MOST_TEST_ROWS = 4096


def _as_name(value: object) -> object:
    """YAML reads a column called 2024 as a number."""
    return str(value) if type(value) is int else value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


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


class TableTask(Task):
    """Rows of a table or an `.npz` in the data folder. Each seed splits them anew into training
    and test rows. A d below the number of features takes d of them, and a larger d appends
    standard normal noise features."""

    kind: Literal["table"]
    file: Name
    """A path inside `NSTAR_DATA_DIR`: CSV, TSV, xlsx, Parquet, or `.npz` with an array `x`."""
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
    standardize: Flag = True
    """Give each feature mean 0 and variance 1 over the training rows."""
    missing: Literal["mean", "drop"] = "mean"
    """Fill a missing feature with its `mean` over the training rows, or `drop` its row."""
    test_rows: Count | None = None
    """Rows held out for testing. Unset: a quarter of them, and at most 4096."""
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = None
    """The file's hash, filled in at submission. If it is given, the file must match."""
    shape: TableShape | None = None
    """Filled in at submission."""

    def problems(self, d: int) -> Iterator[Problem]:
        if self.target in (self.features or ()):
            yield Problem("features", f"holds the target, {self.target!r}")
        if self.noise and self.class_count():
            yield Problem("noise", "cannot be added to classes; remove it")
        if self.shape and self.default_test_samples() > self.shape.rows - 2:
            message = f"leaves nothing to train on: the file has {self.shape.rows} usable rows"
            yield Problem("test_rows", message)

    def pinned(self, data_folder: Path) -> Self:
        sha256, shape, _ = self._surveyed(data_folder)
        if self.sha256 not in (None, sha256):
            message = f"{self.file!r} has changed, and its hash is now {sha256}; remove this field"
            raise SpecError([Problem("sha256", f"{message} to use the file as it is")])
        return self.model_copy(update={"sha256": sha256, "shape": shape})

    def notices(self, data_folder: Path) -> tuple[str, ...]:
        return tuple(f"{self.file}: {note}" for note in self._surveyed(data_folder)[2])

    def class_count(self) -> int | None:
        # Until the file is read, all that is known is that there are at least two.
        return self.shape.classes if self.shape else 2 if self.classify else None

    def metric(self) -> str:
        return super().metric() if self.class_count() else "noisy_mse"

    def has_validation(self) -> bool:
        return False

    def default_test_samples(self) -> int:
        quarter = self.shape.rows // 4 if self.shape else MOST_TEST_ROWS
        return self.test_rows or min(quarter, MOST_TEST_ROWS)

    def most_test_samples(self) -> int | None:
        return self.default_test_samples() if self.shape else self.test_rows

    def most_samples(self) -> int | None:
        return self.shape.rows - self.default_test_samples() if self.shape else None

    def read(self, path: Path) -> TableData:
        """The file's inputs and labels, before any split or scaling."""
        from nstar.data.dataset import read_dataset

        return read_dataset(
            path.read_bytes(),
            target=self.target,
            features=self.features,
            ignore=self.ignore,
            classify=self.classify,
            drop_incomplete=self.missing == "drop",
            max_bytes=_max_bytes(),
        )

    def _surveyed(self, data_folder: Path) -> tuple[str, TableShape, tuple[str, ...]]:
        try:
            path = locate(data_folder, self.file)
            Limit(_max_bytes()).check_bytes(path.stat().st_size)
            sha256 = digest(path)
            return sha256, *_survey(self.model_copy(update={"sha256": sha256, "shape": None}), path)
        except InputError as error:
            raise SpecError([Problem("file", str(error))]) from None


@lru_cache(maxsize=64)
def _survey(task: TableTask, path: Path) -> tuple[TableShape, tuple[str, ...]]:
    """The task holds the file's hash, so a plan and the submission after it read the file once."""
    dataset = task.read(path)
    rows, features = dataset.x.shape
    if rows < LEAST_ROWS:
        message = f"has {rows} usable rows, and at least {LEAST_ROWS} are needed."
        raise InputError(" ".join([message, *dataset.notes]))
    return TableShape(rows=rows, features=features, classes=dataset.classes), dataset.notes


def _max_bytes() -> int:
    from nstar.settings import load_settings  # late: engines import specs without its library

    return load_settings().max_table_bytes
