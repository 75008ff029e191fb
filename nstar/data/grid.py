"""From rows of text to a table: finding the header, and leaving out what only decorates."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nstar.data.limits import Limit
from nstar.data.table import HEADER_ROWS, Flags, Recogniser, Table, flags, header_score, matches
from nstar.errors import InputError

Row = tuple[int, Sequence[str]]
"""A row's number, and its cells."""

CELLS_AT_ONCE = 20_000
SUMMARY = re.compile(r"(grand )?totals?|sum|summe|gesamt|average|mean|median|count", re.IGNORECASE)
NUMERAL = re.compile(r"[-+−]?[\d.,\s]*\d([eE][-+]?\d+)?")


def split_header(rows: Iterator[Row], recognises: Recogniser) -> tuple[list[str], Iterator[Row]]:
    """The names in the best header among the first rows, and the rows below it."""
    head = list(islice(rows, HEADER_ROWS))
    at = max(range(len(head)), key=lambda i: header_score(head[i][1], recognises), default=None)
    if at is None or not "".join(head[at][1]).strip():
        raise InputError("the table is empty")
    names, below = [cell.strip() for cell in head[at][1]], head[at + 1 :]
    if _numbered_outside(names, [cells for _, cells in below if cells]):
        names = ["", *names]
    return names, chain(below, rows)


def _numbered_outside(names: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Whether each row starts with its number, under no heading, as R's write.table has it."""
    numbered = len(rows) > 1 and all(
        len(cells) == len(names) + 1 and cells[0] == str(number) and cells[-1].strip()
        for number, cells in enumerate(rows, start=1)
    )
    # With no decimal left whole, the extra cell may be the far side of a decimal comma.
    return numbered and any(re.search(r"\d[.,]\d", cell) for cells in rows for cell in cells)


def tabulate(names: Sequence[str], body: Iterator[Row], limit: Limit) -> Table:
    chunks: list[list[pa.Array]] = [[pa.array([], pa.large_string())] for _ in names]
    numbers: list[int] = []
    while batch := list(islice(body, max(64, CELLS_AT_ONCE // len(names)))):
        numbers.extend(number for number, _ in batch)
        limit.check_shape(len(numbers), len(names))
        cells = (row[1] if len(row[1]) == len(names) else _fitted(row, names) for row in batch)
        for chunk, column in zip(chunks, zip(*cells, strict=True), strict=True):
            chunk.append(pa.array(column, pa.large_string()))
    columns = [pa.concat_arrays(chunks.pop(0)) for _ in names]
    return Table(names, columns, np.array(numbers, np.int64))


def undecorated(table: Table) -> Table:
    """Only the rows that hold data."""
    return _without_margins(_without_fillers(table))


def _fitted(row: Row, names: Sequence[str]) -> Sequence[str]:
    number, cells = row
    if "".join(cells[len(names) :]).strip():
        if cells[0].startswith("#"):
            return [""] * len(names)
        raise InputError(
            f"row {number} has {len(cells)} cells and the header has {len(names)}; name every "
            "column, and put quotes around a cell that holds the separator, such as a decimal comma"
        )
    return [*cells[: len(names)], *[""] * (len(names) - len(cells))]


def _without_fillers(table: Table) -> Table:
    """Drop blank rows, rules, comments, code fences, and the headers of files joined together."""
    first, *rest = table.columns
    blank = matches(first, r"[\pZ\s]*|[-:=\s]+|(#|```).*")
    repeated = flags(pc.equal(pc.utf8_trim_whitespace(first), table.names[0]))
    for name, column in zip(table.names[1:], rest, strict=True):
        _narrow(blank, column, r"[\pZ\s]*|[-:=\s]+")
        if repeated.any():
            repeated &= flags(pc.equal(pc.utf8_trim_whitespace(column), name))
    return table.where(~(blank | repeated))


def _narrow(suspects: Flags, column: pa.Array, pattern: str) -> None:
    if suspects.any():
        suspects[suspects] = matches(column.filter(suspects), pattern)


def _without_margins(table: Table) -> Table:
    """Drop a row of units below the header, and rows of totals at the foot."""

    def cells(row: int) -> list[str]:
        return [column[row].as_py().strip() for column in table.columns]

    def has_numbers(row: int) -> bool:
        return any(map(NUMERAL.fullmatch, cells(row)))

    def shares_a_label(row: int) -> bool:
        labels = (column for column, cell in zip(table.columns, cells(row), strict=True) if cell)
        return any(flags(pc.equal(column, column[row])).sum() > 1 for column in labels)

    keep = np.ones(len(table), dtype=np.bool_)
    if len(table) > 1 and not has_numbers(0) and has_numbers(1) and not shares_a_label(0):
        keep[0] = False
    for row in range(len(table) - 1, max(0, len(table) - 6), -1):
        place, cell = next(((i, cell) for i, cell in enumerate(cells(row)) if cell), (0, ""))
        # An arm may well be called "mean"; it then has more than one row.
        alone = flags(pc.equal(table.columns[place], table.columns[place][row])).sum() == 1
        if not (SUMMARY.fullmatch(cell.rstrip(":")) and alone):
            break
        keep[row] = False
    return table.where(keep)
