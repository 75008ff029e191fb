"""Kernel ridge regression. Reading a spec imports this module, so torch is loaded late."""

from functools import partial
from typing import TYPE_CHECKING

import nstar
from nstar.spec.conv_kernels import ConvKernel
from nstar.spec.image_kernels import ImageKernel
from nstar.spec.kernels import Kernel

if TYPE_CHECKING:
    from nstar_workers.kernels.regression import KernelRegression


@nstar.model("kernel")
def kernel(spec: Kernel, d: int) -> "KernelRegression":
    from nstar_workers.kernels import averaged, regression

    return regression.KernelRegression(partial(averaged.build, spec, d))


@nstar.model("conv_kernel")
def conv_kernel(spec: ConvKernel, d: int) -> "KernelRegression":
    from nstar_workers.kernels import convolutional, regression

    return regression.KernelRegression(partial(convolutional.build, spec, d))


@nstar.model("image_kernel")
def image_kernel(spec: ImageKernel, d: int) -> "KernelRegression":
    from nstar_workers.kernels import image, regression

    return regression.KernelRegression(partial(image.ImageLayers, spec, d))
