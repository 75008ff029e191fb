"""The CNN, LCN and FCN, as one torch module."""

from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from nstar.architecture import Architecture, Layer
from nstar_workers.models._layers import activate, convolve


class LocalLayer(nn.Module):
    """A filter for each window of positions, or one that they all share."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer
        self.weight = nn.Parameter(torch.zeros(layer.weight_shape))
        self.bias = nn.Parameter(torch.zeros(layer.bias_shape))

    def forward(self, state: Tensor) -> Tensor:
        return activate(self.layer, convolve(self.layer, self.weight, state) + self.bias[..., None])


class Network(nn.Module):
    """From ``(batch, d)`` to ``(batch,)``. Its parameters come in the architecture's flat order."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.layers = nn.Sequential(*map(LocalLayer, architecture.layers))
        features = architecture.readout.stop - architecture.readout.start
        self.head = nn.ParameterDict({"readout": torch.zeros(features)})

    @property
    def weights(self) -> list[Tensor]:
        """Each layer's ``[filters, channels, taps * in_channels]``."""
        return list(self.parameters())[:-1:2]

    @property
    def biases(self) -> list[Tensor]:
        return list(self.parameters())[1::2]

    @property
    def readout(self) -> Tensor:
        return self.head["readout"]

    def load(self, params: ArrayLike) -> Self:
        """Take the parameters, and their precision, from a flat vector."""
        nn.utils.vector_to_parameters(torch.tensor(np.asarray(params)), self.parameters())
        return self

    def features(self, x: Tensor) -> Tensor:
        """The last hidden layer: ``(batch, positions * channels)``."""
        return self.layers(x.T[:, None]).flatten(0, 1).T

    def forward(self, x: Tensor) -> Tensor:
        return self.readout @ self.features(x).T
