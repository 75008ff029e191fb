"""Other names for a table's columns, as they are typed in a command or a query."""

from collections.abc import Iterable

from nstar.errors import InputError


def column_mapping(pairs: Iterable[str]) -> dict[str, str]:
    """From ``["test_error=val_mse"]`` to ``{"test_error": "val_mse"}``."""
    mapping: dict[str, str] = {}
    for pair in pairs:
        ours, _, theirs = (part.strip() for part in pair.partition("="))
        if not (ours and theirs):
            raise InputError(f"a column is named as in test_error=val_mse, not as {pair[:100]!r}")
        if mapping.setdefault(ours, theirs) != theirs:
            raise InputError(f"two columns are named for {ours[:100]!r}")
    return mapping
