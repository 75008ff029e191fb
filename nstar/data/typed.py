"""Tables whose columns have types: Parquet files and DataFrames."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nstar.data.limits import Limit
from nstar.data.table import Table, flags, strings
from nstar.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


def read_parquet(data: bytes, limit: Limit) -> Table:
    """Rows are numbered from 0, as pandas would show them. Nested columns are left out."""
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        meta = file.metadata
        limit.check_shape(meta.num_rows, meta.num_columns)
        groups = (meta.row_group(i) for i in range(meta.num_row_groups))
        limit.check_bytes(sum(group.total_byte_size for group in groups), unpacked=True)
        flat = [field.name for field in file.schema_arrow if _is_flat(field.type)]
        # As dictionaries, a long string that every row repeats is measured before it is copied.
        read = pq.ParquetFile(pa.BufferReader(data), read_dictionary=flat).read(flat)
        limit.check_bytes(sum(map(_text_bytes, read.columns)), unpacked=True)
        return _table(read.column_names, [_plain(column) for column in read.columns])
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"the Parquet file is damaged or cut short ({error})") from error


def read_frame(frame: pd.DataFrame) -> Table:
    """Rows are numbered by position. Named levels of the index count as columns."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(level=levels) if levels else frame
    names, columns = [], []
    for name, series in frame.items():
        names.append("/".join(map(str, name)).strip("/") if isinstance(name, tuple) else str(name))
        try:
            columns.append(_plain(pa.array(series, from_pandas=True)))
        except (pa.ArrowException, OverflowError):  # cells of several types, or lists
            columns.append(strings(pa.array(series.map(str).where(series.notna(), ""))))
    return _table(names, columns)


def _is_flat(kind: pa.DataType) -> bool:
    return not (pa.types.is_nested(kind) or pa.types.is_fixed_size_binary(kind))


def _text_bytes(column: pa.ChunkedArray) -> int:
    if not pa.types.is_dictionary(column.type):
        return 0
    lengths = (pc.binary_length(part.dictionary).take(part.indices) for part in column.chunks)
    return sum(pc.sum(length).as_py() or 0 for length in lengths)


def _plain(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array of numbers or of strings."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        column = strings(column)
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _table(names: list[str], columns: list[pa.Array]) -> Table:
    if not columns:
        raise InputError("the table is empty")
    blank = np.ones(len(columns[0]), dtype=np.bool_)
    for column in columns:
        is_text = pa.types.is_large_string(column.type)
        blank &= flags(pc.equal(column, "") if is_text else column.is_null(nan_is_null=True))
    return Table([name.strip() for name in names], columns, np.arange(len(blank))).where(~blank)
