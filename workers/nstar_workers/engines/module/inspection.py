"""Finds out whether a module may be stacked.

``vmap`` runs one instance's Python once for all nets, and sees only what it does to tensors. So a
module is stacked only if a few ordinary steps show that its Python has no other effect, and the
same steps in a stack then run the same lines and give the same weights. Agreement alone would not
do: a constraint or a schedule may change nothing until much later.
"""

import dis
import pickle
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nstar.spec.training import GradientTraining
from nstar_workers.engines.interface import ModelBatch, TrainSpec
from nstar_workers.engines.module.single import Single
from nstar_workers.engines.module.snapshot import is_trusted, snapshot
from nstar_workers.engines.module.stack import Stack
from nstar_workers.forking import apart
from nstar_workers.models._flat import FlatModule

STEPS = 3
_TRIAL_RUN = GradientTraining(optimizer="sgd", schedule="constant", steps=STEPS, clip_norm=1.0)
_HOOKS = {"register_hook", "register_post_accumulate_grad_hook", "grad_fn"}
_AUTOGRAD = _HOOKS | {
    *("data", "grad", "requires_grad", "requires_grad_", "retain_grad", "backward"),
    *("is_leaf", "_version", "_base"),
    "padding_idx",  # vmap keeps that row of an embedding at rest for its first net alone
}
"""What goes around the graph, or answers otherwise under ``vmap``."""
_ASSIGNMENTS = {"STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL"}

Lines = dict[CodeType, set[int]]


@dataclass(frozen=True, kw_only=True)
class Traits:
    stackable: bool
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
    return apart(partial(_traits, batch), spec.blamed)


def _traits(batch: ModelBatch) -> Traits:
    if isinstance(module := batch.new_module(0), FlatModule):
        starts = module.initial_parameters(batch.spec.probe.x, 2, np.random.default_rng(0))
        batch = replace(batch, params=starts)
    shares_state, stackable = True, False
    with suppress(Exception):  # it cannot be inspected, or cannot run under vmap
        shares_state, keeps_state, ran = _watch_steps(batch)
        stackable = not (shares_state or keeps_state) and _agrees_in_a_stack(batch, ran)
    net = Single(batch, 0)
    generator = net.torch_state
    net.advance(0, [STEPS])
    return Traits(
        stackable=stackable,
        shares_state=shares_state,
        draws=not generator.equal(net.torch_state),
        parameter_bytes=sum(t.nbytes for t in net.module.parameters()),
        sample_bytes=_activation_bytes(net) / net.n,
    )


def _watch_steps(batch: ModelBatch) -> tuple[bool, bool, Lines]:
    """Whether instances share state, whether each has some that a stack lacks, and what ran."""
    with _Uses(_HOOKS) as built:
        net, bystander = Single(batch, 0), Single(batch, 1)
    state, other_state = (partial(snapshot, n.module, n.spec.loss) for n in (net, bystander))
    tensors, generators = _tensors(net), pickle.dumps(net.python_states)
    before, elsewhere, starts = state(), other_state(), [tensor.clone() for tensor in tensors]
    _differentiate(net, used := _Uses(_AUTOGRAD))
    with _lines_run() as ran:  # libraries' caches are now full
        _differentiate(net, nullcontext())
    warm, warm_elsewhere = state(ran), other_state(ran)
    net.advance(0, [STEPS])
    settled, settled_elsewhere = state(ran) == warm, other_state(ran) == warm_elsewhere
    drew = pickle.dumps(net.python_states) != generators
    net.evaluate(net.samples, net.n)
    net.module.train()
    repeats = all(map(torch.equal, starts, _tensors(Single(batch, 0))))
    hooked = any(v for k, v in vars(nn.modules.module).items() if k.startswith("_global_"))
    shared = hooked or _assigns(ran) or not (repeats and settled_elsewhere)
    replaced = list(map(id, tensors)) != list(map(id, _tensors(net)))
    tagged = any(vars(tensor).keys() - {"_is_buffer", "persistent"} for tensor in tensors)
    plain = settled and state() == before == elsewhere and not (used.found or built.found)
    return shared or other_state() != elsewhere, drew or replaced or tagged or not plain, ran


def _differentiate(net: Single, watching: AbstractContextManager[object]) -> None:
    """On a whole batch, and on the short ones that a small n makes."""
    x, y = net.tensors()
    for rows in (len(x), 3, 1):
        with net.own_generators(), suppress(Exception):
            with watching:
                loss = net.spec.mean_loss(net.module(x[:rows].clone()), y[:rows])
            loss.backward()


def _agrees_in_a_stack(batch: ModelBatch, watched: Lines) -> bool:
    stacked, alone = ([Single(batch, 0), Single(batch, 1)] for _ in range(2))
    starts = [tensor.clone() for tensor in _tensors(*stacked)]
    generator = torch.get_rng_state()
    with _lines_run() as ran_stacked:
        Stack(stacked, draws=True).advance(0, [STEPS])
    if not generator.equal(torch.get_rng_state()):  # a draw that the stack could not give each net
        return False
    with _lines_run() as ran_alone:
        for net in alone:
            net.advance(0, [STEPS])
    for three in zip(starts, _tensors(*stacked), _tensors(*alone), strict=True):
        start, found, expected = (tensor.double() for tensor in three)
        allowed = 1e-2 * (expected - start).norm() + 1e-6 * (1 + start.norm())
        if not (found.equal(expected) or (found - expected).norm() <= allowed):
            return False
    return all(ran_stacked[code] == ran_alone[code] for code in watched)


def _tensors(*nets: Single) -> list[Tensor]:
    return [t for net in nets for t in (*net.module.parameters(), *net.module.buffers())]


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
    """Notes which of some methods, properties and options of tensors' functions are used."""

    def __init__(self, watched: set[str]) -> None:
        self._watched = watched
        self.found: set[str] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name in ("__get__", "__set__", "__delete__") else name
        if kwargs and kwargs.get("padding_idx") is not None:
            name = "padding_idx"
        result = func(*args, **kwargs or {})
        if name != "grad_fn" or result is not None:  # torch asks every new parameter for it
            self.found |= self._watched & {name}
        return result


@contextmanager
def _lines_run() -> Iterator[Lines]:
    ran: Lines = defaultdict(set)

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        if is_trusted(frame.f_code.co_filename):
            return None
        ran[frame.f_code].add(frame.f_lineno)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield ran
    finally:
        sys.settrace(before)


def _assigns(ran: Lines) -> bool:
    """Whether a line assigns, even if only the value that was there already."""
    return any(
        i.opname in _ASSIGNMENTS and i.positions and i.positions.lineno in lines
        for code, lines in ran.items()
        for i in dis.get_instructions(code)
    )
