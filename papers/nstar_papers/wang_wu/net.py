"""A built-in network whose weights are set by hand."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from nstar.architecture import Architecture
from nstar.errors import InputError
from nstar_workers.models import _norms
from nstar_workers.models._network import Network
from nstar_workers.tasks.source import Floats


class ExplicitNet(Network):
    """A float64 module, with the paper's norms.

    Each layer's weights are ``[channels, taps * in_channels]``. A layer of an LCN takes one such
    block for all its positions, or one for each. Biases are 0 unless given.
    """

    def __init__(
        self,
        architecture: Architecture,
        *,
        weights: Sequence[ArrayLike | torch.Tensor],
        biases: Sequence[ArrayLike | torch.Tensor] | None = None,
        readout: ArrayLike | torch.Tensor,
    ) -> None:
        super().__init__(architecture)
        self.double()
        given = [*weights, *([0.0] * len(weights) if biases is None else biases), readout]
        for own, value in zip([*self.weights, *self.biases, self.readout], given, strict=True):
            own.detach().copy_(torch.as_tensor(value, dtype=torch.float64).detach())

    @property
    def params(self) -> Floats:
        """A copy of the parameters, as the architecture's flat vector."""
        return torch.nn.utils.parameters_to_vector(self.parameters()).detach().numpy()

    @property
    def p_norm(self) -> float:
        """Eq. (3)."""
        return _norms.layer_norms(self.architecture, self.params[None]).sum(axis=1).item()

    @property
    def operator_norm(self) -> float:
        """Eq. (47)."""
        return _norms.operator_norm(self.architecture, self.params[None]).item()

    @torch.no_grad()
    def predict(self, x: ArrayLike) -> Floats:
        """Outputs ``[n]`` on inputs ``[n, d]``, as arrays."""
        inputs = torch.tensor(np.ascontiguousarray(x), dtype=torch.float64)
        if inputs.shape[1:] != (d := self.architecture.d,):
            raise InputError(f"inputs have shape {tuple(inputs.shape)}, not (n, {d})")
        at_once = max(1, 2**21 // self.architecture.activation_count)
        return torch.cat([self(part) for part in inputs.split(at_once)]).numpy()
