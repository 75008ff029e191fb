"""Time a training step on a GPU, in each engine and its peers: ``python -m benchmarks.gpu``.

It runs from a checkout with only torch, NumPy and pydantic. All contenders start from the same
parameters, and take the same batches and steps in float32. Times are wall time for a whole call,
transfers included, after a first call that compiles.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

if not find_spec("nstar_workers"):  # a checkout that was never installed
    sys.path.append(str(Path(__file__).parents[1] / "workers"))

import numpy as np
import torch

from benchmarks.contenders import (
    ORDINARY_NETS,
    SHAPES,
    Contender,
    disagreement,
    exit_code,
    in_engine,
    one_at_a_time,
    row,
    shape,
    through_vmap,
)
from benchmarks.shapes import Workload, workload
from nstar.spec.base import Device
from nstar_workers.engines import choice

RESTARTS = 4


def _measure(contender: Contender, work: Workload, device: Device) -> tuple[float, list[float]]:
    """Seconds for one step of one net, and the first nets' training errors."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    contender(replace(work, training=work.training.model_copy(update={"steps": 5})))
    wait()
    started = time.perf_counter()
    nets = contender(work)
    wait()
    seconds = (time.perf_counter() - started) / len(nets) / work.training.steps
    compared = enumerate(nets[:ORDINARY_NETS])
    return seconds, [work.error(i, net(work.samples(i).x)) for i, net in compared]


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("shapes", nargs="*", type=shape, default=SHAPES, help="such as cnn:32")
    parser.add_argument("--nets", type=int, nargs="+", default=[48, 1024], help="trained at once")
    parser.add_argument("--n", type=int, default=512, help="training samples")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu: a dry run")
    options = parser.parse_args(argv)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no CUDA GPU")
    return options


def main(argv: Sequence[str] | None = None) -> int:
    """Print a Markdown table. Returns 1 if the contenders do not reach the same errors."""
    options = _parse(argv)
    device, on_gpu = options.device, options.device == "cuda"
    torch.backends.cudnn.allow_tf32 = False  # convolutions would otherwise not be float32
    contenders: dict[str, Contender] = {
        "ordinary": partial(one_at_a_time, device),
        "vmap": partial(through_vmap, device),
        "batched": partial(in_engine, choice.engine("batched", device)),
    }
    if on_gpu and find_spec("triton"):
        contenders["triton"] = partial(in_engine, choice.engine("triton", device))
    name = torch.cuda.get_device_name() if on_gpu else "CPU"
    print(
        f"Microseconds for one net's step, and the speed-up. n={options.n}, {options.steps} steps, "
        f"batch 64. {name}, torch {torch.__version__}.\n"
    )
    row("Net", "Nets", *contenders, "Largest disagreement")
    row("---", *["---:"] * (len(contenders) + 2))
    disagreements = []
    for kind, d in options.shapes:
        for seeds in (max(1, nets // RESTARTS) for nets in options.nets):
            work = workload(
                kind, d, n=options.n, steps=options.steps, seeds=seeds, restarts=RESTARTS
            )
            found = [_measure(contender, work, device) for contender in contenders.values()]
            slow, expected = found[0]
            apart = np.max([disagreement(errors, expected) for _, errors in found])
            disagreements.append(apart)
            times = (f"{seconds * 1e6:.4g} ({slow / seconds:.0f}x)" for seconds, _ in found)
            row(f"{kind.upper()} d={d}", seeds * RESTARTS, *times, f"{apart:.0e}")
    return exit_code(disagreements)


if __name__ == "__main__":
    sys.exit(main())
