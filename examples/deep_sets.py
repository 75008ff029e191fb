"""A plug-in: a task that ignores the order of its inputs, and two models to try on it."""

import numpy as np
import torch
from torch import nn

import nstar


@nstar.task("bumps")
def bumps(n: int, d: int, rng: np.random.Generator, frequency: float = 1.0):
    """The sum of one cosine over all coordinates."""
    x = rng.standard_normal((n, d))
    return x, np.cos(frequency * x).sum(axis=1)


@nstar.model("deep-sets")
class DeepSets(nn.Module):
    """One small net reads every coordinate, and its features are pooled."""

    def __init__(self, d: int, width: int = 8):
        super().__init__()
        self.each = nn.Sequential(nn.Linear(1, width), nn.ReLU())
        # A sum over d coordinates has a large mean, which batch norm takes off.
        self.pooled = nn.Sequential(nn.BatchNorm1d(width), nn.Linear(width, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.pooled(self.each(x.unsqueeze(-1)).sum(dim=1))


@nstar.model("mlp")
def mlp(d: int, width: int = 32) -> nn.Module:
    """One hidden layer, which must find out for itself that all coordinates act alike."""
    return nn.Sequential(nn.Linear(d, width), nn.ReLU(), nn.Linear(width, 1))
