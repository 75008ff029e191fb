"""A table of trials as CSV that reads back exactly, and is safe to open in a spreadsheet."""

import codecs

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from nstar.data.labels import marked


def trials_csv(table: pd.DataFrame) -> bytes:
    """Floats get the shortest digits that name them, ``inf`` stays, and NaN is an empty cell."""
    header = ",".join(_cell(str(name)) for name in table.columns)
    columns = (_cells(column).fill_null("") for _, column in table.items())
    lines = pc.binary_join_element_wise(*columns, pa.scalar(",", pa.large_string()))
    text = "\n".join([header, *lines.to_pylist(), ""])
    # Excel takes a file without the mark for its own locale's encoding.
    return text.encode() if text.isascii() else codecs.BOM_UTF8 + text.encode()


def _cells(column: pd.Series) -> pa.Array:
    if column.dtype.kind in "iuf":
        return pa.array(column.to_numpy(), from_pandas=True).cast(pa.large_string())
    codes, values = pd.factorize(column)
    cells = pa.array([_cell(str(value)) for value in values], pa.large_string())
    return cells.take(pa.array(codes, mask=np.less(codes, 0)))


def _cell(text: str) -> str:
    text = marked(text)
    # Where Excel splits on semicolons or tabs, what follows one would start a cell, or a formula.
    if any(character in text for character in ',;"\t\r\n'):
        return '"' + text.replace('"', '""') + '"'
    return text
