"""The architectures of Wang and Wu's theorems, and what an architecture cannot express."""

from typing import Any, Literal

from nstar.architecture import Architecture
from nstar.errors import InputError, SpecError
from nstar.spec.errors import validated
from nstar.spec.networks import Cnn, Lcn

THEOREM_LAYERS = {
    "channels": {"first": 4, "middle": 2, "last": 4},
    "activations": {"first": "relu2", "middle": "relu", "last": "relu2"},
}


def local_architecture(kind: Literal["cnn", "lcn"], d: int, **settings: Any) -> Architecture:
    """The net that a spec's model with these settings has at d."""
    if d < 1:
        raise InputError(f"d must be 1 or more, not {d}")
    model = validated(Lcn if kind == "lcn" else Cnn, {"kind": kind, **settings}, {})
    if problems := list(model.problems(d)):
        raise SpecError(problems)
    return model.architecture(d)


def theorem_architecture(kind: Literal["cnn", "lcn"], d: int) -> Architecture:
    """The CNN of Theorem 5.2, or the LCN of Theorem 5.5."""
    if d < 8:
        raise InputError(f"the nets of Theorems 5.2 and 5.5 need d of 8 or more, not {d}")
    return local_architecture(kind, d, **THEOREM_LAYERS)


def receptive_field(architecture: Architecture) -> int:
    """How many neighbouring inputs one unit of the last layer sees."""
    return min(_field(architecture)[0], architecture.d)


def can_interact(architecture: Architecture, first: int, second: int) -> bool:
    """Whether some unit of the last layer sees both inputs (Propositions 3.2 and 3.3).

    If none does, the net is a function without one of them plus a function without the other.
    """
    d = architecture.d
    if not (-d <= first < d and -d <= second < d):
        raise InputError(f"coordinates must be between {-d} and {d - 1}, not {first} and {second}")
    low, high = sorted((first % d, second % d))
    size, spacing, units = _field(architecture)
    return high < min(low // spacing, units - 1) * spacing + size


def _field(architecture: Architecture) -> tuple[int, int, int]:
    """The inputs that a last unit sees, the distance from one to the next, and their number."""
    size, spacing = 1, 1
    for depth, layer in enumerate(architecture.layers, 1):
        size += (layer.taps - 1) * spacing
        if layer.downsample == "average" and depth == len(architecture.layers):
            return size, spacing, layer.windows  # A last average is as linear as the read-out.
        if layer.downsample in ("average", "max"):
            size += (layer.taps - 1) * spacing
        spacing *= 1 if layer.downsample == "none" else layer.taps
    return size, spacing, architecture.layers[-1].length
