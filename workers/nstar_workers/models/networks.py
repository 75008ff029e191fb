"""The networks of Wang and Wu."""

from typing import TYPE_CHECKING

import nstar
from nstar.spec.networks import Cnn, Fcn, Lcn, NetworkSpec

if TYPE_CHECKING:
    from torch import nn


def _network(d: int, spec: NetworkSpec) -> "nn.Module":
    from nstar_workers.models._network import Network

    return Network(spec.architecture(d), spec)


@nstar.model("cnn")
def cnn(d: int, spec: Cnn) -> "nn.Module":
    return _network(d, spec)


@nstar.model("lcn")
def lcn(d: int, spec: Lcn) -> "nn.Module":
    return _network(d, spec)


@nstar.model("fcn")
def fcn(d: int, spec: Fcn) -> "nn.Module":
    return _network(d, spec)
