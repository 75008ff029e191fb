"""Tables in Excel workbooks."""

import io
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import openpyxl

from nstar.data.grid import Row, split_header, tabulate, undecorated
from nstar.data.limits import Limit
from nstar.data.table import HEADER_ROWS, Recogniser, Table, header_score, quoted
from nstar.errors import InputError, NstarError


def read_workbook(data: bytes, recognises: Recogniser, limit: Limit) -> Table:
    """The first visible sheet among those with the best header, unless another continues it."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            # zipfile never yields more than a member declares.
            limit.check_bytes(sum(member.file_size for member in archive.infolist()), unpacked=True)
            if "[Content_Types].xml" not in archive.namelist():
                raise InputError("this archive is not an xlsx workbook; save it as xlsx or CSV")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            with closing(book):
                return _only_table(book.worksheets, recognises, limit)
    except NstarError:
        raise
    except Exception as error:  # a damaged workbook fails in openpyxl in many different ways
        raise InputError(f"the workbook is damaged, or is not xlsx ({error})") from error


def _only_table(sheets: Sequence[Any], recognises: Recogniser, limit: Limit) -> Table:
    ranks = [_rank(sheet, recognises, limit) for sheet in sheets]
    best, *rivals = (sheet for sheet, rank in zip(sheets, ranks, strict=True) if rank == max(ranks))
    table = undecorated(tabulate(*split_header(_rows(best, limit), recognises), limit))
    for rival in rivals if any(map(recognises, table.names)) else ():
        names, body = split_header(_rows(rival, limit), recognises)
        if names == table.names:
            other = undecorated(tabulate(names, body, limit))
            if len(other) and other.columns != table.columns:
                raise InputError(
                    f"the sheets {quoted(best.title)} and {quoted(rival.title)} have the same "
                    "columns and different rows; put all rows on one sheet, or hide the others"
                )
    return table


def _rank(sheet: Any, recognises: Recogniser, limit: Limit) -> tuple[int, bool, bool]:
    head = islice(_rows(sheet, limit), HEADER_ROWS)
    known, cells = max((header_score(row, recognises) for _, row in head), default=(0, 0))
    return known, cells > 1, sheet.sheet_state == "visible"


def _rows(sheet: Any, limit: Limit) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs declare the wrong ones
    cells = characters = 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        cells += max(len(values), 4)
        limit.check_shape(number, cells // number)
        if row := [_text(value) for value in values]:
            # Cells share their strings, so a small workbook can hold a great deal of text.
            characters += sum(map(len, row))
            limit.check_bytes(characters, unpacked=True)
            yield number, row


def _text(value: object) -> str:
    if isinstance(value, float):
        text = repr(value)
        # A stored number is never in doubt, but 1.234 as text could be thousands.
        return f"{text}0" if text[-4:-3] == "." and "e" not in text else text
    return "" if value is None else str(value)
