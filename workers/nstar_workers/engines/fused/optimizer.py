"""Generates the training loop: penalty, clipping and optimiser, around any net's gradient."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from nstar_workers.engines.fused.cpu import Cpu
from nstar_workers.engines.fused.ir import Code, Index, Int, Pointer, Sums, Vector
from nstar_workers.engines.steps import ADAM_BETAS, ADAM_EPSILON, CLIP_EPSILON

_ADDRESSES = (
    "gradient",  # the architecture's compiled function
    *("params", "grads", "first_moment", "second_moment", "lr"),
    *("records", "x", "y", "order", "bounds"),
    "settings",  # floats: penalty, clip norm, weight decay, momentum
    "schedule",  # two floats for each step: the factor on lr, and the one on Adam's denominator
    "starts",  # where each term of the P-norm starts among the parameters, and where the last ends
    "alphas",  # the weight of each term
    "readings",  # vectors: the latest loss, the sum of losses, its rounding, P-norm, clip factor
    *("orders", "members", "all_x", "all_y"),  # see _Optimizer._gather
)
_COUNTS = (
    "groups",
    "x_stride",
    "batch",
    "order_stride",
    "order_size",
    "terms",
    "adam",
    "penalised",
    "clipped",
    "halved",
)


class Arguments(ctypes.Structure):
    """What ``main`` is told about a pack of nets."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in _ADDRESSES),
        *((name, ctypes.c_int64) for name in _COUNTS),
    )


def optimizer_module(cpu: Cpu) -> Code:
    """``main`` takes ``steps`` steps from step ``start``, and then measures the P-norm."""
    code = Code(cpu)
    with code.function("main", "ptr %arguments, i64 %start, i64 %steps"), code.flushing_denormals():
        for place, name in enumerate(_ADDRESSES + _COUNTS):
            kind = "ptr" if name in _ADDRESSES else "i64"
            code.emit(f"%{name} = load {kind}, ptr {code.element(kind, '%arguments', place)}")
        optimizer = _Optimizer(code)
        with code.loop(Index(code, "%steps")) as taken:
            optimizer.step(Index(code, "%start") + taken)
        optimizer.measure_norm()
    return code


class _Optimizer:
    def __init__(self, code: Code) -> None:
        self.code = code
        self.params, self.grads, self.first_moment, self.second_moment, self.lr, self.readings = (
            Pointer(code, f"%{name}", code.lanes)
            for name in ("params", "grads", "first_moment", "second_moment", "lr", "readings")
        )
        self.settings, self.schedule, self.alphas = (
            Pointer(code, f"%{name}", 1) for name in ("settings", "schedule", "alphas")
        )
        self.size = code.read_index("%starts", Index(code, "%terms"))

    def step(self, step: Index) -> None:
        code = self.code
        with code.when(Index(code, "%groups"), "ne", 0):
            self._gather(step)
        self._find_gradient(step)
        with code.when(Index(code, "%penalised"), "ne", 0):
            self._add_penalty()
        with code.when(Index(code, "%clipped"), "ne", 0):
            self._clip()
        rate = -(self.lr[0] * self.schedule[step * 2])
        with code.when(Index(code, "%adam"), "ne", 0):
            self._adam(rate, self.schedule[step * 2 + 1])
        with code.when(Index(code, "%adam"), "eq", 0):
            self._sgd(rate)

    def measure_norm(self) -> None:
        sums: Sums = {"norm": self.code.constant(0.0)}
        with self._terms(sums) as (start, size, alpha):
            sums["norm"] = sums["norm"].plus(alpha, self._length(self.params + start, size))
        self.readings[3] = sums["norm"]

    def _gather(self, step: Index) -> None:
        """Assemble a batch for nets of several n. Each n has an order and lanes of its own."""
        code = self.code
        x, y, all_x, all_y, members = (
            Pointer(code, f"%{name}", code.lanes)
            for name in ("x", "y", "all_x", "all_y", "members")
        )
        batch, stride = Index(code, "%batch"), Index(code, "%x_stride")
        with code.loop(batch) as slot, code.loop(Index(code, "%groups")) as group:
            sample = code.read_index(code.read("ptr", "%orders", group), step * batch + slot)
            mine = members[group] > 0.0
            y[slot] = mine.choose(all_y[sample], y[slot])
            source, target = all_x + stride * sample, x + stride * slot
            with code.loop(stride) as i:
                target[i] = mine.choose(source[i], target[i])

    def _find_gradient(self, step: Index) -> None:
        code, readings = self.code, self.readings
        offset = code.value(f"mul i64 {code.integer(step)}, %order_stride")
        reach = code.value(f"sub i64 %order_size, {offset}")
        code.emit(
            "call void %gradient(ptr %params, ptr %grads, ptr %records, ptr %x, ptr %y, "
            f"ptr {code.element('i32', '%order', offset)}, i64 %batch, i64 {reach}, "
            "ptr %bounds, ptr %readings)"
        )
        with (
            code.when(Index(code, "%halved"), "ne", 0),
            code.loop(code.read_index("%starts", 2)) as i,
        ):
            self.grads[i] *= 2.0
        # Kahan's sum, since a million steps may lie between two checkpoints.
        before, loss = readings[1], readings[0] - readings[2]
        after = readings[1] = before + loss
        readings[2] = (after < float("inf")).choose((after - before) - loss, 0.0)

    @contextmanager
    def _terms(self, sums: Sums | None = None) -> Iterator[tuple[Index, Index, Vector]]:
        code = self.code
        with code.loop(Index(code, "%terms"), sums) as term:
            start, stop = code.read_index("%starts", term), code.read_index("%starts", term + 1)
            yield start, stop - start, self.alphas[term]

    def _length(self, array: Pointer, size: Index) -> Vector:
        sums: Sums = {"squares": self.code.constant(0.0)}
        with self.code.loop(size, sums) as i:
            value = array[i]
            sums["squares"] += value * value  # an addition waits less than a multiply-add
        return sums["squares"].sqrt()

    def _add_penalty(self) -> None:
        with self._terms() as (start, size, alpha):
            params, grads = self.params + start, self.grads + start
            length = self._length(params, size)
            pull = (length > 0.0).choose(self.settings[0] * alpha / length, 0.0)
            with self.code.loop(size) as i:
                grads[i] = grads[i].plus(params[i], pull)

    def _clip(self) -> None:
        length = self._length(self.grads, self.size)
        self.readings[4] = (self.settings[1] / (length + CLIP_EPSILON)).at_most(1.0)

    @contextmanager
    def _each_parameter(self) -> Iterator[tuple[Int, Vector, Vector]]:
        shrink, decay = self.readings[4], self.settings[2]
        with self.code.loop(self.size) as i:
            value = self.params[i]
            gradient = (self.grads[i] * shrink).plus(value, decay)
            self.grads[i] = 0.0
            yield i, value, gradient

    def _adam(self, rate: Vector, correction: Vector) -> None:
        beta1, beta2 = ADAM_BETAS
        with self._each_parameter() as (i, value, gradient):
            mean = self.first_moment[i]
            mean = self.first_moment[i] = mean.plus(gradient - mean, 1 - beta1)
            square = (self.second_moment[i] * beta2).plus(gradient * (1 - beta2), gradient)
            self.second_moment[i] = square
            spread = self.code.constant(ADAM_EPSILON).plus(square.sqrt(), correction)
            self.params[i] = value.plus(mean / spread, rate)

    def _sgd(self, rate: Vector) -> None:
        momentum = self.settings[3]
        with self._each_parameter() as (i, value, gradient):
            velocity = self.first_moment[i] = gradient.plus(self.first_moment[i], momentum)
            self.params[i] = value.plus(velocity, rate)
