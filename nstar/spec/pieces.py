"""The parts of an image kernel's features, which workers make once and all trials then read."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast

from nstar.spec.image_kernels import ImageKernel
from nstar.spec.kernel_tasks import Images
from nstar.spec.recipe import Recipe
from nstar.spec.sweep import SweepSpec

PIECE_NUMBERS = 2**22
"""Features in a piece: 16 MiB, and some seconds of one core."""
FEWEST_ROWS, MOST_ROWS = 32, 2048
MARK_BYTES = 16
"""Of the hash of its anchors, with which a piece of features ends."""
_NPY_HEADER_BYTES = 128
_NOT_OF_THE_IMAGES = {"file", "noise", "validation_rows"}


@dataclass(frozen=True, kw_only=True)
class Piece:
    name: str
    """A hash of all that decides its content."""
    work: str
    """Equal for pieces that share all but their last step, and so are best made together."""
    rows: range | None
    """The file's images whose features it holds. None if it holds the anchors."""
    least_bytes: int
    """A shorter file has been cut short."""
    seconds: float
    """An estimate of that shared work, on one core."""
    own_seconds: float = 0.0


@dataclass(frozen=True)
class Making:
    """The pieces at one place of several recipes, which all have the same ``work``."""

    recipes: tuple[Recipe, ...]
    place: int

    @property
    def recipe(self) -> Recipe:
        return self.recipes[0]

    @property
    def pieces(self) -> list[Piece]:
        return [pieces(recipe)[self.place] for recipe in self.recipes]


def pieces(recipe: Recipe) -> tuple[Piece, ...]:
    """The anchors, which the others need, and then the features of each image in use."""
    if not recipe.model.has_fixed_anchors(recipe.task):
        return ()
    return _pieces(recipe.task, recipe.model, recipe.d, recipe.root_seed, recipe.device)


@lru_cache(maxsize=256)
def _pieces(
    task: Images, model: ImageKernel, d: int, root_seed: int, device: str
) -> tuple[Piece, ...]:
    whole = model.model_dump(mode="json")
    *earlier, last = whole["layers"]
    trunk = whole | {"layers": [*earlier, last["patch"]]}
    draws = [d, root_seed, device, task.numerics, model.numerics]
    anchors = _hash(_images(task), trunk, draws)
    costs, total = model.feature_costs(d), _count(task)
    step = min(max(PIECE_NUMBERS // costs.features // FEWEST_ROWS, 1) * FEWEST_ROWS, MOST_ROWS)
    spans = (range(start, min(start + step, total)) for start in range(0, total, step))
    return (
        Piece(
            name=anchors,
            work=anchors,
            rows=None,
            least_bytes=4 * costs.anchor_numbers,
            seconds=costs.anchor_seconds,
        ),
        *(
            Piece(
                name=_hash(anchors, last, rows.start, rows.stop),
                work=_hash(anchors, rows.start, rows.stop),
                rows=rows,
                least_bytes=_NPY_HEADER_BYTES + 4 * len(rows) * costs.features + MARK_BYTES,
                seconds=len(rows) * costs.trunk_seconds,
                own_seconds=len(rows) * costs.last_seconds,
            )
            for rows in spans
        ),
    )


def seconds_of(wanted: Iterable[Piece]) -> float:
    """An estimate for making them all, with what they share counted once."""
    distinct = set(wanted)
    shared = {piece.work: piece.seconds for piece in distinct}
    return sum(shared.values()) + sum(piece.own_seconds for piece in distinct)


def stored_bytes(spec: SweepSpec) -> int:
    """What the features of a sweep take on disk. It lists no pieces, as they may be countless."""
    sizes = {}
    for label, arm in spec.arms.items():
        for x in spec.values_of(label) if isinstance(arm.model, ImageKernel) else ():
            (task, model, _), d = spec.resolved(label, x), spec.d_of(label, x)
            if isinstance(task, Images) and model.has_fixed_anchors(task):
                name = _hash(_images(task), model.model_dump(mode="json"), d)
                sizes[name] = 4 * _count(task) * cast(ImageKernel, model).feature_costs(d).features
    return sum(sizes.values())


def _images(task: Images) -> dict[str, Any]:
    return task.model_dump(mode="json", exclude_defaults=True, exclude=_NOT_OF_THE_IMAGES)


def _count(task: Images) -> int:
    """The file's own test set comes last, and is not used if other images are held out."""
    return (task.rows or 0) + (0 if task.held_out_rows() else task.own_test_rows)


def _hash(*content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]
