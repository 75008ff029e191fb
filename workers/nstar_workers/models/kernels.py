"""Kernel ridge regression."""

from types import SimpleNamespace

import nstar
from nstar.spec.conv_kernels import ConvKernel
from nstar.spec.image_kernels import ImageKernel
from nstar.spec.kernels import Kernel


@nstar.model("kernel")
def kernel(spec: Kernel) -> SimpleNamespace:
    from nstar_workers.kernels.learner import run

    return SimpleNamespace(curve=run)


@nstar.model("conv_kernel")
def conv_kernel(spec: ConvKernel) -> SimpleNamespace:
    from nstar_workers.kernels.learner import run

    return SimpleNamespace(curve=run)


@nstar.model("image_kernel")
def image_kernel(spec: ImageKernel) -> SimpleNamespace:
    from nstar_workers.kernels.learner import run

    return SimpleNamespace(curve=run)
