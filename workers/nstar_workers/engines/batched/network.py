"""Forward and backward passes of many nets at once, as batched matrix products.

Activations are indexed ``[net, position, channel, sample]``. With samples last, every product has
one long contiguous axis however few the channels. A shared layer keeps its channels outermost in
memory, which makes all its positions one product. The backward pass is written out because
autograd's bookkeeping costs more than these products do.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from nstar.architecture import Activation, Architecture, Layer

POOLED = ("average", "max")


class Saved(NamedTuple):
    """What a layer's backward pass needs of its forward pass."""

    below: Tensor
    windows: Tensor
    weights: Tensor
    gate: Tensor
    """The pre-activations, rectified if the activation does that."""
    winners: Tensor | None


def forward(
    architecture: Architecture, params: Tensor, x: Tensor
) -> tuple[Tensor, Tensor, list[Saved]]:
    """From inputs ``[nets, d, m]``: outputs ``[nets, m]``, the last features, and a tape."""
    h, tape = x.unsqueeze(2), []
    for layer, (weights, biases) in zip(architecture.layers, architecture.slices, strict=True):
        h, saved = _forward(layer, params[:, weights], params[:, biases], h)
        tape.append(saved)
    # Not a product: with one row, the BLAS would round differently for one net than for several.
    return (h * _readout(architecture, params)).flatten(1, 2).sum(1), h, tape


def backward(
    architecture: Architecture, params: Tensor, features: Tensor, tape: list[Saved], slope: Tensor
) -> list[Tensor]:
    """The gradient's blocks, in the parameters' order, given its ``slope`` in the outputs."""
    slope = slope[:, None, None]
    blocks = [(features * slope).sum(-1).flatten(1)]
    above = torch.mul(_readout(architecture, params), slope, out=torch.empty_like(features))
    for index in reversed(range(len(tape))):
        layer, saved = architecture.layers[index], tape.pop()
        above = _through_activation(layer.activation, saved.gate, _unpool(layer, saved, above))
        rows = _as_matrices(layer, above)
        blocks.append(rows.sum(-1).view(len(params), -1))
        blocks.append(_product(rows, saved.windows.mT).view(len(params), -1))
        if index:
            above = _fold(layer, saved.below, _product(saved.weights.mT, rows))
    return blocks[::-1]


def _product(left: Tensor, right: Tensor) -> Tensor:
    if len(left) == 1 and left.is_cpu:
        # torch hands a batch of one to another routine, which rounds differently.
        return torch.bmm(left.expand(2, -1, -1), right.expand(2, -1, -1))[:1]
    return torch.bmm(left, right)


def _readout(architecture: Architecture, params: Tensor) -> Tensor:
    last = architecture.layers[-1]
    return params[:, architecture.readout].view(-1, last.length, last.channels, 1)


def _forward(layer: Layer, weights: Tensor, biases: Tensor, below: Tensor) -> tuple[Tensor, Saved]:
    padded = pad(below, (0, 0, 0, 0, 0, layer.taps - 1)) if layer.downsample in POOLED else below
    step = layer.taps if layer.downsample == "stride" else 1
    unfolded = padded.unfold(1, layer.taps, step)  # [net, window, channel, sample, tap]
    if layer.shared:
        windows = unfolded.permute(0, 4, 2, 1, 3).reshape(len(below), layer.fan_in, -1)
    else:
        windows = unfolded.permute(0, 1, 4, 2, 3).reshape(-1, layer.fan_in, below.shape[-1])
    windows = windows.contiguous()
    weights = weights.contiguous().view(-1, layer.channels, layer.fan_in)
    z = _product(weights, windows).add_(biases.reshape(-1, layer.channels, 1))
    if layer.shared:
        z = z.unflatten(2, (layer.windows, -1)).transpose(1, 2)
    else:
        z = z.unflatten(0, (-1, layer.windows))
    gate = z.relu_() if layer.activation in ("relu", "relu2") else z
    h = gate * gate if layer.activation in ("square", "relu2") else gate
    winners = None
    if layer.downsample == "average":
        h = h.unflatten(1, (-1, layer.taps)).mean(2)
    elif layer.downsample == "max":
        h, winners = h.unflatten(1, (-1, layer.taps)).max(2)
    return h, Saved(below, windows, weights, gate, winners)


def _unpool(layer: Layer, saved: Saved, above: Tensor) -> Tensor:
    if layer.downsample not in POOLED:
        return above
    spread = torch.zeros_like(saved.gate)
    pools = spread.unflatten(1, (-1, layer.taps))
    if saved.winners is None:
        pools.copy_(above.unsqueeze(2) / layer.taps)
    else:
        pools.scatter_(2, saved.winners.unsqueeze(2), above.unsqueeze(2))
    return spread


def _through_activation(activation: Activation, gate: Tensor, above: Tensor) -> Tensor:
    if activation == "relu":
        return torch.ops.aten.threshold_backward(above, gate, 0)
    return above if activation == "identity" else above.mul_(gate).mul_(2)


def _as_matrices(layer: Layer, h: Tensor) -> Tensor:
    """``[filters of all nets, channel, columns]``, as the layer's product gave them."""
    return (h.transpose(1, 2).flatten(2) if layer.shared else h.flatten(0, 1)).contiguous()


def _fold(layer: Layer, below: Tensor, windows: Tensor) -> Tensor:
    """Sum a gradient by windows into one by positions."""
    nets, length, channels, m = below.shape
    if layer.shared:
        windows = windows.view(nets, layer.taps, channels, -1, m).permute(0, 3, 1, 2, 4)
    else:
        windows = windows.view(nets, -1, layer.taps, channels, m)
    if layer.downsample == "stride":
        if not layer.shared:
            return windows.view(below.shape)
        folded = torch.empty_like(below)
        folded.unflatten(1, (-1, layer.taps)).copy_(windows)
        return folded
    folded = torch.zeros_like(below)
    for tap in range(layer.taps):
        count = min(layer.windows, length - tap)
        folded[:, tap : tap + count].add_(windows[:, :count, tap])
    return folded
