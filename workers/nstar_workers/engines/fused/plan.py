"""How a network is laid out in memory and cut into tiles that fit the registers.

Every size here counts vectors. A plan depends on the architecture and the processor alone, never
on the nets or the data, so the order of every sum is the same in whatever company a net trains.
"""

from dataclasses import dataclass
from functools import lru_cache

from nstar.architecture import Architecture, Layer

MOST_UNROLLED = 32
"""The longest fan-in whose loop is written out."""
FIRST_CACHE = 512
"""Vectors that can be counted on to stay in the first-level cache."""
SECOND_CACHE = 6144
"""The same for the second level."""
LARGEST_BLOCK = 64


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

    @property
    def squares(self) -> bool:
        return self.layer.activation in ("square", "relu2")

    @property
    def rectifies(self) -> bool:
        return self.layer.activation in ("relu", "relu2")

    @property
    def repeats(self) -> int:
        """Positions that each filter serves."""
        return self.layer.windows // self.layer.filters


@dataclass(frozen=True, kw_only=True)
class Plan:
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
    def first_scale(self) -> float:
        """The first layer's gradient lacks the 2 of a square's derivative until the step's end."""
        return 2.0 if self.stages[0].squares else 1.0


TUNE = {}


@lru_cache(maxsize=256)
def plan(architecture: Architecture, registers: int) -> Plan:
    last = architecture.layers[-1]
    readout = Layer(
        in_length=last.length,
        in_channels=last.channels,
        channels=1,
        taps=last.length,
        shared=False,
        activation="identity",
    )
    layers = (*architecture.layers, readout)
    places: list[tuple[int, int | None]] = [(w.start, b.start) for w, b in architecture.slices]
    places.append((architecture.readout.start, None))
    narrow = [layer.channels <= registers // 4 for layer in layers]

    first, second = layers[:2]
    joined = (
        narrow[1]
        and second.fan_in <= MOST_UNROLLED
        and 2 * (first.fan_in + second.channels) <= registers
    )
    shared = first.shared
    footprint = architecture.activation_count
    recomputed = joined and footprint * (1 if shared else 16) > SECOND_CACHE // 2
    recomputed = joined and TUNE.get("recomputed", recomputed)

    stages, used = [], 0
    for i, (layer, (weights, biases)) in enumerate(zip(layers, places, strict=True)):
        size = 0 if i == 0 and recomputed else layer.windows * layer.channels
        # A wide layer reads each input many times, and would square it each time.
        apart = layer.activation in ("square", "relu2") and not narrow[i + 1]
        outputs = used + size * apart
        stages.append(
            Stage(
                layer=layer,
                weights=weights,
                biases=biases,
                kept=used,
                outputs=outputs,
                narrow=narrow[i],
            )
        )
        used = outputs + size

    block = max(2, _power_of_two(FIRST_CACHE // used)) if shared else 16
    block = TUNE.get("block", block)
    return Plan(
        stages=tuple(stages),
        record=used | 1,
        block=min(block, LARGEST_BLOCK),
        joined=joined,
        recomputed=recomputed,
    )


def _power_of_two(limit: int) -> int:
    return 1 << max(limit, 1).bit_length() - 1


def even_tile(total: int, most: int) -> int:
    """The size that covers ``total`` in the fewest tiles of at most ``most``, most evenly."""
    count = -(-total // max(most, 1))
    return -(-total // count)
