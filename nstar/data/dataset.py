"""A user's data file as inputs and labels. The API measures it, and workers learn from it."""

import io
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np

from nstar.data.features import MOST_CATEGORIES, column_values, identifies, one_hot
from nstar.data.limits import Limit
from nstar.data.numbers import Values, read_numbers
from nstar.data.reading import read_table
from nstar.data.table import Table, listed, name_key, quoted
from nstar.errors import InputError


@dataclass(frozen=True, kw_only=True, eq=False)
class TableData:
    x: Values
    """``[rows, features]``, NaN where a value is missing."""
    y: Values
    """The target, or the number of each row's class."""
    classes: int | None
    """None for regression."""
    notes: tuple[str, ...]
    """What was done to the file's content on the way, as sentences."""


def read_dataset(
    data: bytes,
    *,
    target: str,
    features: Sequence[str] | None,
    ignore: Sequence[str],
    classify: bool | None,
    drop_incomplete: bool,
    max_bytes: int,
) -> TableData:
    """``classify`` left as None is true for a target of text."""
    limit, notes = Limit(max_bytes), list[str]()
    if _is_npz(data):
        if features or ignore:
            raise InputError("an .npz has no column names, so `features` and `ignore` cannot apply")
        x, y, is_text = _from_arrays(data, target, limit)
    else:
        wanted = {name_key(name) for name in (target, *(features or ()), *ignore)}
        table = read_table(data, recognises=lambda c: name_key(c) in wanted, max_bytes=max_bytes)
        x, y, is_text, notes = _from_table(table, target, features, ignore, limit)
    y, classes = _labels(y, target, is_text, classify)
    x, y, on_rows = _usable_rows(x, y, target, drop_incomplete)
    return TableData(x=x, y=y, classes=classes, notes=(*notes, *on_rows))


def _is_npz(data: bytes) -> bool:
    # A zip file opens with its first member's name, 30 bytes in.
    length = int.from_bytes(data[26:28], "little")
    return data.startswith(b"PK\x03\x04") and data[30 : 30 + length].endswith(b".npy")


def _from_arrays(data: bytes, target: str, limit: Limit) -> tuple[Values, Values, bool]:
    """The inputs, the labels, and whether those are the ranks of texts."""
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            limit.check_bytes(sum(m.file_size for m in arrays.zip.infolist()), unpacked=True)
            inputs = next((name for name in ("x", "X", "data") if name in arrays.files), None)
            if inputs is None or target not in arrays.files:
                raise InputError(
                    f"the .npz needs the arrays 'x' and {quoted(target)}; "
                    f"it has {listed(map(quoted, arrays.files))}"
                )
            x, y = arrays[inputs], arrays[target]
    except InputError:
        raise
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"the .npz is damaged, or holds Python objects ({error})") from None
    if x.ndim == 0 or x.size == 0 or y.shape not in {(len(x),), (len(x), 1)}:
        raise InputError(f"x is {x.shape} and {target} is {y.shape}; give one label for each row")
    if x.dtype.kind not in "biuf" or y.dtype.kind not in "biufUS":
        raise InputError(f"x must hold real numbers, and {target} numbers or text")
    limit.check_bytes(x.size * 4, unpacked=True)
    x, y = x.reshape(len(x), -1).astype(np.float64), y.ravel()
    is_text = y.dtype.kind in "US"
    y = (np.unique(y, return_inverse=True)[1] if is_text else y).astype(np.float64)
    if (infinite := np.isinf(x).any(axis=1) | np.isinf(y)).any():
        raise InputError(f"row {infinite.argmax()} of the .npz holds an infinity")
    return x, y, is_text


def _from_table(
    table: Table, target: str, features: Sequence[str] | None, ignore: Sequence[str], limit: Limit
) -> tuple[Values, Values, bool, list[str]]:
    """As from arrays, with notes on the columns."""
    label = _find(table, target)
    unused = {label, *(_find(table, name) for name in ignore)}
    chosen = [_find(table, name) for name in features] if features else range(len(table.names))
    columns = [column for column in dict.fromkeys(chosen) if column not in unused]
    labels, *inputs = read_numbers(table, [label, *columns])
    blocks, identifiers, encoded = [], [], []
    for column, numbers in zip(columns, inputs, strict=True):
        name = table.names[column]
        values, is_text = column_values(table, column, numbers)
        if np.isnan(values).all() or (not features and identifies(name, values, is_text)):
            identifiers += [quoted(name)] if name else []
        elif is_text:
            blocks.append(one_hot(values, name))
            encoded.append(f"{quoted(name)} ({blocks[-1].shape[1]})")
            limit.check_shape(len(table), sum(block.shape[1] for block in blocks))
        else:
            blocks.append(values[:, None])
    if not blocks:
        raise InputError(f"the table has no rows, or no feature besides {quoted(target)}")
    notes = []
    if identifiers:
        notes.append(f"Left out as identifiers, free text or empty: {listed(identifiers)}.")
    if encoded:
        notes.append(f"Text columns became features of 0 or 1: {listed(encoded)}.")
    return np.hstack(blocks), *column_values(table, label, labels), notes


def _find(table: Table, name: str) -> int:
    found = [i for i, own in enumerate(table.names) if own == name] or [
        i for i, own in enumerate(table.names) if name_key(own) == name_key(name)
    ]
    if len(found) > 1:
        raise InputError(f"{len(found)} columns are called {quoted(name)}; rename all but one")
    if not found:
        close = get_close_matches(name, table.names, n=1)
        names = listed(map(quoted, table.names))
        hint = f"did you mean {quoted(close[0])}?" if close else f"it has {names}"
        raise InputError(f"the table has no column {quoted(name)}; {hint}")
    return found[0]


def _labels(
    y: Values, target: str, is_text: bool, classify: bool | None
) -> tuple[Values, int | None]:
    known = ~np.isnan(y)
    distinct = np.unique(y[known])
    if len(distinct) < 2:
        raise InputError(f"the target {quoted(target)} never varies, so there is nothing to learn")
    if not (is_text if classify is None else classify):
        if is_text and len(distinct) > 2:
            raise InputError(f"the target {quoted(target)} is text; set `classify: true`")
        return y, None
    if len(distinct) > MOST_CATEGORIES:
        raise InputError(
            f"the target {quoted(target)} has {len(distinct):,} different values, and the most "
            f"classes is {MOST_CATEGORIES}"
        )
    return np.where(known, np.searchsorted(distinct, y), np.nan), len(distinct)


def _usable_rows(
    x: Values, y: Values, target: str, drop_incomplete: bool
) -> tuple[Values, Values, list[str]]:
    keep, notes = ~np.isnan(y), []
    if unlabelled := np.count_nonzero(~keep):
        notes.append(f"Rows left out for want of {quoted(target)}: {unlabelled:,}.")
    incomplete = keep & np.isnan(x).any(axis=1)
    if count := np.count_nonzero(incomplete):
        fate = "left out" if drop_incomplete else "filled in with the training rows' mean"
        notes.append(f"Rows with missing values, {fate}: {count:,}.")
    if drop_incomplete:
        keep &= ~incomplete
    x, y = x[keep], y[keep]
    distinct = {hash((row.tobytes(), label)) for row, label in zip(x, y, strict=True)}
    if repeats := len(y) - len(distinct):
        notes.append(
            f"Rows that repeat another exactly: {repeats:,}. If they are copies, remove them: "
            "a copy of a test row in training makes n* too small."
        )
    return x, y, notes
