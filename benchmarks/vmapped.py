"""torch's own way to train an ensemble: stacked modules under ``torch.func.vmap``."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, stack_module_state, vmap

from benchmarks.ordinary import Net, batches, optimiser
from nstar.architecture import Architecture
from nstar.spec.training import GradientTraining
from nstar_workers.engines.steps import CLIP_EPSILON, rate_factors
from nstar_workers.tasks.source import Floats, Samples


def train(
    architecture: Architecture,
    training: GradientTraining,
    params: Floats,
    data: Sequence[Samples],
    *,
    lr: float,
    root_seed: int,
    device: str = "cpu",
) -> list[Net]:
    """Train net i from ``params[i]`` on ``data[i]``. All data sets have one size."""
    nets = [Net(architecture, row).to(device) for row in params]
    stacked, _ = stack_module_state(nets)
    x, y = (torch.tensor(np.stack(part), device=device) for part in zip(*data, strict=True))
    forward = vmap(lambda own, inputs: functional_call(nets[0], own, (inputs,)))
    descent = optimiser(training, stacked.values(), lr)
    order = batches(training, x.shape[1], root_seed, device)
    for batch, factor in zip(order, rate_factors(training).tolist(), strict=True):
        descent.param_groups[0]["lr"] = lr * factor
        descent.zero_grad()
        errors = forward(stacked, x.index_select(1, batch)) - y.index_select(1, batch)
        (errors.square().mean(dim=1).sum() / 2).backward()
        if training.clip_norm is not None:
            _clip_each([p.grad for p in stacked.values() if p.grad is not None], training.clip_norm)
        descent.step()
    for i, net in enumerate(nets):
        net.load_state_dict({name: values[i] for name, values in stacked.items()})
    return nets


def _clip_each(gradients: Sequence[Tensor], most: float) -> None:
    length = torch.stack([g.flatten(1).square().sum(dim=1) for g in gradients]).sum(dim=0).sqrt()
    shrink = (most / (length + CLIP_EPSILON)).clamp(max=1)
    for gradient in gradients:
        gradient.mul_(shrink.view(-1, *[1] * (gradient.ndim - 1)))
