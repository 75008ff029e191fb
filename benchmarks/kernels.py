"""Kernel learning curves and the image kernel, each against a plain NumPy version.

Run from the repository's root: ``python -m benchmarks.kernels``. Times are CPU time on one thread.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, product

import numpy as np
import torch
from scipy.linalg import lapack
from sklearn.kernel_ridge import KernelRidge
from threadpoolctl import threadpool_limits

from nstar.spec.recipe import Recipe
from nstar.spec.ridge import RIDGE_GRID, VALIDATION_SAMPLES
from nstar.trials import Job
from nstar_workers.datasets import Dataset
from nstar_workers.jobs import run_job
from nstar_workers.kernels import gram
from nstar_workers.learner.curves import SCALE_INPUTS
from tests.support import plain_kernels as plain
from tests.support.kernels import build_kernel, model, recipe, task

CURVES = {"C_12": ("cyclic", 12, 3), "S_6": ("symmetric", 6, 5)}
TEST_SAMPLES = 1024
CIFAR_PAIRS = 50_000 * 50_001 // 2 + 50_000 * 10_000
_SEEDS = count()


def cpu_seconds(work: Callable[[], object]) -> tuple[float, object]:
    started = time.process_time()
    result = work()
    return time.process_time() - started, result


def nstar_curve(arm: Recipe, sizes: Sequence[int], seed: int) -> list[float]:
    job = Job(recipe=arm, trials=tuple((n, seed) for n in sizes))
    return [record.test_error for record in run_job(job)]


def refitted_curve(arm: Recipe, sizes: Sequence[int], seed: int) -> list[float]:
    """Each Gram matrix is computed once, and scikit-learn is fitted for each n and ridge."""
    source, sigma = Dataset(arm, seed), arm.model.kappa.sigma
    (x, y), test = source.train(sizes[-1]), source.test(arm.test_samples)
    average = partial(
        plain.group_average, lambda t: np.exp((t - 1) / sigma**2), arm.model.group.members(arm.d)
    )
    matrix, to_test = average(x, x), average(test.x, x)
    if arm.training.ridge == "oracle":
        validation = source.validation(VALIDATION_SAMPLES)
        to_validation = average(validation.x, x)

        def score(fit: KernelRidge, n: int) -> float:
            return source.error(fit.predict(to_validation[:, :n]), validation.y)

    else:

        def score(fit: KernelRidge, n: int) -> float:
            # The closed form of leave-one-out, by the cheapest route that LAPACK has.
            factor, _ = lapack.dpotrf(matrix[:n, :n] + fit.alpha * np.eye(n), lower=True)
            inverse, _ = lapack.dtrtri(factor, lower=True, overwrite_c=True)
            return np.mean((fit.dual_coef_ / np.einsum("ij,ij->j", inverse, inverse)) ** 2)

    ridges = np.diag(matrix)[:SCALE_INPUTS].mean() * np.array(RIDGE_GRID)
    errors = []
    for n in sizes:
        fits = (KernelRidge(kernel="precomputed", alpha=ridge) for ridge in ridges)
        best = min((fit.fit(matrix[:n, :n], y[:n]) for fit in fits), key=partial(score, n=n))
        errors.append(source.error(best.predict(to_test[:, :n]), test.y))
    return errors


def curve_row(name: str, rule: str, most: int, repeats: int) -> str:
    kind, d, degree = CURVES[name]
    arm = recipe(
        task("invariant", group={"kind": kind}, degree=degree, noise=0.3),
        model("kernel", kappa={"kind": "exp", "sigma": degree**-0.5}, group={"kind": kind}),
        d,
        test_samples=TEST_SAMPLES,
        ridge=rule,
    )
    sizes = sorted({round(most * 2 ** (-j / 4)) for j in range(25)})
    nstar_curve(arm, sizes, next(_SEEDS))
    times, gap = [], 0.0
    for _ in range(repeats):
        seed = next(_SEEDS)  # a fresh one, so that nstar's cache of samples saves it nothing
        slow, expected = cpu_seconds(partial(refitted_curve, arm, sizes, seed))
        fast, found = cpu_seconds(partial(nstar_curve, arm, sizes, seed))
        times.append((slow, fast))
        gap = max(gap, np.abs(np.subtract(found, expected)).max())
    if not gap < 1e-8:
        raise SystemExit(f"{name}: the two curves differ by {gap:.1e}")
    slow, fast = np.min(times, axis=0)
    return f"| {name} | `{rule}` | {slow:.2f} | {fast:.3f} | {slow / fast:.1f}x | {gap:.0e} |"


def image_rows(side: int, images: int, repeats: int) -> list[str]:
    """The time of a matrix of distinct pairs, with each image's own norms included."""
    xs, ys = np.random.default_rng(0).random((2, images, side, side, 3))
    spec = model("image_kernel")
    layers = [(lambda t: np.exp((t - 1) / 0.36), 3, pooling) for pooling in (2, 5)]

    def in_numpy() -> np.ndarray:
        return plain.image_kernel(layers, *([plain.whitened(z) for z in zs] for zs in (xs, ys)))

    def in_nstar(dtype: torch.dtype) -> np.ndarray:
        left, right = (torch.tensor(z.reshape(images, -1), dtype=dtype) for z in (xs, ys))
        kernel = build_kernel(spec, left.shape[1], left)
        return gram.cross(kernel, gram.embed(kernel, left), images, kernel.embed(right)).numpy()

    contenders = {
        "NumPy, float64": in_numpy,
        "nstar, float64": partial(in_nstar, torch.float64),
        "nstar, float32": partial(in_nstar, torch.float32),
    }
    runs = [[cpu_seconds(work) for work in contenders.values()] for _ in range(repeats)]
    # An image against itself costs as much as any other pair.
    each = np.min([[seconds for seconds, _ in run] for run in runs], axis=0) / (
        images * (images + 2)
    )
    gaps = [np.abs(matrix / runs[0][0][1] - 1).max() for _, matrix in runs[0]]
    if not gaps[1] < 1e-9:
        raise SystemExit(f"the two image kernels differ by {gaps[1]:.1e}")
    return [
        f"| {name} | {1e3 * seconds:.1f} | {each[0] / seconds:.1f}x | {gap:.0e} "
        f"| {seconds * CIFAR_PAIRS / 3600:,.0f} |"
        for name, seconds, gap in zip(contenders, each, gaps, strict=True)
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that it runs")
    quick = parser.parse_args(argv).quick
    most, side, repeats = (64, 22, 1) if quick else (512, 32, 3)
    torch.set_num_threads(1)
    with threadpool_limits(1), torch.inference_mode():
        print(f"### A learning curve up to n = {most}, with {len(RIDGE_GRID)} ridges\n")
        print(
            "| Group | Ridge | NumPy and scikit-learn, s | nstar, s | Speed-up "
            "| Largest difference |\n|---|---|---|---|---|---|"
        )
        for name, rule in product(CURVES, ("loo", "oracle")):
            print(curve_row(name, rule, most, repeats), flush=True)
        print(f"\n### The two-layer image kernel at {side} × {side} × 3\n")
        print(
            "| Version | ms a pair | Speed-up | Relative difference "
            "| Core-hours for CIFAR-10's pairs |\n|---|---|---|---|---|"
        )
        print("\n".join(image_rows(side, 8, repeats)))


if __name__ == "__main__":
    main()
