"""Users' text in the forms that MLflow accepts. Different texts always stay different."""

import hashlib
import re

_LONGEST_NAME = 240  # PostgreSQL's columns for names and keys hold 250 characters
_LONGEST_VALUE = 5000


def _marked(changed: str, original: str, limit: int) -> str:
    if changed == original and len(original) <= limit:
        return original
    mark = hashlib.sha256(original.encode(errors="replace")).hexdigest()[:6]
    return f"{changed[: limit - 7]}-{mark}"


def _storable(text: str) -> str:
    return re.sub("[\0\ud800-\udfff]", "\ufffd", text)


def name(text: str) -> str:
    """The name of an experiment or a run."""
    return _marked(_storable(text) if text.strip() else "sweep", text, _LONGEST_NAME)


def file(text: str) -> str:
    """The last part of a path in Databricks, where a slash would name a folder."""
    return _marked(_storable(text).replace("/", "_").strip(". ") or "sweep", text, 150)


def value(text: str) -> str:
    """The value of a tag or a parameter."""
    return _marked(_storable(text), text, _LONGEST_VALUE)


def key(text: str) -> str:
    """One segment of the key of a metric or a parameter, which MLflow also uses as a file name."""
    safe = re.sub(r"[^\w.\- ]", "_", text).strip(". ") or "_"
    return _marked(safe.encode()[:150].decode(errors="ignore"), text, 150)
