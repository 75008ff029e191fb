"""What the tests of kernels share: reference values, and short ways to name and run a kernel."""

import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
from pydantic import TypeAdapter

from nstar.spec.groups import AnyGroup
from nstar.spec.kappas import AnyKappa
from nstar.spec.plugins import AnyModel, AnyTask
from nstar.spec.recipe import Recipe
from nstar.spec.ridge import RidgeTraining
from nstar_workers.definitions import Definition

REFERENCE = json.loads(
    (Path(__file__).parents[1] / "data" / "kernel_reference_values.json").read_text()
)
KAPPAS = {
    "arccos0": {"kind": "arccos0"},
    "arccos1": {"kind": "arccos1"},
    "ntk_1": {"kind": "ntk", "depth": 1},
    "rf_2": {"kind": "arccos1", "depth": 2},
    "ntk_2": {"kind": "ntk", "depth": 2},
    "exp_sigma0.6": {"kind": "exp", "sigma": 0.6},
    "laplace_c1": {"kind": "laplace", "sigma": 1},
    "exp": {"kind": "exp", "sigma": 0.6},
    "poly2": {"kind": "polynomial", "degree": 2},
    "poly3": {"kind": "polynomial", "degree": 3},
    "offset": {"kind": "polynomial", "degree": 3, "offset": 0.5},
    "lin": {"kind": "linear"},
}
_GROUP, _KAPPA, _MODEL, _TASK = map(TypeAdapter, (AnyGroup, AnyKappa, AnyModel, AnyTask))


def numbers(texts):
    return np.array([float(Fraction(text)) for text in texts])


def group(kind, **fields):
    return _GROUP.validate_python({"kind": kind, **fields})


def kappa(name):
    return _KAPPA.validate_python(KAPPAS[name])


def model(kind, **fields):
    return _MODEL.validate_python({"kind": kind, **fields})


def task(kind, **fields):
    return _TASK.validate_python({"kind": kind, **fields})


def recipe(task, model, d, *, test_samples=50, **training):
    return Recipe(
        task=task,
        model=model,
        training=RidgeTraining(**training),
        d=d,
        root_seed=0,
        test_samples=test_samples,
        device="cpu",
        engine="cholesky",
    )


def build_kernel(model, d, like):
    return Definition(model, d)(like=like)


def gram(model, x, y=None, *, dtype=torch.float64, device="cpu"):
    """The model's kernel between the rows of x and those of y."""
    x, y = (
        torch.tensor(np.array(z), dtype=dtype, device=device) for z in (x, x if y is None else y)
    )
    assert not list(model.problems(x.shape[1]))
    kernel = build_kernel(model, x.shape[1], x)
    return kernel.pairs(kernel.embed(x), kernel.embed(y)).cpu().numpy()
