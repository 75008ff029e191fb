"""What a layer of a built-in network computes.

States are ``[..., positions, channels, samples]``. With samples last, a strided layer's windows are
a view, and every product is a matrix product. Weights may have a leading axis of nets. They are
tensors in a module, and NumPy arrays while a start is being scaled to the data.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from nstar.architecture import Activation, Architecture, Layer
from nstar_workers.tasks.source import Floats

Array = TypeVar("Array", Floats, torch.Tensor)


def _library(array: object) -> Any:
    return torch if isinstance(array, torch.Tensor) else np


def _relu(z: Any) -> Any:
    return z.relu() if isinstance(z, torch.Tensor) else np.maximum(z, 0)


ACTIVATIONS: dict[Activation, Callable[[Any], Any]] = {
    "relu": _relu,
    "relu2": lambda z: _relu(z) ** 2,
    "square": lambda z: z**2,
    "identity": lambda z: z,
}


def blocks(architecture: Architecture, params: Floats) -> Iterator[tuple[Layer, Floats, Floats]]:
    """Each layer with views of its weights and biases in ``params``, whose last axis is flat."""
    lead = params.shape[:-1]
    for layer, (weights, biases) in zip(architecture.layers, architecture.slices, strict=True):
        yield (
            layer,
            params[..., weights].reshape(*lead, *layer.weight_shape),
            params[..., biases].reshape(*lead, *layer.bias_shape),
        )


def convolve(layer: Layer, weights: Array, state: Array) -> Array:
    """The layer's linear part: ``[..., windows, channels, samples]``."""
    if layer.downsample == "stride":
        return weights @ state.reshape(*state.shape[:-3], layer.windows, layer.fan_in, -1)
    library = _library(state)
    if layer.downsample != "none":
        padding = library.zeros_like(state[..., : layer.taps - 1, :, :])
        state = library.concatenate([state, padding], axis=-3)
    shifted = [state[..., tap : tap + layer.windows, :, :] for tap in range(layer.taps)]
    return weights @ library.concatenate(shifted, axis=-2)


def activate(layer: Layer, affine: Array) -> Array:
    """The state that the next layer sees."""
    state = ACTIVATIONS[layer.activation](affine)
    if layer.downsample in ("stride", "none"):
        return state
    pools = state.reshape(*state.shape[:-3], layer.length, layer.taps, layer.channels, -1)
    library = _library(state)
    return (library.mean if layer.downsample == "average" else library.amax)(pools, axis=-3)
