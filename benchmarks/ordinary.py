"""The loop that a researcher writes: an ``nn.Module`` and ``torch.optim``, one net at a time.

It starts from nstar's parameters and takes nstar's batches, so that results can be compared. The
data stays on the device, and nothing is read back or logged during training.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nstar.architecture import Architecture, Layer
from nstar.spec.training import GradientTraining
from nstar_workers.engines.steps import batch_order, rate_factors
from nstar_workers.tasks.source import Floats, Samples

ACTIVATIONS = {
    "relu": torch.relu,
    "relu2": lambda z: torch.relu(z).square(),
    "square": torch.square,
    "identity": lambda z: z,
}


class StridedLayer(nn.Module):
    """``conv1d`` on ``[sample, channel, position]``, or on flat inputs ``linear`` or ``einsum``."""

    def __init__(self, layer: Layer, weights: Tensor, biases: Tensor) -> None:
        super().__init__()
        self.layer = layer
        if layer.shared:
            weights = weights.view(layer.channels, layer.taps, layer.in_channels).transpose(1, 2)
        elif layer.windows == 1:
            weights = weights.view(layer.channels, layer.fan_in)
        else:
            weights, biases = weights.view(layer.weight_shape), biases.view(layer.bias_shape)
        self.weight = nn.Parameter(weights.clone(memory_format=torch.contiguous_format))
        self.bias = nn.Parameter(biases.clone())

    def forward(self, h: Tensor) -> Tensor:
        layer = self.layer
        if layer.shared:
            z = functional.conv1d(h, self.weight, self.bias, stride=layer.taps)
        elif layer.windows == 1:
            z = functional.linear(h.flatten(1), self.weight, self.bias)
        else:
            windows = h.reshape(len(h), layer.windows, layer.fan_in)
            z = torch.einsum("npi,poi->npo", windows, self.weight) + self.bias
        return ACTIVATIONS[layer.activation](z)


class Net(nn.Module):
    """A strided CNN or LCN, or an FCN, from one flat vector of parameters."""

    def __init__(self, architecture: Architecture, params: Floats) -> None:
        super().__init__()
        flat = torch.tensor(params, dtype=torch.float32)
        pairs = zip(architecture.layers, architecture.slices, strict=True)
        self.layers = nn.Sequential(*(StridedLayer(one, flat[w], flat[b]) for one, (w, b) in pairs))
        self.readout = nn.Parameter(flat[architecture.readout].clone())
        self.convolutional = architecture.layers[0].shared

    def forward(self, x: Tensor) -> Tensor:
        h = self.layers(x[:, None]).transpose(1, 2) if self.convolutional else self.layers(x)
        return h.flatten(1) @ self.readout

    @torch.no_grad()
    def predict(self, x: Floats) -> Floats:
        return self(torch.tensor(x, device=self.readout.device)).cpu().numpy()


def optimiser(
    training: GradientTraining, parameters: Iterable[Tensor], lr: float
) -> torch.optim.Optimizer:
    if training.output_bound or training.loss_bound or training.penalty or training.stop_loss:
        raise ValueError("The peers train on the plain squared error, for all of the steps.")
    decay = training.weight_decay
    if training.optimizer == "adam":
        return torch.optim.Adam(parameters, lr, weight_decay=decay)
    return torch.optim.SGD(parameters, lr, momentum=training.momentum, weight_decay=decay)


def batches(training: GradientTraining, n: int, root_seed: int, device: str) -> Tensor:
    order = batch_order(root_seed, n, training.batch_size, training.steps)
    return torch.tensor(order.astype(np.int64), device=device)


def train(
    architecture: Architecture,
    training: GradientTraining,
    params: Floats,
    samples: Samples,
    *,
    lr: float,
    root_seed: int,
    device: str = "cpu",
) -> Net:
    """Train one net on all of ``samples`` for ``training.steps`` steps."""
    net = Net(architecture, params).to(device)
    x, y = (torch.tensor(part, dtype=torch.float32, device=device) for part in samples)
    descent = optimiser(training, net.parameters(), lr)
    order = batches(training, len(x), root_seed, device)
    for batch, factor in zip(order, rate_factors(training).tolist(), strict=True):
        descent.param_groups[0]["lr"] = lr * factor
        descent.zero_grad()
        (functional.mse_loss(net(x[batch]), y[batch]) / 2).backward()
        if training.clip_norm is not None:
            nn.utils.clip_grad_norm_(net.parameters(), training.clip_norm)
        descent.step()
    return net
