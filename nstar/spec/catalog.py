"""Every kind of task, model and training that a spec can name."""

from typing import Annotated, get_args

from pydantic import Field

from nstar.spec.base import Training
from nstar.spec.conv_kernels import ConvKernel
from nstar.spec.fields import Section
from nstar.spec.image_kernels import ImageKernel
from nstar.spec.kernel_tasks import Images, Interaction, Invariant, Local
from nstar.spec.kernels import Kernel
from nstar.spec.linear import Linear
from nstar.spec.networks import Cnn, Fcn, Lcn
from nstar.spec.plugins import OrPlugin
from nstar.spec.ridge import RidgeTraining
from nstar.spec.table import TableTask
from nstar.spec.tasks import Separation, Sparse
from nstar.spec.training import GradientTraining

BuiltInTask = Separation | Sparse | Invariant | Local | Interaction | Images | TableTask
BuiltInModel = Cnn | Lcn | Fcn | Linear | Kernel | ConvKernel | ImageKernel

AnyTask = Annotated[BuiltInTask, Field(discriminator="kind"), OrPlugin("task")]
AnyModel = Annotated[BuiltInModel, Field(discriminator="kind"), OrPlugin("model")]
AnyTraining = GradientTraining | RidgeTraining | Training


def by_kind(union: object) -> dict[str, type[Section]]:
    return {get_args(c.model_fields["kind"].annotation)[0]: c for c in get_args(union)}
