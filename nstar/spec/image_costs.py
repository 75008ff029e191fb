"""What an image kernel's features cost, and the tiling that makes them cheapest."""

import math
from typing import NamedTuple

from nstar.spec.ridge import SECONDS_PER_FLOP, SECONDS_PER_TERM

BATCH = 32
"""Images at a time. A short batch is padded, so an image's features never depend on the others."""
ANCHOR_IMAGES = 4096
ROUNDS, IMAGES_PER_ROUND = 4, 512
"""Of k-means. Each round draws new patches."""
MOST_POINTS = 9
"""Along each side of a tile's inputs. With more, float32 would lose too many digits."""
FEWEST_CHANNELS = 32
"""With fewer, carrying a tile's products back to its patches costs more than is saved."""


class FeatureCosts(NamedTuple):
    features: int
    anchor_numbers: int
    anchor_seconds: float
    trunk_seconds: float
    """For one image, up to the cosines of its last layer."""
    last_seconds: float
    numbers: float
    """How many are alive at once while features are computed."""


class LayerSize(NamedTuple):
    patch: int
    channels: int
    anchors: int
    sides: tuple[int, int]
    pooled: int
    """Positions in its output."""
    kappa_cost: float


def feature_costs(layers: list[LayerSize]) -> FeatureCosts:
    flop = SECONDS_PER_FLOP / 2  # in float32
    image, last, finding, numbers = 3e-7 * math.prod(layers[0].sides), 0.0, 0.0, 0.0
    for patch, channels, anchors, sides, pooled, kappa_cost in layers:
        image += last
        drawn, width = patches_per_round(anchors), patch**2 * channels
        finding += ROUNDS * (IMAGES_PER_ROUND * image + 2 * drawn * width * anchors * flop)
        tile = tile_side(patch, channels, sides)
        products = tile_products(tile, patch, sides) if tile > 1 else math.prod(sides) * patch**2
        image += 2 * products * (channels + tile**2) * anchors * flop
        terms = math.prod(sides) * (kappa_cost + 2) * SECONDS_PER_TERM
        last = anchors * (terms + pooled * anchors * flop)
        filters = (tile + patch - 1) ** 2 * channels * anchors
        maps = BATCH * 3 * (products * channels + pooled * anchors)
        numbers += filters + 7 * anchors**2 + maps + 3 * drawn * width
    stored = sum(layer.patch**2 * layer.channels * layer.anchors for layer in layers)
    return FeatureCosts(pooled * anchors, stored, finding, image, last, numbers)


def patches_per_round(anchors: int) -> int:
    return max(8 * anchors, 2**14)


def tile_products(tile: int, patch: int, sides: tuple[int, int]) -> int:
    """The multiplications for one image, channel and anchor."""
    return math.prod(math.ceil(side / tile) * (tile + patch - 1) for side in sides)


def tile_side(patch: int, channels: int, sides: tuple[int, int]) -> int:
    """How many patches along each side are best computed together."""
    tiles = range(1, MOST_POINTS - patch + 2) if channels >= FEWEST_CHANNELS else ()
    return min(tiles, key=lambda tile: tile_products(tile, patch, sides), default=1)
