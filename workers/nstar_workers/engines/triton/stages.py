"""An architecture as the kernel sees it: a row of constants for each affine map."""

from dataclasses import dataclass

from nstar.architecture import Architecture

ACTIVATIONS = {"identity": 0, "relu": 1, "square": 2, "relu2": 3}
"""Bit 0: rectify. Bit 1: square."""


@dataclass(frozen=True)
class Stage:
    """A layer, or the read-out, which is a layer of one window and one channel with no bias.

    A net's scratch memory has a row of samples for each input and then for each pre-activation.
    """

    windows: int
    channels: int
    fan_in: int
    shared: int
    activation: int
    """That of the stage below, applied as its rows are read."""
    weights: int
    """Where the weights start in the parameters. The biases follow."""
    biases: int
    end: int
    below: int
    """The first row that it reads."""
    above: int
    """The first row that it writes."""


@dataclass(frozen=True)
class Plan:
    """A whole net. Triton takes an object as one constant, where it would take a tuple apart."""

    stages: tuple[Stage, ...]

    @property
    def depth(self) -> int:
        return len(self.stages)

    @property
    def last(self) -> Stage:
        return self.stages[-1]


def plan_of(architecture: Architecture) -> Plan:
    if not architecture.strided:
        raise ValueError("the Triton engine trains only nets with downsample: stride")
    found, activation, below, above = [], 0, 0, architecture.d
    for layer, (weights, biases) in zip(architecture.layers, architecture.slices, strict=True):
        shape = layer.windows, layer.channels, layer.fan_in, int(layer.shared), activation
        found.append(Stage(*shape, weights.start, biases.start, biases.stop, below, above))
        activation = ACTIVATIONS[layer.activation]
        below, above = above, above + layer.windows * layer.channels
    start, end = architecture.readout.start, architecture.readout.stop
    return Plan((*found, Stage(1, 1, end - start, 0, activation, start, end, end, below, above)))
