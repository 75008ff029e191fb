"""Text that stays text in a spreadsheet, and comes back from it unchanged.

An apostrophe in front is the spreadsheets' own mark for text. It is added only where needed and
removed only where it would have been added, so ``'tis`` in someone else's table keeps its own.
"""

import re
import unicodedata

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec|march|april|june|july)"
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")
_NOT_TEXT = re.compile(
    rf"""
      [=+\-@\#＝＋－＠].*                                # a formula or an error value
    | (?=.*\d) [\d\s.,:/%$€£()e+\-]+ ([ap]m)?            # a number, a date or a time
    | (\d+[-/\s]?)? {_MONTH} [-/\s]?\d+ | \d+[-/\s]?{_MONTH}
    | true | false | inf | infinity
    | na | n/a | nan | null | none | <na>                # missing, to R and pandas
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


def marked(text: str) -> str:
    """The text as a CSV cell holds it."""
    return f"'{text}" if _needs_mark(text) else text


def unmarked(cell: str) -> str:
    """The text that a cell stands for. This undoes :func:`marked`, and tidies what it never saw."""
    for candidate in (cell, _tidy(cell)):
        if candidate.startswith("'") and _needs_mark(candidate[1:]):
            return candidate[1:]
    return _tidy(cell)


def label_key(word: str) -> str:
    """``Yes``, ``yes`` and ``YES.`` are one. In short codes, such as Aa and AA, case matters."""
    word = unicodedata.normalize("NFKC", word).removesuffix(".")
    return word.casefold() if len(word) > 2 or word.lower() == "no" else word


def _needs_mark(text: str) -> bool:
    bare = text.lstrip("'")
    return bare != _tidy(bare) or _NOT_TEXT.fullmatch(bare) is not None


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", _COLOUR_CODE.sub("", text).replace("\u00a0", " ").strip())
