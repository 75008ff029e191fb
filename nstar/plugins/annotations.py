"""Annotations that name what only a type checker imports.

From Python 3.14 they need no quotes, and raise ``NameError`` when they are first read. Here they
are read as if they had the quotes.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def signature_of(definition: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(definition)
    except NameError:
        if sys.version_info >= (3, 14):
            from annotationlib import Format

            return inspect.signature(definition, annotation_format=Format.STRING)
        raise


@contextmanager
def readable_annotations(obj: Any) -> Iterator[None]:
    """Meanwhile, a function's ``__annotations__`` can be read, as cloudpickle does."""
    if not (inspect.isfunction(obj) and _unreadable(obj)):
        yield
    elif sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        annotate = obj.__annotate__
        obj.__annotations__ = get_annotations(obj, format=Format.STRING)
        try:
            yield
        finally:
            obj.__annotate__ = annotate


def _unreadable(function: Callable[..., Any]) -> bool:
    try:
        return function.__annotations__ is None
    except NameError:
        return True
