"""From the bytes of a file to its text."""

import re
from collections.abc import Sequence

import chardet

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_NOT_WORDS = re.compile(rb"[-0-9.,;\s]{4,}|[\x1a\x1b]")


def decode(data: bytes, code_pages: Sequence[str] = ("cp1252",)) -> str | None:
    """Text in Unicode, or in the likeliest of the code pages. None if the bytes are no text."""
    # Code pages are told apart by their words, which a table's numbers would drown.
    words = _NOT_WORDS.sub(b" ", data, count=20_000)
    encoding = chardet.detect(
        words,
        max_bytes=len(words) + 1,
        include_encodings=[*_UNICODE, *code_pages],
        no_match_encoding=code_pages[0],
        compat_names=False,
    )["encoding"]
    return encoding and data.decode(encoding, errors="replace")
