"""Every kind of task, model and training that a spec can name."""

from typing import Annotated

from pydantic import Field

from nstar.spec.base import Training
from nstar.spec.networks import Cnn, Fcn, Lcn
from nstar.spec.tasks import Separation
from nstar.spec.training import GradientTraining

AnyTask = Annotated[Separation, Field(discriminator="kind")]
AnyModel = Annotated[Cnn | Lcn | Fcn, Field(discriminator="kind")]
AnyTraining = GradientTraining | Training
