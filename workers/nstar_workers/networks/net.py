"""One network with its weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike

from nstar.architecture import Architecture
from nstar.errors import InputError
from nstar_workers.models import _layers as layers
from nstar_workers.models import _norms as norms
from nstar_workers.models._network import Network
from nstar_workers.tasks.source import Floats

STATE_NUMBERS = 2**21


@dataclass(frozen=True, eq=False)
class Net:
    """A CNN, LCN or FCN that computes in float64. ``params`` is the architecture's flat vector."""

    architecture: Architecture
    params: Floats

    def __post_init__(self) -> None:
        object.__setattr__(self, "params", np.asarray(self.params, dtype=np.float64))
        if self.params.shape != (count := self.architecture.parameter_count,):
            raise InputError(f"params has shape {self.params.shape}, not ({count},)")

    @classmethod
    def assemble(
        cls,
        architecture: Architecture,
        *,
        weights: Sequence[ArrayLike],
        biases: Sequence[ArrayLike] | None = None,
        readout: ArrayLike,
    ) -> Self:
        """From each layer's ``[channels, taps * in_channels]`` weights, and its biases (default 0).

        A layer of an LCN takes one such block for all its positions, or one for each.
        """
        params = np.zeros(architecture.parameter_count)
        biases = [0.0] * len(weights) if biases is None else biases
        for (_, into_weights, into_biases), these, those in zip(
            layers.blocks(architecture, params), weights, biases, strict=True
        ):
            into_weights[:], into_biases[:] = these, those
        params[architecture.readout] = readout
        return cls(architecture, params)

    @property
    def weights(self) -> list[Floats]:
        """Each layer's ``[filters, channels, taps * in_channels]``, as views of ``params``."""
        return [weights for _, weights, _ in layers.blocks(self.architecture, self.params)]

    @property
    def biases(self) -> list[Floats]:
        return [biases for _, _, biases in layers.blocks(self.architecture, self.params)]

    @property
    def readout(self) -> Floats:
        return self.params[self.architecture.readout]

    @property
    def p_norm(self) -> float:
        """Eq. (3) of Wang and Wu."""
        return float(norms.p_norm(self.architecture, self.params[None])[0])

    @property
    def operator_norm(self) -> float:
        """Eq. (47) of Wang and Wu."""
        return float(norms.operator_norm(self.architecture, self.params[None])[0])

    def features(self, x: ArrayLike) -> Floats:
        """The last hidden layer ``[n, positions * channels]`` on inputs ``[n, d]``."""
        x = np.asarray(x, dtype=np.float64)
        if x.ndim != 2 or x.shape[1] != self.architecture.d:
            raise InputError(f"inputs have shape {x.shape}, not (n, {self.architecture.d})")
        found = np.empty((len(x), len(self.readout)))
        module = self.to_torch().requires_grad_(False)
        at_once = max(1, STATE_NUMBERS // self.architecture.activation_count)
        for start in range(0, len(x), at_once):
            rows = slice(start, start + at_once)
            found[rows] = module.features(torch.tensor(x[rows])).numpy()
        return found

    def predict(self, x: ArrayLike) -> Floats:
        """Outputs ``[n]`` on inputs ``[n, d]``."""
        return self.features(x) @ self.readout

    def to_torch(self) -> Network:
        """A trainable float64 copy, from ``(batch, d)`` to ``(batch,)``."""
        return Network(self.architecture).load(self.params)
