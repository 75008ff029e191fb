"""Tables in Excel workbooks."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import openpyxl

from nstar.errors import InputError, NstarError
from nstar.tables.grid import Row, split_header, tabulate, undecorated
from nstar.tables.limits import Limit
from nstar.tables.table import HEADER_ROWS, Recogniser, Table, header_score


def read_workbook(data: bytes, recognises: Recogniser, limit: Limit) -> Table:
    """The first visible sheet among those with the best header."""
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
                sheet = max(book.worksheets, key=lambda sheet: _rank(sheet, recognises, limit))
                return undecorated(tabulate(*split_header(_rows(sheet, limit), recognises), limit))
    except NstarError:
        raise
    except Exception as error:  # a damaged workbook fails in openpyxl in many different ways
        raise InputError(f"the workbook is damaged, or is not xlsx ({error})") from error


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
