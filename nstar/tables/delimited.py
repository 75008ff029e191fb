"""Tables in plain text, in any common encoding and with any common separator."""

import codecs
import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.csv

from nstar.errors import InputError
from nstar.tables.grid import Row, split_header, tabulate, undecorated
from nstar.tables.limits import Limit
from nstar.tables.table import HEADER_ROWS, Recogniser, Table, header_score

SEPARATORS = ",;\t| "
HEAD_BYTES = 2**20
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
END = "\0"
"""Appended as a last line. A quote that is never closed swallows it, with the rest of the file."""


def read_delimited(data: bytes, recognises: Recogniser, limit: Limit) -> Table:
    data = _as_utf8(data)
    if re.match(rb'\s*(\[\s*\{|\{\s*"|<[!?a-zA-Z])', data[:1000]):
        raise InputError("this is JSON, HTML or XML; give a table as CSV, TSV, xlsx or Parquet")
    scores = {s: _best_header(data[:HEAD_BYTES], s, recognises) for s in SEPARATORS}
    separator = max(SEPARATORS[:-1], key=scores.__getitem__)
    # Titles and column names hold spaces too, so spaces separate only where nothing else does.
    if scores[separator][1] == 1 or scores[" "][0] > scores[separator][0] + 1:
        separator = " "
    names, body = split_header(_rows(data, separator), recognises)
    lines = data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n") + 1
    limit.check_shape(lines, len(names))
    first = list(islice(body, 1))
    table = _regular(data, separator, names, range(first[0][0], lines + 1)) if first else None
    return undecorated(table or tabulate(names, chain(first, body), limit))


def _regular(data: bytes, separator: str, names: Sequence[str], lines: range) -> Table | None:
    """Arrow's parser, several times as fast, for files with one whole row on each of the lines.

    It would not see a quote that follows a space, nor mind one that the last line leaves open.
    """
    if separator == " " or b' "' in data:
        return None
    keys = [str(place) for place in range(len(names))]
    try:
        read = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(use_threads=False, skip_rows=lines[0] - 1, column_names=keys),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.large_string())),
        )
        list(_rows(data[-HEAD_BYTES:].splitlines()[-1], separator))
    except (pa.ArrowInvalid, InputError):
        return None
    if len(read) != len(lines) - data.endswith((b"\n", b"\r")):
        return None
    columns = [column.combine_chunks() for column in read.columns]
    return Table(names, columns, lines[0] + np.arange(len(read)))


def _as_utf8(data: bytes) -> bytes:
    encoding = _encoding(data)
    if encoding != "utf-8":
        data = data.decode(encoding, errors="replace").encode()
    # Byte-order marks also turn up inside files that were joined together.
    return data.replace(codecs.BOM_UTF8, b"").replace(b"\0", b"").removesuffix(b"\x1a")


def _encoding(data: bytes) -> str:
    for mark, encoding in MARKS:
        if data.startswith(mark):
            return encoding
    head = data[:4096]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) // 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    if len(re.findall(rb"[\x00-\x08\x0e-\x19]", head)) > 2 + len(head) // 20:
        raise InputError("this is not a table; give one as CSV, TSV, xlsx or Parquet")
    try:
        data.decode()
    except UnicodeDecodeError:
        return _legacy_encoding(data[:HEAD_BYTES])
    return "utf-8"


def _legacy_encoding(head: bytes) -> str:
    """Western text has accents here and there; other scripts have runs of high bytes."""
    if not re.search(rb"[\x80-\xff]{4}", head):
        return "cp1252"
    from charset_normalizer import from_bytes

    words = dict.fromkeys(re.findall(rb"[^,;\t\r\n]+", head))
    sample = b" ".join(word for word in words if not word.isascii())
    guess = from_bytes(sample, cp_isolation=["cp1251", "gb18030", "cp932", "cp949", "cp950"]).best()
    return guess.encoding if guess else "cp1252"


def _best_header(head: bytes, separator: str, recognises: Recogniser) -> tuple[int, int]:
    best = (0, 0)
    try:
        for _, cells in islice(_rows(head, separator), HEADER_ROWS):
            best = max(best, header_score(cells, recognises))
    except InputError:
        pass  # A wrong separator makes nonsense of quotes. The right one's faults come up later.
    return best


def _rows(data: bytes, separator: str) -> Iterator[Row]:
    """Each record with the line on which it starts."""
    text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8", errors="replace", newline="")
    lines: Iterator[str] = chain(text, [END])
    if separator == " ":
        lines = (line.strip().removeprefix("#").lstrip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if cells and END in cells[-1]:
                if reader.line_num > line:
                    raise InputError(f"row {line}: a quote opens and is never closed")
                return
            yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"row {line}: a cell is longer than {csv.field_size_limit():,} characters; "
            "look for a quote that is never closed"
        ) from None
