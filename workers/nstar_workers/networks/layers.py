"""The forward pass, a layer at a time, for several nets at once.

States are ``[nets, positions, channels, samples]``. With samples last, a strided layer's windows
are a view, and every product is a matrix product.
"""

from collections.abc import Callable, Iterator

import numpy as np

from nstar.architecture import Activation, Architecture, Layer
from nstar_workers.tasks.source import Floats

ACTIVATIONS: dict[Activation, Callable[[Floats], Floats]] = {
    "relu": lambda z: np.maximum(z, 0),
    "relu2": lambda z: np.square(np.maximum(z, 0)),
    "square": np.square,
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


def input_state(x: Floats) -> Floats:
    """Inputs ``[samples, d]`` as a state that every net shares."""
    return np.ascontiguousarray(x.T)[None, :, None, :]


def convolve(layer: Layer, weights: Floats, state: Floats) -> Floats:
    """The layer's linear part: ``[nets, windows, channels, samples]``."""
    nets, _, _, samples = state.shape
    if layer.downsample == "stride":
        return weights @ state.reshape(nets, layer.windows, layer.fan_in, samples)
    if layer.downsample != "none":
        state = np.pad(state, ((0, 0), (0, layer.taps - 1), (0, 0), (0, 0)))
    shifted = [state[:, tap : tap + layer.windows] for tap in range(layer.taps)]
    return weights @ np.concatenate(shifted, axis=2)


def activate(layer: Layer, affine: Floats) -> Floats:
    """The state that the next layer sees."""
    state = ACTIVATIONS[layer.activation](affine)
    if layer.downsample in ("stride", "none"):
        return state
    pools = state.reshape(len(state), layer.length, layer.taps, layer.channels, -1)
    return pools.mean(axis=2) if layer.downsample == "average" else pools.max(axis=2)


def features(architecture: Architecture, params: Floats, x: Floats) -> Floats:
    """The last layer of each net, flattened: ``[nets, features, samples]``."""
    state = input_state(x)
    for layer, weights, biases in blocks(architecture, params):
        state = activate(layer, convolve(layer, weights, state) + biases[..., None])
    return state.reshape(len(params), -1, len(x))


def outputs(architecture: Architecture, params: Floats, x: Floats) -> Floats:
    """``[nets, samples]``."""
    return (params[:, None, architecture.readout] @ features(architecture, params, x))[:, 0]
