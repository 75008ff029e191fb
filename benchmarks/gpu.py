"""Time a training step on a GPU, in each engine and its peers: ``python -m benchmarks.gpu``.

It runs from a checkout with only torch, NumPy and pydantic. All contenders start from the same
parameters, and take the same batches and steps in float32. Times are wall time for a whole call,
transfers included, after a first call that compiles.
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

if not find_spec("nstar_workers"):  # a checkout that was never installed
    sys.path.append(str(Path(__file__).parents[1] / "workers"))

import numpy as np
import torch

from benchmarks import ordinary, vmapped
from benchmarks.shapes import KINDS, ROOT_SEED, Workload, workload
from nstar.spec.base import Device
from nstar_workers.engines import choice
from nstar_workers.engines.steps import checkpoints
from nstar_workers.tasks.source import Floats

SHAPES = ("cnn:16", "cnn:64", "cnn:256", "lcn:16", "lcn:64", "lcn:256", "fcn:16", "fcn:32")
RESTARTS = 4
COMPARED = 5
"""The nets whose errors are compared, and all that the ordinary loop trains."""
TOLERANCE = 0.01

Predictor = Callable[[Floats], Floats]
Contender = Callable[[Workload], Sequence[Predictor]]


def _one_at_a_time(device: Device, work: Workload) -> list[Predictor]:
    train = partial(ordinary.train, work.architecture, work.training, root_seed=ROOT_SEED)
    return [
        train(params, work.samples(net), lr=work.training.rates[0], device=device).predict
        for net, params in enumerate(work.population.params[:COMPARED])
    ]


def _vmapped(device: Device, work: Workload) -> list[Predictor]:
    params, lr = work.population.params, work.training.rates[0]
    data = [work.samples(net) for net in range(len(params))]
    nets = vmapped.train(
        work.architecture, work.training, params, data, lr=lr, root_seed=ROOT_SEED, device=device
    )
    return [net.predict for net in nets]


def _ours(name: str, device: Device, work: Workload) -> list[Predictor]:
    progress = choice.engine(name, device).train(
        work.architecture,
        work.training,
        work.population,
        work.data,
        root_seed=ROOT_SEED,
        start=0,
        checkpoints=checkpoints(work.training.steps),
    )

    def predict(params: Floats, x: Floats) -> Floats:
        return ordinary.Net(work.architecture, params).predict(x)

    return [partial(predict, params) for params in progress.population.params]


def _measure(contender: Contender, work: Workload, device: Device) -> tuple[float, list[float]]:
    """Seconds for one step of one net, and the first nets' training errors."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    contender(replace(work, training=work.training.model_copy(update={"steps": 5})))
    wait()
    started = time.perf_counter()
    nets = contender(work)
    wait()
    seconds = (time.perf_counter() - started) / len(nets) / work.training.steps
    return seconds, [work.error(i, net(work.samples(i).x)) for i, net in enumerate(nets[:COMPARED])]


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, help="such as cnn:32")
    parser.add_argument("--nets", type=int, nargs="+", default=[48, 1024], help="trained at once")
    parser.add_argument("--n", type=int, default=512, help="training samples")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu: a dry run")
    options = parser.parse_args(argv)
    for shape in options.shapes:
        kind, _, d = shape.partition(":")
        if kind not in KINDS or not d.isdecimal() or int(d) < 8 or int(d).bit_count() != 1:
            parser.error(f"{shape} is not like cnn:32, with a power of 2 from 8 up")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no CUDA GPU")
    return options


def _row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    """Print a Markdown table. Returns 1 if the contenders do not reach the same errors."""
    options = _parse(argv)
    device, on_gpu = options.device, options.device == "cuda"
    torch.backends.cudnn.allow_tf32 = False  # convolutions would otherwise not be float32
    contenders: dict[str, Contender] = {
        "ordinary": partial(_one_at_a_time, device),
        "vmap": partial(_vmapped, device),
        "batched": partial(_ours, "batched", device),
    }
    if on_gpu and find_spec("triton"):
        contenders["triton"] = partial(_ours, "triton", device)
    name = torch.cuda.get_device_name() if on_gpu else "CPU"
    print(
        f"Microseconds for one net's step, and the speed-up. n={options.n}, {options.steps} steps, "
        f"batch 64. {name}, torch {torch.__version__}.\n"
    )
    _row("Net", "Nets", *contenders, "Largest disagreement")
    _row("---", *["---:"] * (len(contenders) + 2))
    agreed = True
    for kind, d in (shape.split(":") for shape in options.shapes):
        for seeds in (max(1, nets // RESTARTS) for nets in options.nets):
            work = workload(
                kind, int(d), n=options.n, steps=options.steps, seeds=seeds, restarts=RESTARTS
            )
            found = [_measure(contender, work, device) for contender in contenders.values()]
            slow, expected = found[0]
            # The median over nets, since training can amplify rounding in a few of them.
            apart = np.max([np.median(np.abs(np.divide(e, expected) - 1)) for _, e in found])
            agreed &= bool(apart <= TOLERANCE)
            times = (f"{seconds * 1e6:.4g} ({slow / seconds:.0f}x)" for seconds, _ in found)
            _row(f"{kind.upper()} d={d}", seeds * RESTARTS, *times, f"{apart:.0e}")
    if not agreed:
        print(f"The contenders' errors differ by more than {TOLERANCE:.0%}.", file=sys.stderr)
    return int(not agreed)


if __name__ == "__main__":
    sys.exit(main())
