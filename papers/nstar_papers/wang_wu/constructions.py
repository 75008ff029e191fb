"""The networks that Wang and Wu write down by hand. No initialisation uses them."""

import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from nstar.architecture import Architecture
from nstar.errors import InputError
from nstar_papers.wang_wu.architectures import local_architecture, theorem_architecture
from nstar_papers.wang_wu.net import ExplicitNet
from nstar_workers.tasks.source import Floats

# A ReLU net carries z as the pair relu(z), relu(-z): SPLIT writes one, and its transpose reads one.
_SPLIT = np.array([[1.0], [-1.0]])


def separation_cnn(d: int) -> ExplicitNet:
    """The CNN of Lemma G.7, equal to ``q1 q2 / k``: four times the unclipped `separation` target.

    The paper prints the signs of layer 2 as ``+ - + -``. They must be ``+ + - -``, so that the two
    halves of each square add up.
    """
    architecture = theorem_architecture("cnn", d)
    both_taps = np.ones((1, 2))
    first = np.kron(np.eye(2), _SPLIT)
    second = _SPLIT * np.kron(both_taps, [1, 1, -1, -1])
    middle = [_between_pairs(both_taps)] * (len(architecture.layers) - 3)
    last = _between_pairs(np.array([[1.0, 1.0], [1.0, -1.0]]))
    readout = np.array([1, 1, -1, -1]) / d
    return ExplicitNet(architecture, weights=[first, second, *middle, last], readout=readout)


def as_lcn(net: ExplicitNet) -> ExplicitNet:
    """The LCN with the net's filter at every position, and so with its outputs (Lemma H.5)."""
    layers = tuple(replace(layer, shared=False) for layer in net.architecture.layers)
    return ExplicitNet(
        Architecture(layers), weights=net.weights, biases=net.biases, readout=net.readout
    )


def selection_cnn(d: int, coordinates: Sequence[int], *, filter: int = 2) -> ExplicitNet:
    """The linear CNN of Lemma 4.2. Its ``features`` are the coordinates, its output their sum."""
    architecture = local_architecture(
        "cnn", d, channels=len(coordinates), activations="identity", filter=filter
    )
    weights = _selectors(d, coordinates, filter, len(architecture.layers))
    return ExplicitNet(architecture, weights=weights, readout=1.0)


def sparse_cnn(
    d: int,
    coordinates: Sequence[int],
    *,
    weights: ArrayLike,
    biases: ArrayLike,
    readout: ArrayLike,
    filter: int = 2,
) -> ExplicitNet:
    """The ReLU CNN of Lemma 4.4: ``readout @ relu(weights @ x[coordinates] + biases)``.

    ``weights`` is ``[m, k]``. The last layer has m channels, and the others 2k.
    """
    weights, biases, readout = _two_layers(weights, biases, readout)
    if weights.shape[1] != len(coordinates):
        raise InputError(f"weights has {weights.shape[1]} columns, for {len(coordinates)} inputs")
    *carry, last = _selectors(d, coordinates, filter, _depth(d, filter))
    return _relu_cnn(d, filter, [*carry, weights @ last], biases, readout)


def universal_cnn(
    *, weights: ArrayLike, biases: ArrayLike, readout: ArrayLike, filter: int = 2
) -> ExplicitNet:
    """The ReLU CNN of Theorem 3.1: ``readout @ relu(weights @ x + biases)`` on all d inputs.

    ``weights`` is ``[m, d]``. Layer l but the last has ``2 * filter**l`` channels, so nothing is
    lost as the positions dwindle. Its weights take memory in proportion to d squared.
    """
    weights, biases, readout = _two_layers(weights, biases, readout)
    d = weights.shape[1]
    carry = [np.eye(filter**level) for level in range(1, _depth(d, filter))]
    return _relu_cnn(d, filter, [*carry, weights], biases, readout)


def _depth(d: int, filter: int) -> int:
    return len(local_architecture("cnn", d, filter=filter).layers)


def _selectors(d: int, coordinates: Sequence[int], filter: int, depth: int) -> list[Floats]:
    """Channel j of layer l takes the tap named by digit l of coordinate j, in base ``filter``."""
    if outside := [c for c in map(operator.index, coordinates) if not -d <= c < d]:
        raise InputError(f"coordinate {outside[0]} is not between {-d} and {d - 1}")
    indices, channels = np.array(coordinates) % d, np.arange(len(coordinates))
    found: list[Floats] = []
    for level in range(depth):
        weights = np.zeros((len(channels), filter, len(channels) if level else 1))
        weights[channels, indices // filter**level % filter, channels if level else 0] = 1
        found.append(weights.reshape(len(channels), -1))
    return found


def _between_pairs(weights: Floats) -> Floats:
    return np.kron(weights, _SPLIT @ _SPLIT.T)


def _relu_cnn(
    d: int, filter: int, linear: list[Floats], biases: Floats, readout: Floats
) -> ExplicitNet:
    """A ReLU CNN that acts as the linear CNN with these weights, but for its last activation."""
    last = len(linear) - 1
    weights = [
        np.kron(block, (_SPLIT if level < last else 1) * (_SPLIT.T if level else 1))
        for level, block in enumerate(linear)
    ]
    architecture = local_architecture("cnn", d, channels=[len(w) for w in weights], filter=filter)
    return ExplicitNet(
        architecture, weights=weights, biases=[*[0.0] * last, biases], readout=readout
    )


def _two_layers(*parts: ArrayLike) -> tuple[Floats, Floats, Floats]:
    weights, biases, readout = (np.asarray(part, dtype=np.float64) for part in parts)
    if (
        weights.ndim != 2
        or not weights.size
        or {biases.shape, readout.shape} != {weights.shape[:1]}
    ):
        shapes = f"{weights.shape}, {biases.shape} and {readout.shape}"
        raise InputError(f"weights, biases and readout must be [m, k], [m] and [m], not {shapes}")
    return weights, biases, readout
