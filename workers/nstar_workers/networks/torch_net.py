"""A built-in network as an ordinary torch module."""

from collections.abc import Callable, Sequence

import torch

from nstar.architecture import Activation, Architecture
from nstar_workers.tasks.source import Floats

ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": torch.relu,
    "relu2": lambda z: z.relu().square(),
    "square": torch.square,
    "identity": lambda z: z,
}


class TorchNet(torch.nn.Module):
    def __init__(
        self,
        architecture: Architecture,
        weights: Sequence[Floats],
        biases: Sequence[Floats],
        readout: Floats,
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.weights = torch.nn.ParameterList(map(torch.tensor, weights))
        self.biases = torch.nn.ParameterList(map(torch.tensor, biases))
        self.readout = torch.nn.Parameter(torch.tensor(readout))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        state = x[:, :, None]
        for layer, weights, biases in zip(
            self.architecture.layers, self.weights, self.biases, strict=True
        ):
            pooled = layer.downsample in ("average", "max")
            if pooled:
                state = torch.nn.functional.pad(state, (0, 0, 0, layer.taps - 1))
            step = layer.taps if layer.downsample == "stride" else 1
            windows = state.unfold(1, layer.taps, step).transpose(2, 3).flatten(2)
            affine = torch.einsum("npf,pcf->npc", windows, weights) + biases
            state = ACTIVATIONS[layer.activation](affine)
            if pooled:
                pools = state.unflatten(1, (layer.length, layer.taps))
                state = pools.mean(2) if layer.downsample == "average" else pools.amax(2)
        return state.flatten(1) @ self.readout
