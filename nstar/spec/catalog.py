"""Every kind of task, model and training that a spec can name."""

from typing import Annotated

from pydantic import Field

from nstar.spec.base import Training
from nstar.spec.linear import Linear
from nstar.spec.networks import Cnn, Fcn, Lcn
from nstar.spec.table import TableTask
from nstar.spec.tasks import Separation, Sparse
from nstar.spec.training import GradientTraining

AnyTask = Annotated[Separation | Sparse | TableTask, Field(discriminator="kind")]
AnyModel = Annotated[Cnn | Lcn | Fcn | Linear, Field(discriminator="kind")]
AnyTraining = GradientTraining | Training
