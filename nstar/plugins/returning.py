"""Pickles a trained model in a worker, so that it loads as an instance of the caller's classes."""

import io
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from nstar.plugins.faults import PluginError
from nstar.plugins.pickling import Call, Pickler
from nstar.plugins.snapshots import CodeSnapshot


def dumps(obj: Any) -> bytes:
    """Bytes for ``pickle.loads``, which needs none of the user's files.

    If the loading process has the object's classes, with the same code and captured values, the
    object gets those. Otherwise it gets copies of the ones that it was trained with.
    """
    body = io.BytesIO()
    pickler = _ClassesApart(body)
    pickler.dump(obj)
    classes = list(pickler.classes)
    wanted = [(cls.__name__, CodeSnapshot(cls).sha256) for cls in classes]
    copies = CodeSnapshot(classes).pickled(classes, for_worker=False)
    return pickle.dumps(Call(_loaded, wanted, copies, body.getvalue()))


class _ClassesApart(Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, for_worker=False)
        self.classes: dict[type, int] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if isinstance(obj, type) and (obj in self.classes or self.by_value(obj)):
            return self.classes.setdefault(obj, len(self.classes))
        return None


def _loaded(wanted: list[tuple[str, str]], copies: bytes, body: bytes) -> Any:
    own = [next(_classes_like(*each), None) for each in wanted]
    # All or none, since a class's code may ask whether a layer is an instance of another.
    classes = pickle.loads(copies) if None in own else own

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return classes[place]

    return Unpickler(io.BytesIO(body)).load()


def _classes_like(name: str, sha256: str) -> Iterator[type]:
    """The one that its module now binds comes first, and then the newest."""
    classes: list[type] = [object]
    for cls in classes:
        children: list[type] = type.__subclasses__(cls)
        classes += (child for child in children if child.__base__ is cls)
    named = [cls for cls in reversed(classes) if cls.__name__ == name]
    named.sort(key=lambda cls: getattr(sys.modules.get(cls.__module__), name, None) is not cls)
    for cls in named:
        with suppress(PluginError):
            if CodeSnapshot(cls).sha256 == sha256:
                yield cls
