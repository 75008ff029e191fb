"""Equivariance of training (Lemmas 5.3 and 5.6 of Wang and Wu), with its negative controls."""

from copy import deepcopy
from typing import Literal

import numpy as np
import torch

from nstar.spec.networks import Fcn
from nstar_papers.wang_wu.architectures import local_architecture
from nstar_papers.wang_wu.checks import Check, generator, random_net
from nstar_papers.wang_wu.net import ExplicitNet
from nstar_workers.tasks.separation import unscaled_target
from nstar_workers.tasks.source import Floats

Optimizer = Literal["sgd", "adam"]

STEPS = 50
"""Few, because long training amplifies rounding until it is as large as a real difference."""
SAMPLES = 128
BATCH = 32


def training_gap(
    net: ExplicitNet, twin: ExplicitNet, transform: Floats, *, optimizer: Optimizer, seed: int = 0
) -> float:
    """Train ``net`` on x and ``twin`` on ``transform @ x``; how far apart are their predictions?

    Both see the same labels in the same order. The gap is the largest on fresh inputs.
    """
    x, fresh = np.random.default_rng(seed).standard_normal((2, SAMPLES, net.architecture.d))
    y = unscaled_target(x) / 4
    plain = _trained_predictions(net, x, y, fresh, optimizer)
    moved = _trained_predictions(twin, x @ transform.T, y, fresh @ transform.T, optimizer)
    return float(np.abs(plain - moved).max())


def _trained_predictions(
    net: ExplicitNet, x: Floats, y: Floats, fresh: Floats, optimizer: Optimizer
) -> Floats:
    module = deepcopy(net)
    stepper = (
        torch.optim.Adam(module.parameters(), lr=0.003)
        if optimizer == "adam"
        else torch.optim.SGD(module.parameters(), lr=0.01, momentum=0.9)
    )
    inputs, labels = torch.tensor(x).split(BATCH), torch.tensor(y).split(BATCH)
    for step in range(STEPS):
        batch = step % len(inputs)
        stepper.zero_grad()
        (torch.nn.functional.mse_loss(module(inputs[batch]), labels[batch]) / 2).backward()
        stepper.step()
    return module.predict(fresh)


def check_equivariance(d: int = 16, *, seed: int = 0) -> list[Check]:
    """Whether a net and its twin, moved along with the inputs, still agree after training.

    Every pair of nets agrees before training, so that any gap is the work of training.
    """
    rng = generator(d, seed)
    swapped = rng.permutation(d // 2) < d // 4
    order = np.arange(d).reshape(-1, 2)
    order[swapped] = order[swapped, ::-1]
    swaps, rotation = np.eye(d)[order.ravel()], np.linalg.qr(rng.standard_normal((d, d))).Q

    lcn, cnn = (random_net(local_architecture(kind, d, channels=8), rng) for kind in ("lcn", "cnn"))
    fcn = random_net(Fcn(kind="fcn", widths=(16, 8)).architecture(d), rng)
    swapped_lcn, rotated_fcn = deepcopy(lcn), deepcopy(fcn)
    with torch.no_grad():
        places = torch.tensor(swapped)
        swapped_lcn.weights[0][places] = lcn.weights[0][places].flip(-1)
        rotated_fcn.weights[0][:] = fcn.weights[0] @ torch.tensor(rotation.T)
        # A shared filter cannot follow swaps at some positions only, unless its taps are equal.
        cnn.weights[0][..., 1] = cnn.weights[0][..., 0]

    cases: list[tuple[str, str, ExplicitNet, ExplicitNet, Floats, Optimizer, bool]] = [
        ("Lemma 5.3", "an LCN, swapped neighbours", lcn, swapped_lcn, swaps, "sgd", True),
        ("Lemma 5.3", "an LCN, swapped neighbours", lcn, swapped_lcn, swaps, "adam", True),
        ("Lemma 5.6", "an FCN, rotated inputs", fcn, rotated_fcn, rotation, "sgd", True),
        ("Control", "an FCN, rotated inputs", fcn, rotated_fcn, rotation, "adam", False),
        ("Control", "a CNN, swapped neighbours", cnn, cnn, swaps, "sgd", False),
        ("Control", "a CNN, swapped neighbours", cnn, cnn, swaps, "adam", False),
    ]
    return [
        Check.of_difference(
            source,
            f"{what}, {optimizer}: predictions {'agree' if agree else 'differ'}",
            training_gap(net, twin, transform, optimizer=optimizer, seed=seed),
            zero=agree,
        )
        for source, what, net, twin, transform, optimizer, agree in cases
    ]
