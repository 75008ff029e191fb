"""Modules whose Python does something that ``vmap`` cannot see, and some that only look so.

Each maps 4 inputs to 1. Most behave plainly at first, so that a few steps show no difference.
"""

import functools
import itertools
import math
import os
import random
import types

import numpy as np
import torch
from torch import nn

import nstar

CASES = {}
LATE = 40
"""More calls than the inspection makes."""
CALLS = 0
LOG = []
RNG = np.random.default_rng(0)


def case(definition):
    CASES[definition.__name__] = definition
    return definition


@nstar.model("case")
def build(name: str) -> nn.Module:
    return CASES[name]()


@nstar.task("two")
def two(n, d, rng):
    x = rng.standard_normal((n, d))
    return x, 2 * x[:, 0] + x[:, 1]


class Line(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        with torch.no_grad():
            self.weight *= 0.01

    def forward(self, x):
        return super().forward(x) * (1.0 if self.count() < LATE else 0.5)

    def count(self):
        return 0


@case
class Attribute(Line):
    calls = 0

    def count(self):
        self.calls += self.training
        return self.calls


@case
class ClassAttribute(Line):
    calls = 0

    def count(self):
        type(self).calls += 1
        return self.calls


@case
class Global(Line):
    def count(self):
        global CALLS
        CALLS += 1
        return CALLS


@case
class GlobalList(Line):
    def count(self):
        LOG.append(None)
        return len(LOG)


@case
class MutableDefault(Line):
    def count(self, seen=[]):  # noqa: B006
        seen.append(None)
        return len(seen)


@case
class Environment(Line):
    def count(self):
        os.environ["CALLS"] = os.environ.get("CALLS", "") + "."
        return len(os.environ["CALLS"])


@functools.cache
def tally():
    return []


@case
class Cached(Line):
    def count(self):
        tally().append(None)
        return len(tally())


def counting(count):
    module = Line()
    module.count = count
    return module


@case
def closure():
    calls = 0

    def count():
        nonlocal calls
        calls += 1
        return calls

    return counting(count)


@case
def iterator():
    return counting(itertools.count().__next__)


@case
def generator():
    return counting((i for i in range(10**6)).__next__)


@case
def array():
    calls = np.zeros(1)
    return counting(lambda: np.add(calls, 1, out=calls)[0])


@case
def plain_tensor():
    calls = torch.zeros(())
    return counting(lambda: calls.add_(1).item())


@case
def python_random():
    return counting(lambda: LATE * (random.random() < 0.1))


@case
def numpy_random():
    return counting(lambda: LATE * (np.random.rand() < 0.1))  # noqa: NPY002


@case
def torch_random():
    return counting(lambda: LATE * (torch.rand(()).item() < 0.1))


@case
def own_generator():
    own = torch.Generator().manual_seed(3)
    return counting(lambda: LATE * (torch.rand((), generator=own).item() < 0.1))


@case
def built_from_a_global_generator():
    module = Line()
    module.bias.data.fill_(RNG.normal())
    return module


@case
class MaxNorm(Line):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.4)
        return super().forward(x)


@case
class DataInPlace(Line):
    def forward(self, x):
        self.weight.data.clamp_(-0.3, 0.3)
        return super().forward(x)


@case
class Alias(Line):
    def __init__(self):
        super().__init__()
        self.same = [self.weight]

    def forward(self, x):
        return super().forward(x) - (self.same[0].detach().norm() - 0.3).relu() * x[:, 2:3]


@case
class HookInForward(Line):
    def forward(self, x):
        out = super().forward(x)
        if out.requires_grad:
            out.register_hook(lambda g: g * (self.weight.norm() < 0.3))
        return out


@case
def parameter_hook():
    module = Line()
    module.weight.register_hook(lambda g: g * (module.weight.detach() < 0.3))
    return module


@case
def hook_after_accumulation():
    module = Line()
    module.weight.register_post_accumulate_grad_hook(lambda p: p.grad.mul_(p < 0.3) is None or None)
    return module


@case
def backward_hook():
    module = Line()
    module.register_full_backward_pre_hook(lambda own, g: (g[0] * (own.weight.norm() < 0.3),))
    return nn.Sequential(nn.Linear(4, 4), module)


@case
def hook_on_all_modules():
    calls = itertools.count()
    nn.modules.module.register_module_forward_hook(lambda *a: a[2] * (1 + (next(calls) > LATE)))
    return Line()


class Fading(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        LOG.append(None)
        return gradient * (len(LOG) < LATE)


@case
class StateInBackward(Line):
    def forward(self, x):
        return Fading.apply(super().forward(x))


@case
class Unfreezing(Attribute):
    def __init__(self):
        super().__init__()
        self.weight.requires_grad_(False)

    def forward(self, x):
        self.weight.requires_grad_(self.calls >= LATE)
        return super().forward(x)


@case
class RebindsBuffer(Line):
    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.tensor(0.3))

    def forward(self, x):
        self.peak = torch.maximum(self.peak, self.weight.detach().norm())
        return super().forward(x) * 0.3 / self.peak


@case
class FirstBatch(Line):
    @functools.cached_property
    def centre(self):
        return []

    def forward(self, x):
        if not self.centre:
            self.centre.append(x.mean(0))
        return super().forward(x - self.centre[0])


@case
class Branching(Line):
    def count(self):
        return LATE * bool(self.weight.norm() > 0.3)


@case
def legacy_spectral_norm():
    return nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 3)), nn.Linear(3, 1))


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self):
        return torch.where(self.calls.add_(1) < LATE, 1.0, 0.5)


TALLY = Tally()


@case
class GlobalLayer(Line):
    def forward(self, x):
        return super().forward(x) * TALLY()


@case
class UnregisteredLayer(Line):
    def __init__(self):
        super().__init__()
        self.layers = [Tally()]

    def forward(self, x):
        return super().forward(x) * self.layers[0]()


@functools.lru_cache
def history():
    return []


@case
class CachedWhenBuilt(Line):
    def __init__(self):
        super().__init__()
        history()

    def count(self):
        history().append(None)
        return len(history())


@case
class GlobalByName(Line):
    def count(self):
        globals()["LOG"].append(None)
        return len(globals()["LOG"])


@case
def python_module():
    settings = types.ModuleType("settings")
    settings.log = []
    return counting(lambda: settings.log.append(None) or len(settings.log))


class Settings(dict):
    def __init__(self):
        self.log = []


@case
def attribute_of_a_dict():
    settings = Settings()
    return counting(lambda: settings.log.append(None) or len(settings.log))


@case
def installed_library():
    library = {"__name__": "library", "LOG": LOG}
    source = "def count(): return LOG.append(None) or len(LOG)"
    exec(compile(source, np.__path__[0] + "_extras/library.py", "exec"), library)
    return counting(library["count"])


@case
class LazyWithFirstBatch(nn.Module):
    def __init__(self):
        super().__init__()
        self.line, self.centre = nn.LazyLinear(1), []

    def forward(self, x):
        if not self.centre:
            self.centre.append(x.mean(0))
        return self.line(x - self.centre[0])


@case
class ShortBatches(Line):
    def forward(self, x):
        if len(x) < 16:
            self.weight.data = self.weight.data.clamp(-0.3, 0.3)
        return super().forward(x)


@case
class RarePadding(Line):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.table = nn.Embedding(2, 1, padding_idx=0)

    def forward(self, x):
        tokens = (x[:, 0] > 0) | (self.calls.add_(1) < LATE)
        return super().forward(x) + self.table(tokens.long())


@case
class TaggedParameter(Line):
    def __init__(self):
        super().__init__()
        self.weight.most = 0.3

    def forward(self, x):
        return x @ self.weight.clamp(max=getattr(self.weight, "most", 9)).T


@case
class Forgiving(Line):
    def count(self):
        try:
            return LATE * bool(self.weight.norm() > 0.3)
        except RuntimeError:
            return 0


STACKED = {}


def stacked(definition):
    STACKED[definition.__name__] = case(definition)
    return definition


@stacked
def dropout_and_batch_norm():
    layers = nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3)
    return nn.Sequential(*layers, nn.Linear(8, 1))


@stacked
def parametrized():
    return nn.utils.parametrize.register_parametrization(Line(), "weight", nn.Tanh())


@case
def spectral_norm():
    inner = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))
    return nn.Sequential(inner, nn.Tanh(), nn.Linear(3, 1))


@stacked
def class_in_a_function():
    scale = 2.0

    class Scaled(nn.Linear):
        def reset_parameters(self):
            self.weight.data = torch.tensor(np.random.randn(1, 4)).float()  # noqa: NPY002
            nn.init.zeros_(self.bias)

        def forward(self, x):
            parts = []
            for half in x.chunk(2, dim=1):
                parts.append(np.sqrt(scale) * half)
            return super().forward(torch.cat(parts, dim=1))

    return Scaled(4, 1)


@stacked
class Noisy(Line):
    def forward(self, x):
        return super().forward(x + self.training * 0.5 * torch.randn_like(x))


@stacked
class CountsInBuffer(Line):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(self.training)
        return super().forward(x) * (self.calls / LATE).clamp(max=1)


@stacked
class UnusedParameter(Line):
    def __init__(self):
        super().__init__()
        self.extra = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return super().forward(x) + (0 if self.training else self.extra)


@stacked
class ClampsWithoutGradient(Line):
    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(-0.3, 0.3)
        return super().forward(x)


@stacked
def convolution():
    layers = nn.Conv1d(1, 3, 2), nn.GELU(), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(3, 1)
    return nn.Sequential(nn.Unflatten(1, (1, 4)), *layers)


FREQUENCIES = np.arange(1.0, 4, dtype=np.float32)


@stacked
class DeepSet(nn.Module):
    def __init__(self):
        super().__init__()
        self.phi, self.rho = nn.Linear(3, 8), nn.Linear(8, 1)

    def forward(self, x):
        waves = (x[..., None] * torch.from_numpy(FREQUENCIES) / math.pi).sin()
        return self.rho(self.phi(waves).tanh().mean(1))


@stacked
class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(2, 8), nn.Linear(32, 1)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, 0.0, "gelu", batch_first=True, bias=False)

    def forward(self, x):
        return self.head(self.layer(self.tokens((x > 0).long())).flatten(1))


@case
def rarely_another():
    """Its first two instances are alike, so only a look at each one shows the difference."""
    late = LATE * (torch.initial_seed() > 1 and torch.initial_seed() % 2)
    return counting(lambda: late)


LOSSES = {}
PEAK = torch.zeros(())


def loss(definition):
    LOSSES[definition.__name__] = definition
    return definition


@nstar.loss("case")
def named_loss(predicted, y, name: str):
    return LOSSES[name](predicted - y)


@loss
def annealed(errors):
    global CALLS
    CALLS += 1
    return errors.abs() if CALLS > LATE else errors.square()


@loss
def normalised(errors):
    PEAK.lerp_(errors.detach().abs().max(), 0.1)
    return errors.square() / PEAK.clone()


@loss
def with_a_layer(errors):
    return (errors + TALLY() - 1).square()


@loss
def subsampled(errors):
    return errors[np.random.permutation(len(errors))[:5]].square().mean()  # noqa: NPY002
