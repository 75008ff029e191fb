"""The networks that engines are timed on, each with its data and first parameters."""

from dataclasses import dataclass

import numpy as np

from nstar.architecture import Architecture
from nstar.spec.networks import Cnn, Fcn, Lcn, Network
from nstar.spec.tasks import Separation
from nstar.spec.training import GradientTraining
from nstar_workers.engines.interface import Population
from nstar_workers.models._initialisation import initialise
from nstar_workers.streams import Purpose, stream
from nstar_workers.tasks import separation
from nstar_workers.tasks.source import Floats, Samples

ROOT_SEED = 0
KINDS = ("cnn", "lcn", "fcn")
_THEOREM = {
    "channels": {"first": 4, "middle": 2, "last": 4},
    "activations": {"first": "relu2", "middle": "relu", "last": "relu2"},
    "init": "pooling",
}


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One cell of the separation task: some seeds, each with some restarts."""

    architecture: Architecture
    training: GradientTraining
    population: Population
    data: list[Samples]

    @property
    def multiply_adds(self) -> int:
        """In one net's step: the outputs, and the gradients of weights and of hidden units."""
        first = self.architecture.layers[0]
        to_inputs = first.windows * first.channels * first.fan_in
        batch = min(self.training.batch_size, len(self.data[0].x))
        return batch * (3 * self.architecture.multiply_adds - to_inputs)

    def samples(self, net: int) -> Samples:
        return self.data[self.population.dataset[net]]

    def error(self, net: int, predicted: Floats) -> float:
        """The mean squared error on the net's training set."""
        return float(np.mean(np.square(predicted - self.samples(net).y, dtype=np.float64)))


def _recipe(kind: str, d: int, steps: int) -> tuple[Network, GradientTraining]:
    """The CNN and LCN of Theorem 5.2, and the FCN of ``examples/separation.yaml``."""
    if kind == "fcn":
        sgd = GradientTraining(
            optimizer="sgd", momentum=0.9, clip_norm=1, weight_decay=1e-3, lr=0.02, steps=steps
        )
        return Fcn(kind="fcn", widths=(2 * d, 8), activations="square"), sgd
    adam = GradientTraining(lr=min(0.06 / d**0.5, 0.01), steps=steps)
    return (Cnn if kind == "cnn" else Lcn).model_validate({"kind": kind, **_THEOREM}), adam


def workload(kind: str, d: int, *, n: int, steps: int, seeds: int, restarts: int) -> Workload:
    model, training = _recipe(kind, d, steps)
    model, task = model.at(d), Separation(kind="separation", noise=0.1)
    architecture = model.architecture(d)
    data = [
        separation.source(task, d=d, root_seed=ROOT_SEED, seed=s).train(n) for s in range(seeds)
    ]
    params = [
        initialise(model, architecture, x, restarts, stream(ROOT_SEED, Purpose.INIT, d, seed))
        for seed, (x, _) in enumerate(data)
    ]
    population = Population.start(
        np.concatenate(params),
        lr=np.full(seeds * restarts, training.rates[0]),
        dataset=np.arange(seeds).repeat(restarts),
        n=np.full(seeds * restarts, n),
    )
    return Workload(architecture=architecture, training=training, population=population, data=data)
