"""Kernels with anchors: image features against plain torch, and a curve against scikit-learn.

Run from the repository's root: ``python -m benchmarks.anchors``. Times are CPU time on one thread.
It exits with 1 if a target is missed.
"""

import argparse
import math
import resource
import sys
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_limits

from benchmarks.kernels import cpu_seconds, nstar_curve
from benchmarks.peak import multiply_adds_per_second
from nstar.spec.image_costs import tile_products, tile_side
from nstar.spec.recipe import Recipe
from nstar_workers.datasets import Dataset
from nstar_workers.engines.fused.codegen.cpu import host
from nstar_workers.kernels.cosines import unit
from nstar_workers.kernels.image_features import ImageFeatures
from tests.support.kernels import KAPPAS, model, recipe, task
from tests.support.plain_features import PlainFeatures

D, DEGREE, RIDGE = 12, 3, 0.1


def refitted_curve(arm: Recipe, sizes: Sequence[int]) -> list[float]:
    """On the unit sphere, the exp kappa is scikit-learn's Gaussian kernel."""
    data, errors = Dataset(arm, 0), []
    for n in sizes:
        x, y = (np.asarray(part, dtype=np.float64) for part in data.train(n))
        features = Nystroem(gamma=DEGREE / 2, n_components=arm.model.anchors, random_state=0)
        fit = Ridge(alpha=RIDGE, fit_intercept=False, copy_X=False)
        fit.fit(features.fit_transform(x), y)
        errors.append(data.test_error(fit.predict(features.transform(data.test().x))))
    return errors


def curve(anchors: int, most: int) -> bool:
    """At the sizes of the search's ladder, which rise by √2."""
    arm = recipe(
        task("invariant", group={"kind": "cyclic"}, degree=DEGREE, noise=0.3),
        model("kernel", kappa={"kind": "exp", "sigma": DEGREE**-0.5}, anchors=anchors),
        D,
        test_samples=4096,
        ridge=RIDGE,
    )
    steps = int(2 * math.log2(most / anchors))
    sizes = [round(most / 2 ** (step / 2)) for step in reversed(range(steps))]
    fast, found = cpu_seconds(partial(nstar_curve, arm, sizes, 0))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    slow, expected = cpu_seconds(partial(refitted_curve, arm, sizes))
    ratio = float(np.exp(np.mean(np.log(np.divide(found, expected)))))
    print(f"### A curve of {len(sizes)} sizes up to n = {most:,}, with {anchors:,} anchors\n")
    print("| | Seconds | Error at the largest n |\n|---|---|---|")
    for name, seconds, errors in (("scikit-learn", slow, expected), ("nstar", fast, found)):
        print(f"| {name} | {seconds:.1f} | {errors[-1]:.5f} |")
    print(f"\n{slow / fast:.1f}x, in {peak / 1e9:.2f} GB, at {ratio:.3f} times the error.\n")
    return slow >= 3 * fast and peak < 2e9 and ratio < 1.05


def features(counts: tuple[int, int], images: int) -> bool:
    """The least of three turns each. The values of images and anchors do not affect the time."""
    torch.manual_seed(0)
    x, first = torch.rand(images, 3072, dtype=torch.float64), {"pooling": 2}
    anchors = [unit(torch.randn(m, 9 * c)) for m, c in zip(counts, (3, counts[0]), strict=True)]
    rows = [
        model("image_kernel", layers=[first, {"kappa": KAPPAS[k], "pooling": 5}], anchors=counts)
        for k in ("exp", "poly3", "poly2", "lin")
    ]
    contenders = {
        "Plain torch": PlainFeatures(rows[0], 3072, anchors),
        "nstar": ImageFeatures(rows[:1], 3072, anchors).first,
        "nstar, four rows together": ImageFeatures(rows, 3072, anchors).first,
    }
    runs = [[cpu_seconds(partial(each, x)) for each in contenders.values()] for _ in range(3)]
    plain, ours = (found.double() @ found.double().T for _, found in runs[0][:2])
    if not (gap := float((ours / plain - 1).abs().max())) < 1e-3:
        raise SystemExit(f"the two sets of features have products that differ by {gap:.1e}")
    each = np.min([[seconds for seconds, _ in run] for run in runs], axis=0) / images
    print(f"### Features of a 32 × 32 × 3 image, with anchors {list(counts)}\n")
    print("| | ms an image | Speed-up |\n|---|---|---|")
    for name, seconds in zip(contenders, each, strict=True):
        print(f"| {name} | {1e3 * seconds:.1f} | {each[0] / seconds:.1f}x |")
    peak = multiply_adds_per_second(host()) * each[1]
    tiled = tile_products(tile_side(3, counts[0], (15, 15)), 3, (15, 15))
    done, direct = (products * math.prod(counts) / peak for products in (tiled, 9 * 15 * 15))
    print(f"\nThe second layer's products alone are {done:.0%} of the core's peak over that time,")
    print(f"and would be {direct:.0%} if they were done directly.\n")
    return bool(each[0] >= 2 * each[1])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("curve", "features"))
    only = parser.parse_args(argv).only
    torch.set_num_threads(1)
    with threadpool_limits(1), torch.inference_mode():
        met = only == "features" or curve(1000, 200_000)  # first, as it reads the peak of memory
        met &= only == "curve" or features((256, 2048), 128)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
