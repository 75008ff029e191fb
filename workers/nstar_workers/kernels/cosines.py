"""The step that every kernel repeats most: kappa of a product of unit vectors."""

import torch
from torch import Tensor

from nstar.spec.kappas import LOG2_E, Exp, Kappa

NORM_FLOOR = 1e-6
"""Real images have blank patches."""
CACHED_NUMBERS = 2**17
"""How many numbers a tile works on at once: 1 MiB, a core's second-level cache."""


def unit(x: Tensor) -> Tensor:
    """Scaled to unit length along the last axis."""
    return x / torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min(NORM_FLOOR)


def kappa_of_cosines(kappa: Kappa, t: Tensor) -> Tensor:
    """It may overwrite ``t``."""
    if isinstance(kappa, Exp):
        return t.sub_(1).mul_(LOG2_E / kappa.sigma**2).exp2_()
    # A kappa with a cusp at 1 would turn the rounding in <x, x> into its square root.
    t = t.mul_(1 + 8 * torch.finfo(t.dtype).eps).clamp_(-1, 1)
    return kappa(t, torch)


def kappa_of_products(kappa: Kappa, left: Tensor, right: Tensor) -> Tensor:
    """``[..., a, b]`` from unit vectors ``[..., a, k]`` and ``[..., b, k]``, batched or not."""
    if not isinstance(kappa, Exp):
        return kappa_of_cosines(kappa, left @ right.mT)
    scale = LOG2_E / kappa.sigma**2
    product = torch.addmm if left.ndim == 2 else torch.baddbmm
    return product(left.new_full((), -scale), left, right.mT, alpha=scale).exp2_()
