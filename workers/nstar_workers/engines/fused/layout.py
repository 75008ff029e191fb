"""How a network is laid out in memory and cut into tiles that fit the registers.

Every size here counts vectors. A layout depends on the architecture and the processor alone, never
on the nets or the data, so the order of every sum is the same in whatever company a net trains.
"""

from dataclasses import dataclass
from functools import lru_cache

from nstar.architecture import Architecture, Layer

LINE = 16
"""Floats in a cache line."""
MOST_UNROLLED = 32
"""The longest fan-in whose loop is written out."""
FIRST_CACHE = 512
"""Vectors that can be counted on to stay in the first-level cache."""
SECOND_CACHE = 6144
"""The same for the second level."""
LARGEST_BLOCK = 64
FEWEST_ROWS = 16
"""Fewer rows than this do not repay loading a filter and its gradient."""
ROW_TILE = 4
"""Rows whose sums share each load of a weight."""
_SQUARING = ("square", "relu2")


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A layer or the read-out, with its places among the parameters and in a sample's record."""

    layer: Layer
    weights: int
    biases: int | None
    kept: int
    """What the backward pass needs: the pre-activations, rectified for relu and relu2. It
    overwrites them with their gradients."""
    outputs: int
    """The activations. If this is ``kept``, any squaring is left to the reader."""
    narrow: bool
    """Whether all channels fit in the registers, so that one pass finds both gradients."""
    parts: int
    """Each call of a pass covers one of this many equal runs of positions."""

    @property
    def squares(self) -> bool:
        return self.layer.activation in _SQUARING

    @property
    def rectifies(self) -> bool:
        return self.layer.activation in ("relu", "relu2")

    @property
    def repeats(self) -> int:
        """Positions that each filter serves in one part."""
        return self.layer.windows // self.parts if self.layer.shared else 1


@dataclass(frozen=True, kw_only=True)
class Layout:
    stages: tuple[Stage, ...]
    record: int
    """The stride between the records of samples: odd, so that they spread over the cache's sets."""
    block: int
    """Samples that go through a stage together."""
    joined: bool
    """Whether the first layer, the largest, is computed inside the passes of the second."""
    recomputed: bool
    """Whether the backward pass computes it again, because storing it would overflow the cache."""

    @property
    def halved(self) -> bool:
        """Whether the first layer's gradient lacks the 2 of a square's derivative until the end."""
        return self.joined and self.stages[0].squares


@lru_cache(maxsize=256)
def layout_of(architecture: Architecture, registers: int) -> Layout:
    layers = (*architecture.layers, _readout(architecture.layers[-1]))
    places: list[tuple[int, int | None]] = [(w.start, b.start) for w, b in architecture.slices]
    places.append((architecture.readout.start, None))
    narrow = [layer.channels <= registers // 4 for layer in layers]

    first, second = layers[:2]
    joined = (
        narrow[1]
        and second.fan_in <= MOST_UNROLLED
        and 2 * (first.fan_in + second.channels) <= registers
    )
    in_flight = architecture.activation_count * (2 if first.shared else 2 * FEWEST_ROWS)
    recomputed = joined and in_flight > SECOND_CACHE
    sizes = [layer.windows * layer.channels for layer in layers]
    if recomputed:
        sizes[0] = 0
    block = _block(architecture, sum(sizes))
    parts = _parts(layers, block * sum(sizes))

    stages, used = [], 0
    for i, (layer, size, (weights, biases)) in enumerate(zip(layers, sizes, places, strict=True)):
        # A wide layer reads each input many times, and would square it each time.
        apart = layer.activation in _SQUARING and not narrow[i + 1]
        stage = Stage(
            layer=layer,
            weights=weights,
            biases=biases,
            kept=used,
            outputs=used + size if apart else used,
            narrow=narrow[i],
            parts=parts if layer.windows * min(block, FEWEST_ROWS) >= parts * FEWEST_ROWS else 1,
        )
        stages.append(stage)
        used = stage.outputs + size
    return Layout(
        stages=tuple(stages), record=used | 1, block=block, joined=joined, recomputed=recomputed
    )


def _readout(last: Layer) -> Layer:
    return Layer(
        in_length=last.length,
        in_channels=last.channels,
        channels=1,
        taps=last.length,
        shared=False,
        activation="identity",
    )


def _block(architecture: Architecture, record: int) -> int:
    """A power of two. Activations want few samples in flight, and unshared weights want many."""
    if architecture.layers[0].shared:
        fitting = max(2, min(FIRST_CACHE // record, LARGEST_BLOCK))
        return 1 << (fitting.bit_length() - 1)
    heavy = max(SECOND_CACHE, FEWEST_ROWS * (architecture.d + record))
    return LARGEST_BLOCK if architecture.parameter_count > heavy else FEWEST_ROWS


def _parts(layers: tuple[Layer, ...], footprint: int) -> int:
    """Into how many subtrees to cut the low layers, so that each one's output is read in cache."""
    choices = [layer.windows for layer in reversed(layers[1:])]
    return next((count for count in choices if footprint <= count * FIRST_CACHE), choices[-1])


def even_tile(total: int, most: int) -> int:
    """The size that covers ``total`` in the fewest tiles of at most ``most``, most evenly."""
    count = -(-total // max(most, 1))
    return -(-total // count)
