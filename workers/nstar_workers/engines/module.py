"""The module engine: trains a user's own ``nn.Module``, many at once where ``vmap`` allows.

Random layers draw from torch's generator, seeded by the step. All nets so share their dropout
masks, as they do their batch order, and no net's draws depend on its neighbours.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from nstar.spec.training import GradientTraining
from nstar_workers.engines.cohort import Cohort, Pool, in_parts, train_in_cohorts
from nstar_workers.engines.descent import bounded_residuals
from nstar_workers.engines.devices import usable_bytes
from nstar_workers.engines.interface import Indices, Population, Progress
from nstar_workers.streams import Purpose, stream
from nstar_workers.tasks.source import Floats

LEAST_STACKED = 3
"""Nets so large that fewer fit in a cohort gain nothing from ``vmap``."""


def reseed(seed: int) -> None:
    """As ``torch.manual_seed``, which formats a stack trace for each kind of device not in use."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in module.named_parameters() if p.requires_grad}


def flat_params(module: nn.Module) -> Floats:
    return nn.utils.parameters_to_vector(trainable(module).values()).detach().cpu().numpy()


def blocks_of(module: nn.Module) -> list[slice]:
    """Where each trainable tensor lies in the flat vector."""
    ends = accumulate((p.numel() for p in trainable(module).values()), initial=0)
    return [slice(start, stop) for start, stop in pairwise(ends)]


def load(module: nn.Module, row: Tensor) -> None:
    """Make the module's parameters views of a flat vector."""
    for parameter, block in zip(trainable(module).values(), blocks_of(module), strict=True):
        parameter.data = row[block].view(parameter.shape)


@dataclass(frozen=True)
class Traits:
    """What a trial run has shown of a module."""

    stackable: bool
    """Whether ``vmap`` gives what its instances give one at a time."""
    sample_bytes: float
    """Its activations on one sample."""


def examine(build: Callable[[int], nn.Module], x: Tensor) -> Traits:
    """Run two instances on ``x`` one at a time, which may raise, and then through ``vmap``.

    The second may fail, as on control flow that depends on data. It may also differ silently,
    where instances hold state that is neither a parameter nor a buffer.
    """
    saved: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        if not tensor.is_sparse:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    singles, outputs = [build(0).train(), build(1).train()], []
    for module in singles:
        saved.clear()
        reseed(0)
        with _vmap_settings(), torch.autograd.graph.saved_tensors_hooks(count, lambda t: t):
            outputs.append(module(x.clone()))
        outputs[-1].sum().backward()
    for parameter in singles[-1].parameters():
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    sample_bytes = 2 * sum(saved.values()) / len(x)
    try:
        modules = [build(0).train(), build(1).train()]
        params = torch.tensor(np.stack([flat_params(m) for m in modules]), device=x.device)
        stack = _Stack(modules, params)
        reseed(0)
        with _vmap_settings():
            found = stack(torch.stack([x, x]))
            found.sum().backward()
        pairs = [(found, torch.stack(outputs))]
        pairs += [(stack.fixed[name], value) for name, value in _stacked_fixed(singles).items()]
        same = all(
            a.shape == b.shape and torch.allclose(a, b, rtol=1e-3, atol=1e-4) for a, b in pairs
        )
    except Exception:
        same = False
    return Traits(stackable=same, sample_bytes=sample_bytes)


class ModuleEngine:
    """Trains instances of one module. A population's ``dataset`` column names each net's instance.

    Instance i learns from data set ``dataset[i]`` of the pool. Parameters travel in the population,
    as for any engine; buffers, such as batch norm's statistics, stay in the instances.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        traits: Traits,
        training: GradientTraining,
        pool: Pool,
        dataset: Indices,
        *,
        root_seed: int,
    ) -> None:
        self._modules, self._traits, self._training = modules, traits, training
        self._pool, self._dataset, self._root_seed = pool, dataset, root_seed

    def advance(self, population: Population, start: int, checkpoints: Sequence[int]) -> Progress:
        sizes = np.minimum(population.n, self._training.batch_size)
        groups = [
            rows
            for size in np.unique(sizes).tolist()
            for rows in in_parts(np.flatnonzero(sizes == size), self._most_together(size))
        ]
        return train_in_cohorts(
            self._training, population, groups, self._cohort, start=start, checkpoints=checkpoints
        )

    @torch.no_grad()
    def predict(self, instance: int, params: Floats, x: Floats) -> Floats:
        """Outputs in evaluation mode, with the shape that the module gives them."""
        module, device = self._modules[instance].eval(), self._pool.x.device
        load(module, torch.tensor(params, device=device))
        size = int(np.clip(2**25 / max(1, self._traits.sample_bytes), 64, 4096))
        reseed(self._root_seed)
        parts = np.array_split(x, -(-len(x) // size))
        inputs = (torch.tensor(part, dtype=torch.float32, device=device) for part in parts)
        return np.concatenate([torch.atleast_1d(module(i)).float().cpu().numpy() for i in inputs])

    def _most_together(self, batch_size: int) -> int:
        count = blocks_of(self._modules[0])[-1].stop
        most = usable_bytes(self._pool.x.device) / (
            24 * count + batch_size * self._traits.sample_bytes
        )
        return int(most) if self._traits.stackable and most >= LEAST_STACKED else 1

    def _cohort(self, population: Population) -> Cohort:
        width = min(int(population.n[0]), self._training.batch_size)
        return _ModuleCohort(
            [self._modules[instance].train() for instance in population.dataset],
            self._training,
            replace(population, dataset=self._dataset[population.dataset]),
            self._pool,
            root_seed=self._root_seed,
            width=width,
            # A GPU's free memory may have fallen since these nets were grouped.
            stacked=len(population.n) > 1 or self._most_together(width) > 1,
        )


class _Stack:
    """Instances of one module as one function of inputs ``[nets, batch, d]``."""

    def __init__(self, modules: Sequence[nn.Module], params: Tensor) -> None:
        first = modules[0]
        self.leaves = {
            name: params[:, block].view(-1, *parameter.shape).detach().requires_grad_()
            for (name, parameter), block in zip(
                trainable(first).items(), blocks_of(first), strict=True
            )
        }
        self.fixed = _stacked_fixed(modules)
        self._modules = modules
        slots = _slots(first)

        def call(state: dict[str, Tensor], x: Tensor) -> Tensor:
            # torch's own tying does not restore a layer that the module holds under two names.
            tensors = {slot: state[name] for slot, name in slots.items()}
            return functional_call(first, tensors, x, tie_weights=False)

        self._call = vmap(call, randomness="same")

    def __call__(self, x: Tensor) -> Tensor:
        return self._call(self.leaves | self.fixed, x)

    def write_back(self) -> None:
        """Give each instance its buffers. Until then, a failed run has changed none of them."""
        for index, module in enumerate(self._modules):
            for name, tensor in _fixed(module).items():
                tensor.detach().copy_(self.fixed[name][index])


class _ModuleCohort(Cohort):
    def __init__(
        self,
        modules: Sequence[nn.Module],
        training: GradientTraining,
        population: Population,
        pool: Pool,
        *,
        root_seed: int,
        width: int,
        stacked: bool,
    ) -> None:
        terms = [(block, 1.0) for block in blocks_of(modules[0])]
        super().__init__(training, population, pool, terms, root_seed=root_seed, width=width)
        self._root_seed = root_seed
        self._forward: Callable[[Tensor], Tensor]
        self._stack = _Stack(modules, self.descent.params) if stacked else None
        if self._stack:
            self._forward = self._stack
            self._leaves: list[Tensor] = list(self._stack.leaves.values())
        else:
            (module,) = modules
            load(module, self.descent.params[0])
            self._forward = lambda x: module(x[0])
            self._leaves = list(trainable(module).values())

    def take_steps(self, first: int, count: int) -> None:
        reseed(int(stream(self._root_seed, Purpose.FIT, first).integers(2**62)))
        with _vmap_settings() if self._stack else nullcontext():
            for step in range(count):
                self._step(step)

    def finish(self) -> NDArray[np.float32]:
        state = super().finish()
        if self._stack:
            self._stack.write_back()
        return state

    def _step(self, step: int) -> None:
        x, y = self.gather(self.batches[step])
        outputs = self._forward(x).reshape(y.shape)
        residuals, slope = bounded_residuals(self.training, outputs.detach(), y)
        self.loss_sums.add_(residuals.square().flatten(1).mean(1), alpha=0.5)
        gradients = torch.autograd.grad(
            outputs, self._leaves, slope / y[0].numel(), materialize_grads=True
        )
        self.descend([g.to_dense().reshape(len(x), -1) for g in gradients], self.rates[step])


def _fixed(module: nn.Module) -> dict[str, Tensor]:
    frozen = {name: p for name, p in module.named_parameters() if not p.requires_grad}
    return {**dict(module.named_buffers()), **frozen}


def _slots(module: nn.Module) -> dict[str, str]:
    """Each attribute that holds a parameter or buffer, once, with that tensor's first name."""
    names = {id(tensor): name for name, tensor in {**trainable(module), **_fixed(module)}.items()}
    return {
        slot: names[id(tensor)]
        for prefix, layer in module.named_modules()
        for named in (layer.named_parameters, layer.named_buffers)
        for slot, tensor in named(prefix, recurse=False, remove_duplicate=False)
    }


def _stacked_fixed(modules: Sequence[nn.Module]) -> dict[str, Tensor]:
    each = [_fixed(module) for module in modules]
    return {name: torch.stack([tensors[name].detach() for tensors in each]) for name in each[0]}


@contextmanager
def _vmap_settings() -> Iterator[None]:
    # The fused attention kernels have no batching rule, and vmap warns of each such loop.
    with warnings.catch_warnings(), sdpa_kernel(SDPBackend.MATH):
        warnings.filterwarnings("ignore", "There is a performance drop")
        yield
