"""Finds out whether a module may be stacked.

``vmap`` runs one instance's Python once for all nets, and sees only what it does to tensors. So a
module is stacked only if a few ordinary steps show that its Python has no other effect, and the
same steps in a stack then give the same weights. Agreement alone would not do: a constraint or a
schedule may change nothing until much later.
"""

import dis
import random
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import nstar_workers
from nstar.spec.training import GradientTraining
from nstar_workers.engines.interface import ModelBatch, TrainSpec
from nstar_workers.engines.module.single import Single
from nstar_workers.engines.module.snapshot import difference, snapshot
from nstar_workers.engines.module.stack import Stack
from nstar_workers.forking import apart
from nstar_workers.models._flat import FlatModule

STEPS = 3
_TRIAL_RUN = GradientTraining(optimizer="sgd", schedule="constant", steps=STEPS, clip_norm=1.0)
_HOOKS = {"register_hook", "register_post_accumulate_grad_hook", "grad_fn"}
_AUTOGRAD = _HOOKS | {
    *("data", "grad", "requires_grad", "requires_grad_", "retain_grad", "backward"),
    *("is_leaf", "_version", "_base"),
}
"""What goes around the graph, or answers otherwise under ``vmap``."""
_ASSIGNMENTS = {"STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL"}
_TRUSTED = tuple(f"{Path(package.__path__[0])}/" for package in (np, torch, nstar_workers))


class _UnstackableError(Exception):
    """Its message completes "It trains one net at a time, because ..."."""


@dataclass(frozen=True, kw_only=True)
class Traits:
    obstacle: str | None
    """Why it cannot be stacked, if it cannot."""
    shares_state: bool
    """Whether one instance may affect another, as through a global or a class's attribute."""
    draws: bool
    """Whether training uses torch's generator."""
    parameter_bytes: int
    sample_bytes: float
    """Its activations on one sample."""


@lru_cache(maxsize=32)
def examine(spec: TrainSpec) -> Traits:
    """Raises what ordinary steps raise. None of the module's code runs in this process."""
    training = _TRIAL_RUN.model_copy(update={"batch_size": len(spec.probe.x)})
    seeds = np.arange(2)
    batch = ModelBatch(
        spec=replace(spec, training=training, device="cpu"),
        data=[spec.probe],
        dataset=0 * seeds,
        n=np.full(2, len(spec.probe.x)),
        lr=np.full(2, 0.01),
        trial_seed=seeds,
        module_seed=seeds,
    )
    torch.optim.SGD([torch.zeros(())])  # its first use imports much, which forks then inherit
    return apart(lambda: _Inspection(batch).traits(), spec.blamed)


def stackable(batch: ModelBatch, net: int) -> Single:
    """The net, with any lazy layers given their sizes, as a stack needs them."""
    single = Single(batch, net)
    if any(map(nn.parameter.is_lazy, single.module.parameters())):
        single.evaluate(batch.spec.probe, len(batch.spec.probe.x))
        single.module.train()
    return single


def state_of(net: Single) -> dict[str, object]:
    return snapshot(model=net.module, loss=net.spec.loss)


class _Inspection:
    def __init__(self, batch: ModelBatch) -> None:
        if isinstance(module := batch.new_module(0), FlatModule):
            starts = module.initial_parameters(batch.spec.probe.x, 2, np.random.default_rng(0))
            batch = replace(batch, params=starts)
        self._batch = batch
        self._shares_state = True

    def traits(self) -> Traits:
        obstacle = None
        try:
            self._compare_with_stack(self._watch_steps())
        except _UnstackableError as error:
            obstacle = str(error)
        except Exception as error:
            obstacle = f"it cannot be inspected or batched ({str(error).splitlines()[0]})"
        net = Single(self._batch, 0)
        generator = net.torch_state
        net.advance(0, [STEPS])
        return Traits(
            obstacle=obstacle,
            shares_state=self._shares_state,
            draws=not generator.equal(net.torch_state),
            parameter_bytes=sum(t.nbytes for t in net.module.parameters()),
            sample_bytes=_activation_bytes(net) / net.n,
        )

    def _watch_steps(self) -> Single:
        """Take ordinary steps, and see what else they do. Returns a net that has taken none."""
        with _Uses(_HOOKS) as built:
            net, bystander = stackable(self._batch, 0), stackable(self._batch, 1)
        starts = [tensor.clone() for tensor in _tensors(net)]
        before, elsewhere, tensors = state_of(net), state_of(bystander), _tensors(net)
        x, y = net.tensors()
        with net.own_generators(), _Uses(_AUTOGRAD) as used:
            generators = snapshot(random=random.getstate(), numpy=np.random.get_state())  # noqa: NPY002
            loss = net.spec.mean_loss(net.module(x), y)
        loss.backward()
        with net.own_generators(), _assignments() as assigned:  # libraries' caches are now full
            net.spec.mean_loss(net.module(x), y).backward()
        with net.own_generators(), suppress(Exception):  # a small n makes a short batch
            net.module(x[:3])
        net.advance(0, [STEPS])
        drawn = snapshot(random=random.getstate(), numpy=np.random.get_state())  # noqa: NPY002
        net.evaluate(net.samples, net.n)
        net.module.train()
        again = stackable(self._batch, 0)
        shared = difference(elsewhere, state_of(bystander))
        changed = shared or difference(before, state_of(net))
        varies = difference(before, elsewhere)
        replaced = list(map(id, tensors)) != list(map(id, _tensors(net)))
        repeats = all(map(torch.equal, starts, _tensors(again)))
        hooked = any(v for k, v in vars(nn.modules.module).items() if k.startswith("_global_"))
        uses = min(used.found | built.found, default=None)
        self._shares_state = bool(shared or assigned or hooked or not repeats)
        for holds, obstacle in (
            (changed, f"{changed} changes as it runs"),
            (varies, f"{varies} differs between its instances"),
            (assigned, f"it assigns to an attribute or a global at {min(assigned, default='')}"),
            (uses, f"it uses Tensor.{uses}"),
            (replaced, "it replaces a parameter or a buffer"),
            (generators != drawn, "it draws from Python's or NumPy's generator"),
            (not repeats, "one seed does not always build the same weights"),
            (hooked, "a hook is registered on all modules"),
        ):
            if holds:
                raise _UnstackableError(obstacle)
        return again

    def _compare_with_stack(self, first: Single) -> None:
        stacked = [first, stackable(self._batch, 1)]
        starts = [[tensor.clone() for tensor in _tensors(net)] for net in stacked]
        generator = torch.get_rng_state()
        Stack(stacked, draws=True).advance(0, [STEPS])
        if not generator.equal(torch.get_rng_state()):
            raise _UnstackableError("it draws random numbers other than by dropout or randn_like")
        for index, net in enumerate(stacked):
            alone = Single(self._batch, index)
            alone.advance(0, [STEPS])
            tensors = zip(starts[index], _tensors(net), _tensors(alone), strict=True)
            for start, found, expected in ([t.double() for t in three] for three in tensors):
                allowed = 1e-2 * (expected - start).norm() + 1e-6 * (1 + start.norm())
                if not (found.equal(expected) or (found - expected).norm() <= allowed):
                    raise _UnstackableError("its steps under vmap differ from its own")


def _tensors(net: Single) -> list[Tensor]:
    return [*net.module.parameters(), *net.module.buffers()]


def _activation_bytes(net: Single) -> int:
    saved: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        if not tensor.is_sparse:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        net.module(net.tensors()[0])
    for parameter in net.module.parameters():
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    return 2 * sum(saved.values())


class _Uses(TorchFunctionMode):
    """Notes which of some methods and properties of tensors are used."""

    def __init__(self, watched: set[str]) -> None:
        self._watched = watched
        self.found: set[str] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name in ("__get__", "__set__", "__delete__") else name
        result = func(*args, **kwargs or {})
        if name != "grad_fn" or result is not None:  # torch asks every new parameter for it
            self.found |= self._watched & {name}
        return result


@contextmanager
def _assignments() -> Iterator[list[str]]:
    """The lines run meanwhile that assign, even if only the value that was there already."""
    ran: defaultdict[CodeType, set[int]] = defaultdict(set)
    places: list[str] = []
    standard = (sysconfig.get_path("stdlib"), "<frozen")

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        file = frame.f_code.co_filename
        if file.startswith(_TRUSTED) or (file.startswith(standard) and "-packages" not in file):
            return None
        ran[frame.f_code].add(frame.f_lineno)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield places
    finally:
        sys.settrace(before)
    places += (
        f"{code.co_filename}:{i.positions.lineno}"
        for code, lines in ran.items()
        for i in dis.get_instructions(code)
        if i.opname in _ASSIGNMENTS and i.positions and i.positions.lineno in lines
    )
