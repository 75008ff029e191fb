"""The networks that engines are timed on, each with its data and first parameters."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from nstar.architecture import Architecture
from nstar.spec.base import Device
from nstar.spec.networks import Cnn, Fcn, Lcn, NetworkSpec
from nstar.spec.tasks import Separation
from nstar.spec.training import GradientTraining
from nstar_workers.engines.interface import ModelBatch, TrainSpec
from nstar_workers.losses.mse import mse
from nstar_workers.models._initialisation import initialise
from nstar_workers.models._network import Network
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
    batch: ModelBatch

    @property
    def training(self) -> GradientTraining:
        return self.batch.spec.training

    def with_steps(self, steps: int) -> "Workload":
        spec = replace(self.batch.spec, training=self.training.model_copy(update={"steps": steps}))
        return replace(self, batch=replace(self.batch, spec=spec))

    @property
    def multiply_adds(self) -> int:
        """In one net's step: the outputs, and the gradients of weights and of hidden units."""
        first = self.architecture.layers[0]
        to_inputs = first.windows * first.channels * first.fan_in
        batch = min(self.training.batch_size, len(self.batch.data[0].x))
        return batch * (3 * self.architecture.multiply_adds - to_inputs)

    def samples(self, net: int) -> Samples:
        return self.batch.data[self.batch.dataset[net]]

    def error(self, net: int, predicted: Floats) -> float:
        """The mean squared error on the net's training set."""
        return float(np.mean(np.square(predicted - self.samples(net).y, dtype=np.float64)))


def _recipe(kind: str, d: int, steps: int) -> tuple[NetworkSpec, GradientTraining]:
    """The CNN and LCN of Theorem 5.2, and the FCN of ``examples/separation.yaml``."""
    if kind == "fcn":
        sgd = GradientTraining(
            optimizer="sgd", momentum=0.9, clip_norm=1, weight_decay=1e-3, lr=0.02, steps=steps
        )
        return Fcn(kind="fcn", widths=(2 * d, 8), activations="square"), sgd
    adam = GradientTraining(lr=min(0.06 / d**0.5, 0.01), steps=steps)
    return (Cnn if kind == "cnn" else Lcn).model_validate({"kind": kind, **_THEOREM}), adam


def workload(
    kind: str, d: int, *, n: int, steps: int, seeds: int, restarts: int, device: Device
) -> Workload:
    model, training = _recipe(kind, d, steps)
    model, task = model.at(d), Separation(kind="separation", noise=0.1)
    architecture = model.architecture(d)
    data = [
        separation.separation(task, d=d, root_seed=ROOT_SEED, seed=s).train(n) for s in range(seeds)
    ]
    params = [
        initialise(model, architecture, x, restarts, stream(ROOT_SEED, Purpose.INIT, d, seed))
        for seed, (x, _) in enumerate(data)
    ]
    spec = TrainSpec(
        build=partial(Network, architecture),
        loss=mse,
        training=training,
        probe=Samples(*(part[: training.batch_size] for part in data[0])),
        root_seed=ROOT_SEED,
        device=device,
    )
    own = np.arange(seeds).repeat(restarts)
    batch = ModelBatch(
        spec=spec,
        data=data,
        dataset=own,
        n=np.full(len(own), n),
        lr=np.full(len(own), training.rates[0]),
        trial_seed=own,
        module_seed=own,
        params=np.concatenate(params),
    )
    return Workload(architecture=architecture, batch=batch)
