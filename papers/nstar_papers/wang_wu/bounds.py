"""Upper bounds from a net's norm, after Wang and Wu.

``norm`` is the operator norm of eq. (47), or anything above it, such as a strided net's P-norm.
``input_norms`` are the 2-norms of the training inputs. The work is done in logarithms, since the
bounds grow as a power of the norm that doubles with every squaring layer.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nstar.architecture import Architecture
from nstar.errors import InputError


@dataclass(frozen=True, kw_only=True)
class RiskShape:
    """The terms of Proposition B.14 with its unknown constant set to 1: a shape, and no bound."""

    truncation: float
    penalty: float
    capacity: float
    confidence: float

    @property
    def total(self) -> float:
        return self.truncation + self.penalty + self.capacity + self.confidence


def log_lipschitz(
    architecture: Architecture, *, norm: float, input_norms: ArrayLike
) -> NDArray[np.float64]:
    """Lemma C.1: at each input, the log of how fast the output can change with the parameters."""
    lengths = np.atleast_1d(np.asarray(input_norms, dtype=np.float64))
    if not 0 < norm < math.inf:
        raise InputError(f"norm must be above 0 and finite, not {norm}")
    if not lengths.size or not np.all(np.isfinite(lengths) & (lengths >= 0)):
        raise InputError("input_norms must be one or more finite numbers, none below 0")
    log_reach = np.log1p(lengths)  # of 1 + the longest that the state can be
    total = log_reach + len(architecture.layers) * math.log1p(norm)
    for layer in architecture.layers:
        log_affine = math.log(norm) + log_reach
        squares = layer.activation in ("square", "relu2")
        total = total + np.logaddexp(0, math.log(2) + log_affine if squares else 0)
        log_reach = np.logaddexp(0, 2 * log_affine if squares else log_affine)
    return total


def log_covering_number(
    architecture: Architecture, *, norm: float, input_norms: ArrayLike, radius: float
) -> float:
    """Theorems C.2 and C.4: at most how many balls of ``radius``, in logs, cover nets of that norm.

    The distance between two nets is their root-mean-square difference on the inputs.
    """
    if not 0 < radius < math.inf:
        raise InputError(f"radius must be above 0 and finite, not {radius}")
    excess = _log_diameter(architecture, norm, input_norms) - math.log(radius)
    return architecture.parameter_count * (math.log(3) + excess) if excess >= 0 else 0.0


def excess_risk_shape(
    architecture: Architecture,
    *,
    norm: float,
    input_norms: ArrayLike,
    n: int,
    noise: float,
    output_bound: float = 10.0,
    delta: float = 0.05,
) -> RiskShape:
    """Proposition B.14 for a target that the net can express, failing with probability 2 delta.

    The loss bound and the penalty are those of Remark B.15. A trained net's ``norm`` stands in for
    both that of the best approximation and the bound on the estimator's.
    """
    if not 2 <= n < 1e100:
        raise InputError(f"n must be 2 or more, and below 1e100, not {n}")
    if not (0 <= noise < 1e100 and 0 < output_bound < 1e100):
        raise InputError("noise must be 0 or more and output_bound above 0, both below 1e100")
    if not 0 < delta < 0.5:
        raise InputError(f"delta must be above 0 and below 0.5, not {delta}")
    loss_bound = 2 * output_bound + noise * math.sqrt(math.log(n))
    log_size = math.log(loss_bound) + _log_diameter(architecture, norm, input_norms)
    entropy = architecture.parameter_count * float(np.logaddexp(log_size, math.log(3)))
    return RiskShape(
        truncation=noise * loss_bound / math.log(n) / math.sqrt(n),
        penalty=norm / math.sqrt(n),
        capacity=loss_bound**2 * math.sqrt(entropy / n),
        confidence=loss_bound**2 * math.sqrt(math.log(4 / delta) / n),
    )


def _log_diameter(architecture: Architecture, norm: float, input_norms: ArrayLike) -> float:
    """The log of the paper's gamma: the norm times the root-mean-square Lipschitz constant."""
    logs = log_lipschitz(architecture, norm=norm, input_norms=input_norms).ravel()
    return math.log(norm) + float(np.logaddexp.reduce(2 * logs) - math.log(len(logs))) / 2
