"""Training by gradient descent."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Discriminator, Field, Tag

from nstar.spec.base import Training
from nstar.spec.fields import (
    CountOfD,
    FollowsD,
    NonNegative,
    NonNegativeOfD,
    PositiveOfD,
    one_or_list,
)

LearningRates = Annotated[
    Annotated[PositiveOfD, Tag("<one>")]
    | Annotated[tuple[PositiveOfD, ...], Field(min_length=1, max_length=64), Tag("<list>")],
    Discriminator(one_or_list),
]


class GradientTraining(Training):
    """Minibatch descent on half the squared error."""

    gradient_trained: ClassVar[bool] = True

    optimizer: Literal["adam", "sgd"] = "adam"
    """As in torch, with its default betas and epsilon for Adam."""
    lr: LearningRates = 0.01
    """The learning rate, or candidates that are chosen like restarts."""
    momentum: Annotated[NonNegative, Field(lt=1), FollowsD()] = 0.0
    """For `sgd`."""
    schedule: Literal["constant", "cosine", "linear"] = "cosine"
    """How the learning rate falls over the steps. `cosine` and `linear` end at 0."""
    steps: CountOfD = 2000
    """Optimiser steps."""
    batch_size: CountOfD = 64
    """Batches are always full and run on across epochs. A smaller n is one batch."""
    restarts: CountOfD = 1
    """Initialisations to train. The lowest training objective is kept."""
    clip_norm: PositiveOfD | None = None
    """Scale the gradient down to this 2-norm when it is longer."""
    weight_decay: NonNegativeOfD = 0.0
    """Added to the gradient after clipping, as in torch's Adam and SGD."""
    output_bound: PositiveOfD | None = None
    """Clip the model's output to plus or minus this, in training and in testing."""
    loss_bound: PositiveOfD | None = None
    """Cap each squared error at the square of this."""
    penalty: NonNegativeOfD = 0.0
    """The weight of the P-norm in the objective."""
    stop_loss: PositiveOfD | None = None
    """Stop a net at the first checkpoint where its running loss is at most this."""
    engine: Literal["auto", "fused", "batched", "triton", "module"] = "auto"
    """`auto` takes the fastest engine that can train the model on the worker's device."""

    @property
    def rates(self) -> tuple[float, ...]:
        return self.lr if isinstance(self.lr, tuple) else (self.lr,)

    @property
    def candidates(self) -> int:
        """How many nets one trial trains."""
        return self.restarts * len(self.rates)

    def at(self, d: int) -> Self:
        # The order of candidate rates means nothing, so it must not change a trial's key.
        resolved = super().at(d)
        rates = tuple(sorted(set(resolved.rates)))
        return resolved.model_copy(update={"lr": rates if len(rates) > 1 else rates[0]})

    def doubled(self) -> Self:
        return self.model_copy(update={"steps": 2 * self.steps, "restarts": 2 * self.restarts})
