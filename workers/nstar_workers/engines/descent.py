"""The loss and the optimisers, for a matrix that holds one net's parameters in each row."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from nstar.spec.training import GradientTraining
from nstar_workers.engines.interface import Population
from nstar_workers.engines.steps import ADAM_BETAS, ADAM_EPSILON, CLIP_EPSILON, rate_factors

LARGEST = torch.finfo(torch.float32).max
"""torch refuses a setting that float32 cannot hold."""
ROW_ALIGNMENT = 32
"""torch's CPU loops round a tensor's last few entries apart from the rest. Rows padded to this
many entries have none, so a net's result does not depend on its place."""


def step_sizes(training: GradientTraining) -> NDArray[np.float32]:
    """``[steps, 2]``: what scales the rate, and the root of Adam's second moment, at each step."""
    factors, scales = rate_factors(training), np.ones(training.steps)
    if training.optimizer == "adam":
        taken = np.arange(1, training.steps + 1)
        with np.errstate(under="ignore"):
            factors = factors / (1 - ADAM_BETAS[0] ** taken)
            scales = (1 - ADAM_BETAS[1] ** taken) ** -0.5
    return np.stack([factors, scales], axis=1).astype(np.float32)


def bounded_residuals(training: GradientTraining, h: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Residuals within the bounds, and the slope in ``h`` of half their square."""
    bounds = training.output_bound, training.loss_bound
    output_bound, loss_bound = (bound and min(bound, LARGEST) for bound in bounds)
    residuals = slope = (h if output_bound is None else h.clamp(-output_bound, output_bound)) - y
    if loss_bound is not None:
        slope = slope.masked_fill(residuals.abs() > loss_bound, 0)
        residuals = residuals.clamp(-loss_bound, loss_bound)
    if output_bound is not None:
        slope = slope.masked_fill(h.abs() > output_bound, 0)
    return residuals, slope


class Descent:
    """Parameters and optimiser state on a device, updated in place."""

    def __init__(
        self, training: GradientTraining, population: Population, device: torch.device
    ) -> None:
        self._training = training
        self._count = population.params.shape[1]
        rows = np.stack([population.params, population.first_moment, population.second_moment])
        state = torch.tensor(rows, dtype=torch.float32, device=device)
        self._state = pad(state, (0, -self._count % ROW_ALIGNMENT)).contiguous()
        self.params, self.first_moment, self.second_moment = self._state.unbind()
        self.lr = torch.tensor(population.lr[:, None], dtype=torch.float32, device=device)

    def step(self, gradient: Tensor, sizes: Tensor) -> None:
        """Descend, given one row of :func:`step_sizes`. The gradient is used up."""
        training = self._training
        if training.clip_norm is not None:
            length = gradient.square().sum(1, keepdim=True).sqrt_()
            gradient.mul_((training.clip_norm / (length + CLIP_EPSILON)).clamp_(max=1))
        if training.weight_decay:
            gradient.add_(self.params, alpha=min(training.weight_decay, LARGEST))
        if training.optimizer == "adam":
            self.first_moment.lerp_(gradient, 1 - ADAM_BETAS[0])
            self.second_moment.lerp_(gradient.square_(), 1 - ADAM_BETAS[1])
            spread = torch.sqrt(self.second_moment, out=gradient).mul_(sizes[1]).add_(ADAM_EPSILON)
            direction = torch.div(self.first_moment, spread, out=gradient)
        else:
            direction = self.first_moment.mul_(training.momentum).add_(gradient)
        self.params.addcmul_(direction, self.lr * sizes[0], value=-1)

    def state(self) -> NDArray[np.float32]:
        """The parameters and the two moments, as ``[3, nets, parameters]`` on the host."""
        return self._state[:, :, : self._count].cpu().numpy()
