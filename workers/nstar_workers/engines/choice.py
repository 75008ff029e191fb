"""Which engine trains a recipe."""

from functools import cache
from pkgutil import resolve_name

from nstar.spec.base import Device
from nstar.trials import Recipe
from nstar_workers.engines.interface import Engine

ENGINES = {
    "fused": "nstar_workers.engines.fused:FusedEngine",
    "batched": "nstar_workers.engines.batched:BatchedEngine",
}


@cache
def engine(name: str, device: Device) -> Engine:
    return resolve_name(ENGINES[name])(device=device)


def fastest_on_gpu(recipe: Recipe) -> str:
    return "batched"
