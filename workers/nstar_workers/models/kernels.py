"""Kernel ridge regression."""

from collections.abc import Callable

import nstar
from nstar.spec.conv_kernels import ConvKernel
from nstar.spec.image_kernels import ImageKernel
from nstar.spec.kernels import Kernel
from nstar.trials import Job, TrialRecord


@nstar.model("kernel")
def kernel(spec: Kernel) -> Callable[[Job], list[TrialRecord]]:
    from nstar_workers.kernels.learner import run

    return run


@nstar.model("conv_kernel")
def conv_kernel(spec: ConvKernel) -> Callable[[Job], list[TrialRecord]]:
    from nstar_workers.kernels.learner import run

    return run


@nstar.model("image_kernel")
def image_kernel(spec: ImageKernel) -> Callable[[Job], list[TrialRecord]]:
    from nstar_workers.kernels.learner import run

    return run
