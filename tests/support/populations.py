"""Small architectures, and random populations of them with data to learn from."""

from dataclasses import dataclass, replace

import numpy as np

from nstar.architecture import Architecture
from nstar.spec.networks import Cnn, Fcn, Lcn
from nstar.spec.training import GradientTraining
from nstar_workers.engines.interface import Population
from nstar_workers.tasks.source import Samples

ROOT_SEED = 5


def local(kind, d, **fields):
    return {"cnn": Cnn, "lcn": Lcn}[kind](kind=kind, **fields).at(d).architecture(d)


def dense(d, **fields):
    return Fcn(kind="fcn", **fields).at(d).architecture(d)


EVERY_ACTIVATION = ("relu2", "identity", "relu", "square")
STRIDED = {
    "cnn": local("cnn", 16, channels=(4, 2, 3, 4), activations=EVERY_ACTIVATION),
    "lcn": local("lcn", 16, channels=(2, 3, 4, 2), activations=EVERY_ACTIVATION[::-1]),
    "fcn": dense(7, widths=(9, 5, 6, 3), activations=EVERY_ACTIVATION),
    "cnn-filter-3-shallow": local("cnn", 45, filter=3, depth=2, channels=(5, 3)),
    "lcn-filter-5-one-layer": local("lcn", 15, filter=5, depth=1, channels=1, activations="relu2"),
    "cnn-wide": local("cnn", 16, filter=4, channels=(19, 11), activations=("square", "relu")),
    "fcn-wide": dense(70, widths=(37,), activations="square"),
}
SLIDING = {
    f"{kind}-{downsample}": local(
        kind, 18, filter=3, depth=2, channels=(3, 2), activations=pair, downsample=downsample
    )
    for kind, pair in (("cnn", ("relu", "square")), ("lcn", ("relu2", "identity")))
    for downsample in ("none", "average", "max")
}
ARCHITECTURES = STRIDED | SLIDING


def random_params(architecture, nets, rng):
    """Scaled so that outputs and gradients are of order 1."""
    params = rng.standard_normal((nets, architecture.parameter_count))
    for layer, (weights, biases) in zip(architecture.layers, architecture.slices, strict=True):
        params[:, weights] *= 0.8 / layer.fan_in**0.5
        params[:, biases] = 0.2 + 0.2 * params[:, biases]
    params[:, architecture.readout] /= params[:, architecture.readout].shape[1] ** 0.5
    return params.astype(np.float32)


@dataclass(frozen=True)
class Case:
    architecture: Architecture
    training: GradientTraining
    population: Population
    data: list[Samples]

    def train(self, engine, checkpoints=None, *, start=0):
        return engine.train(
            self.architecture,
            self.training,
            self.population,
            self.data,
            root_seed=ROOT_SEED,
            start=start,
            checkpoints=checkpoints or (self.training.steps,),
        )

    def take(self, rows):
        return replace(self, population=self.population.take(np.array(rows, dtype=np.intp)))

    def with_training(self, **changes):
        return replace(self, training=self.training.model_copy(update=changes))


def case(architecture, *, n=(21, 21), lr=0.01, dataset=None, **training):
    """One net for each entry of ``n``. Each has a data set of its own, unless told otherwise."""
    rng = np.random.default_rng(0)
    n = np.array(n, dtype=np.intp)
    dataset = np.array(range(len(n)) if dataset is None else dataset, dtype=np.intp)
    data = []
    for index in range(dataset.max() + 1):
        x = rng.standard_normal((n[dataset == index].max(), architecture.d), dtype=np.float32)
        data.append(Samples(x, x[:, 0] * x[:, -1] + x[:, 1] / 2))
    population = Population.start(
        random_params(architecture, len(n), rng),
        lr=np.broadcast_to(lr, len(n)).astype(np.float32),
        dataset=dataset,
        n=n,
    )
    settings = GradientTraining(**{"steps": 4, "batch_size": 8} | training)
    return Case(architecture, settings, population, data)
