"""The forms that labelled images come in: picture files, CIFAR-10's batches, or an ``.npz``."""

import io
import lzma
import pickle
import posixpath
import re
import tarfile
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nstar.data.members import Members, check_size, is_zip, read_members
from nstar.data.pictures import MOST_NAMED, Pictures, may_be_picture, read_pictures
from nstar.errors import InputError

_BATCH = re.compile(r"(data_batch_\d|test_batch)(\.bin)?")
_CIFAR_PIXELS = 3 * 32 * 32
_PAIRS = (("x", "y"), ("X", "y"), ("x_train", "y_train"), ("images", "labels"))
_DAMAGED = (
    *(ValueError, OSError, EOFError, MemoryError, LookupError, TypeError, AttributeError),
    *(pickle.UnpicklingError, tarfile.TarError, zipfile.BadZipFile, zlib.error),
    *(lzma.LZMAError, RecursionError, NotImplementedError),
)

Part = tuple[NDArray[Any], NDArray[Any]]


def read_any(path: Path, *, max_bytes: int) -> Pictures:
    try:
        if _is_npz(path):
            return _npz(path, max_bytes)
        members = read_members(path, _is_wanted, max_bytes=max_bytes)
        if found := _cifar(members) or read_pictures(members, max_bytes=max_bytes):
            return found
    except InputError:
        raise
    except _DAMAGED as error:
        raise InputError(f"it is damaged, or is not what it seems ({error})") from None
    raise InputError(
        "it holds no images. Name a folder, tar or zip that has train/<class>/* or "
        "CIFAR-10's data_batch files, or an .npz"
    )


def _is_wanted(name: str) -> bool:
    return may_be_picture(name) or bool(_BATCH.fullmatch(posixpath.basename(name)))


def _is_npz(path: Path) -> bool:
    if path.is_dir() or not is_zip(path):
        return False
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    arrays = {f"{name}.npy" for pair in _PAIRS for name in pair}
    return all(name.endswith(".npy") for name in names) or len(arrays.intersection(names)) > 1


def _joined(train: list[Part], test: list[Part]) -> Pictures:
    x, labels = (np.concatenate(arrays) for arrays in zip(*train, *test, strict=True))
    return Pictures(x, labels, sum(len(y) for _, y in test), [])


def _npz(path: Path, max_bytes: int) -> Pictures:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
        check_size(sum(member.file_size for member in arrays.zip.infolist()), max_bytes)
        pair = next((pair for pair in _PAIRS if set(pair) <= set(arrays.files)), None)
        if pair is None:
            found = ", ".join(map(repr, arrays.files[:10]))
            raise InputError(f"the .npz needs the arrays 'x' and 'y'; it has {found or 'none'}")
        if "x_test" in arrays.files and "y_test" not in arrays.files:
            raise InputError("the .npz has 'x_test', but no 'y_test' with its labels")
        pairs = [pair] + [("x_test", "y_test")] * ("x_test" in arrays.files)
        parts = [_checked(arrays[x], arrays[y]) for x, y in pairs]
        unused = sorted(set(arrays.files).difference(*pairs))
    (train, _), (test, _) = parts[0], parts[-1]
    # Only uint8 is divided by 255, so beside another type it would be on another scale.
    if test.shape[1:] != train.shape[1:] or (test.dtype == np.uint8) != (train.dtype == np.uint8):
        raise InputError(
            f"each image of 'x_test' is {test.dtype} {list(test.shape[1:])}, and each of "
            f"{pair[0]!r} is {train.dtype} {list(train.shape[1:])}; save both alike"
        )
    notes = [f"Arrays left out: {', '.join(map(repr, unused[:MOST_NAMED]))}."] if unused else []
    return _joined(parts[:1], parts[1:])._replace(notes=notes)


def _checked(x: NDArray[Any], y: NDArray[Any]) -> Part:
    if x.ndim not in (3, 4) or x.size == 0 or x.dtype.kind not in "biuf":
        raise InputError(
            f"x must be numbers of shape [images, height, width] or [images, height, width, "
            f"channels], not {x.dtype} {list(x.shape)}"
        )
    if y.shape not in ((len(x),), (len(x), 1)):
        raise InputError(
            f"there are {len(x)} images, but y is {list(y.shape)}; give one label each"
        )
    if x.ndim == 3:
        x = x[..., None]
    elif x.shape[1] in (1, 3) and x.shape[3] > 4:  # channels first, as torch saves them
        x = x.transpose(0, 2, 3, 1)
    return x, y.ravel()


def _cifar(members: Members) -> Pictures | None:
    found = {
        name: content
        for name, content in members.items()
        if isinstance(content, bytes) and _BATCH.fullmatch(posixpath.basename(name))
    }
    depth = min((name.count("/") for name in found), default=0)
    batches = {
        posixpath.basename(name).removesuffix(".bin"): _batch(name, content)
        for name, content in found.items()
        if name.count("/") == depth
    }
    test = [batches.pop("test_batch")] if "test_batch" in batches else []
    return _joined([batches[name] for name in sorted(batches)], test) if batches else None


def _batch(name: str, data: bytes) -> Part:
    if name.endswith(".bin"):
        records = np.frombuffer(data, dtype=np.uint8).reshape(-1, 1 + _CIFAR_PIXELS)
        pixels, labels = records[:, 1:], records[:, 0]
    else:
        batch = _BatchUnpickler(io.BytesIO(data), encoding="bytes").load()
        pixels, labels = np.frombuffer(batch[b"data"].state[-1], np.uint8), batch[b"labels"]
    return _checked(pixels.reshape(-1, 3, 32, 32), np.array(labels, dtype=np.intp))


class _Inert:
    """Stands in for a pickled NumPy object, and only keeps its state."""

    def __init__(self, *arguments: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _BatchUnpickler(pickle.Unpickler):
    """CIFAR-10's Python version is pickled. Nothing that a pickle names is imported or run."""

    def find_class(self, module: str, name: str) -> type[_Inert]:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Inert
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which CIFAR-10 does not")
