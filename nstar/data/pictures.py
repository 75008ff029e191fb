"""Decodes picture files that are laid out as ``train/<class>/*`` and ``test/<class>/*``."""

import io
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from nstar.data.members import Members, Unread, check_size
from nstar.errors import InputError

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
"""Not all of Pillow's, since some of the others run outside programs."""
_READ = "jpg jpeg jpe jfif png bmp gif tif tiff webp avif ppm pgm pbm pnm"
_NOT_READ = "heic heif jxl jp2 dcm dng cr2 nef arw exr psd svg tga"
_SUFFIXES = {f".{suffix}" for suffix in f"{_READ} {_NOT_READ}".split()}
"""A file so named is meant as an image, so it is a fault if it cannot be read as one."""
_SIDES = {"train", "training", "test", "testing", "val", "valid", "validation"}
MOST_NAMED = 10

Faults = defaultdict[str, list[str]]
"""The files that each fault is found in."""


class Place(NamedTuple):
    """The order of these is the order of the rows."""

    is_test: bool
    label: str
    name: str


class Pictures(NamedTuple):
    x: NDArray[Any]
    labels: NDArray[Any]
    test_rows: int
    notes: list[str]


def may_be_picture(name: str) -> bool:
    return _suffix(name) in _SUFFIXES or not _suffix(name)


def read_pictures(members: Members, *, max_bytes: int) -> Pictures | None:
    """None if there are no pictures. One ``InputError`` tells all that is wrong with them."""
    contents = {name: content for name, content in members.items() if _is_picture(name, content)}
    if not contents:
        return None
    faults: Faults = defaultdict(list)
    places = _places(sorted(contents), faults)
    sizes, pixels, numbers = {}, [], 0
    for place in places:
        try:
            sizes[place.name], found = _decoded(contents[place.name], max_bytes // len(places))
        except InputError as error:
            faults[str(error)].append(repr(place.name))
            continue
        if found is not None:
            pixels.append(found)
            check_size(numbers := numbers + found.size, max_bytes)
    usual = max(counts := Counter(sizes.values()), key=counts.__getitem__, default=(0, 0))
    check_size(len(places) * usual[0] * usual[1], max_bytes)
    if others := [f"{name!r} is {w} × {h}" for name, (w, h) in sizes.items() if (w, h) != usual]:
        faults[f"of another size than the usual {usual[0]} × {usual[1]}"] = others
    if faults:
        raise InputError("\n".join(f"{fault}: {_some(files)}" for fault, files in faults.items()))
    unused = sorted(members.keys() - sizes.keys())
    note = f"Left out, as no image of a class to train or test on: {_some(map(repr, unused), 3)}."
    labels = np.array([place.label for place in places])
    test_rows = sum(place.is_test for place in places)
    return Pictures(_stacked(pixels, max_bytes), labels, test_rows, [note] if unused else [])


def _suffix(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def _is_picture(name: str, content: bytes | Unread) -> bool:
    """Without a suffix, a file may as well be a README, and a link a class's folder."""
    if _suffix(name) or isinstance(content, Unread):
        return _suffix(name) in _SUFFIXES or content is Unread.LOST
    try:
        Image.open(io.BytesIO(content), formats=FORMATS).close()
    except Exception as error:
        return not isinstance(error, UnidentifiedImageError)
    return True


def _places(names: list[str], faults: Faults) -> list[Place]:
    paths = {name: name.split("/") for name in names}
    if outside := [name for name, parts in paths.items() if parts[0] == ".."]:
        raise InputError(f"outside the archive's folder: {_some(map(repr, outside))}")
    places = []
    for name, (side, *rest) in _from_the_root(paths).items():
        if side in ("train", "test") and len(rest) < 2:
            faults["in no class's folder"].append(repr(name))
        elif side in ("train", "test"):
            places.append(Place(side == "test", rest[0], name))
    trained = {place.label for place in places if not place.is_test}
    if unknown := sorted({place.label for place in places} - trained):
        faults["classes with test images and none to train on"] = [*map(repr, unknown)]
    return sorted(places)


def _from_the_root(paths: dict[str, list[str]]) -> dict[str, list[str]]:
    """Paths that start with ``train``, ``test`` or the like, without the folders around those."""
    roots = {
        tuple(parts[:depth])
        for parts in paths.values()
        for depth, part in enumerate(parts[:-1])
        if part.lower() == "train"
    }
    if not roots:
        return _without_sides(paths)
    depth = min(map(len, roots))
    root, *others = sorted(list(root) for root in roots if len(root) == depth)
    if others:
        found = _some(repr("/".join([*folder, "train"])) for folder in (root, *others))
        raise InputError(f"there are several sets of images, {found}; name one's folder")
    inside = {name: parts[depth:] for name, parts in paths.items() if parts[:depth] == root}
    classes = {parts[1].lower() for parts in inside.values() if parts[2:]}
    if not any(parts[2:] for parts in inside.values() if parts[0].lower() == "train"):
        return _without_sides(paths)  # a class of trains, or else no classes at all
    if classes <= _SIDES:
        raise _mislaid(paths)
    return {name: [parts[0].lower(), *parts[1:]] for name, parts in inside.items()}


def _without_sides(paths: dict[str, list[str]]) -> dict[str, list[str]]:
    """``<class>/*`` is all for training. Anything less even could be sides under other names."""
    root = max(paths.values(), key=len)[:-2]
    inside = {name: parts for name, parts in paths.items() if parts[:-1] != root[: len(parts) - 1]}
    classes = {parts[-2].lower() for parts in inside.values()}
    is_even = all(parts[:-2] == root for parts in inside.values())
    if not is_even or len(classes) < 2 or len(classes & _SIDES) > 1:
        raise _mislaid(paths)
    return {name: ["train", *parts[-2:]] for name, parts in inside.items()}


def _mislaid(paths: dict[str, list[str]]) -> InputError:
    examples = {posixpath.dirname(name): repr(name) for name in paths}
    return InputError(
        "the images must be laid out as train/<class>/* and test/<class>/*, or as <class>/*, "
        f"not as {_some(examples.values(), 3)}"
    )


def _decoded(
    content: bytes | Unread, most_pixels: int
) -> tuple[tuple[int, int], NDArray[Any] | None]:
    """Width and height, upright, and the pixels unless there are too many to be of use."""
    if isinstance(content, Unread):
        raise InputError("links to no image in the archive")
    try:
        with Image.open(io.BytesIO(content), formats=FORMATS) as image:
            if image.width * image.height > most_pixels:
                return image.size, None
            ImageOps.exif_transpose(image, in_place=True)
            return image.size, _pixels(image)
    except InputError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError("too large to decode") from None
    except UnidentifiedImageError:
        raise InputError("broken, or not PNG, JPEG, BMP, GIF, TIFF, WebP, AVIF or PNM") from None
    except Exception:  # each of Pillow's decoders has errors of its own
        raise InputError("broken or cut short") from None


def _pixels(image: Image.Image) -> NDArray[Any]:
    """``[height, width, 1 or 3]``. What is transparent lies on white, as viewers show it."""
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return np.asarray(image).astype(np.uint16)[..., None]
    if image.mode in ("I", "F"):
        raise InputError("signed or 32-bit pixels, which have no scale (save them in an .npz)")
    mode = image.mode
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    rgb = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    is_grey = mode in ("1", "L", "LA") or (mode in ("P", "PA") and (rgb == rgb[..., :1]).all())
    return rgb[..., :1].copy() if is_grey else rgb


def _stacked(pixels: list[NDArray[Any]], max_bytes: int) -> NDArray[Any]:
    """Grey among colour becomes colour, and 16 bits among 8 become 8."""
    shape = max(image.shape for image in pixels)
    # A camera of 12 bits uses little of the range, and its upper byte would be nearly blank.
    is_deep = all(image.dtype == np.uint16 for image in pixels)
    kind = np.dtype(np.float32 if is_deep else np.uint8)
    check_size(len(pixels) * int(np.prod(shape)) * kind.itemsize, max_bytes)
    x = np.empty((len(pixels), *shape), kind)
    for row, image in enumerate(pixels):
        x[row] = image / 65535 if is_deep else image >> 8 * (image.itemsize - 1)
    return x


def _some(items: Iterable[str], most: int = MOST_NAMED) -> str:
    every = list(items)
    return ", ".join(every[:most]) + f" and {len(every) - most:,} more" * (len(every) > most)
