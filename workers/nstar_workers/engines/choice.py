"""Which engine trains a recipe."""

import logging
from functools import cache
from pkgutil import resolve_name

from nstar.spec.base import Device
from nstar.spec.networks import Network
from nstar.trials import Recipe
from nstar_workers.engines.interface import Engine

ENGINES = {
    "fused": "nstar_workers.engines.fused:FusedEngine",
    "batched": "nstar_workers.engines.batched:BatchedEngine",
    "triton": "nstar_workers.engines.triton:TritonEngine",
}
WIDEST_TRITON_FILTER = 64 * 64
"""Weights in one window of a layer. Wider products are left to cuBLAS."""
DEEPEST_TRITON_NET = 24
"""The kernel unrolls its layers, and a deeper one would take minutes to compile."""

log = logging.getLogger(__name__)


@cache
def engine(name: str, device: Device) -> Engine:
    return resolve_name(ENGINES[name])(device=device)


def fastest_on_gpu(recipe: Recipe) -> str:
    """``triton`` for a narrow net, if its kernel passes a check on this device, or ``batched``."""
    from nstar_workers.engines.self_check import check_against

    assert isinstance(recipe.model, Network)
    net = recipe.model.architecture(recipe.d)
    widest = max(layer.channels * layer.fan_in for layer in net.layers)
    if not net.strided or widest > WIDEST_TRITON_FILTER or len(net.layers) > DEEPEST_TRITON_NET:
        return "batched"
    try:
        check_against(engine("triton", recipe.device), engine("batched", recipe.device), recipe)
    except Exception as error:  # no Triton, no C compiler for its launcher, or wrong numbers
        log.warning("Using the batched engine, since the Triton kernel failed its check: %r", error)
        return "batched"
    return "triton"
