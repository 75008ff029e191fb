"""Decides how each net trains: in a stack, alone, or alone in a process of its own."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest

import numpy as np
import torch
from torch import nn

from nstar.spec.models import STACK
from nstar_workers.engines.interface import Evaluation, Indices, ModelBatch, Readings, TrainSpec
from nstar_workers.engines.module.inspection import examine, stackable, state_of
from nstar_workers.engines.module.single import Single
from nstar_workers.engines.module.stack import Stack
from nstar_workers.forking import Forked, Here, can_fork
from nstar_workers.tasks.source import Floats, Samples

STACK_SIZES = {
    "cpu": (STACK, STACK // 2, STACK // 4),
    "cuda": (16 * STACK, 4 * STACK, STACK, STACK // 4),
}
STACK_BYTES = {"cpu": 24 * 2**20, "cuda": 2**31}
"""On a CPU, a larger stack would leave the cache."""
EVALUATION_BYTES = 2**28
MOST_INSTANCES = 80 * STACK


class ModuleEngine:
    def __init__(self, batch: ModelBatch) -> None:
        self._batch, spec = batch, batch.spec
        self._traits = traits = examine(spec)
        net_bytes = 6 * traits.parameter_bytes + len(spec.probe.x) * traits.sample_bytes
        fitting = (s for s in STACK_SIZES[spec.device] if s * net_bytes <= STACK_BYTES[spec.device])
        self._size = 0 if traits.obstacle else next(fitting, 0)
        self._stacked: dict[int, Single] = {}
        self._nets: dict[int, Here[Single] | Forked[Single]] = {}
        self._model = state_of(stackable(batch, 0)) if self._size else None

    @staticmethod
    def most_nets(spec: TrainSpec) -> float:
        return 1 if examine(spec).obstacle else MOST_INSTANCES

    def advance(self, nets: Indices, start: int, checkpoints: Sequence[int]) -> Readings:
        readings = np.zeros((2, len(self._batch.n), len(checkpoints)), dtype=np.float32)
        with _torch_settings():
            for net in nets.tolist():
                held = self._held(net)
                if net not in self._stacked:
                    readings[:, net] = held.call(Single.advance, start, checkpoints)
        waiting = list(self._stacks([net for net in nets.tolist() if net in self._stacked]))
        while waiting:
            places = waiting.pop()
            if not (own := {place: net for place, net in enumerate(places) if net is not None}):
                continue
            try:
                with _torch_settings():
                    stack = Stack([self._stacked.get(n) for n in places], draws=self._traits.draws)  # type: ignore[arg-type]
                    found = stack.advance(start, checkpoints)
                readings[:, list(own.values())] = found[:, list(own)]
            except MemoryError:
                if len(places) == 1:
                    raise
                waiting += places[: len(places) // 2], places[len(places) // 2 :]
        return Readings(*readings[:, nets])

    def evaluate(self, nets: Indices, samples: Samples) -> list[Evaluation]:
        rows = max(64, int(EVALUATION_BYTES / max(1, self._traits.sample_bytes)))
        with _torch_settings():
            return [self._held(net).call(Single.evaluate, samples, rows) for net in nets.tolist()]

    def parameters(self, nets: Indices) -> Floats:
        return np.stack([self._held(net).call(Single.parameters) for net in nets.tolist()])

    def module(self, net: int) -> nn.Module:
        return self._held(net).call(Single.trained)

    def extras(self, net: int) -> dict[str, float]:
        return {"vmap": float(net in self._stacked)}

    def close(self) -> None:
        for held in self._nets.values():
            held.close()

    def _held(self, net: int) -> Here[Single] | Forked[Single]:
        if net in self._nets:
            return self._nets[net]
        batch, traits = self._batch, self._traits
        if self._size:
            self._nets[net] = held = Here(partial(stackable, batch, net))
            # Instances may differ in more than their tensors, as by a random choice of layers.
            if state_of(held.held) == self._model:
                self._stacked[net] = held.held
        # On a GPU each fork starts CUDA anew, so it is kept for modules that are seen to need it.
        elif traits.obstacle and (batch.spec.device == "cpu" or traits.shares_state) and can_fork():
            self._nets[net] = Forked(partial(Single, batch, net), self._in_fork)
        else:
            self._nets[net] = Here(partial(Single, batch, net))
        return self._nets[net]

    @contextmanager
    def _in_fork(self) -> Iterator[None]:
        with self._batch.spec.blamed(), _torch_settings():
            yield

    def _stacks(self, nets: list[int]) -> Iterator[list[int | None]]:
        """Rounding follows a net's place in its stack, so its own trial alone decides that place.

        The seeds of one n fill places in turn, from a start that is scattered by n.
        """
        batch, size = self._batch, self._size
        cells = [(int(batch.n[i]), int(batch.trial_seed[i]), float(batch.lr[i])) for i in nets]
        restarts, passed = Counter(cells), Counter[tuple[int, int, float]]()
        queues: defaultdict[object, list[list[int]]] = defaultdict(
            lambda: [[] for _ in range(size)]
        )
        for net, cell in zip(nets, cells, strict=True):
            n, seed, lr = cell
            place = (seed * restarts[cell] + passed[cell] + (n * 2654435761 >> 16)) % size
            queues[min(n, batch.spec.training.batch_size), lr][place].append(net)
            passed[cell] += 1
        for queue in queues.values():
            yield from map(list, zip_longest(*queue))


@contextmanager
def _torch_settings() -> Iterator[None]:
    """Flushes denormals, into which a dead unit's moments decay and on which many CPUs are slow.

    torch's ways of running out of memory become ``MemoryError``.
    """
    torch.set_flush_denormal(True)
    try:
        yield
    except RuntimeError as error:
        # On a CPU and in cuBLAS, torch raises no class of its own for this.
        signs = ("can't allocate memory", "ALLOC_FAILED")
        if isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs):
            raise MemoryError(str(error)) from None
        raise
    finally:
        torch.set_flush_denormal(False)
