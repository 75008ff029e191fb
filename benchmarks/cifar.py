"""What anchors and JPEG cost on CIFAR-10: ``python -m benchmarks.cifar FILE``.

FILE is anything that the `images` task reads. Its test images are not used: 5,000 of its training
images are held out. Features go to `NSTAR_HOME`.
"""

import argparse
import io
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import nstar
from nstar.data.files import digest
from nstar.data.images import read_images

HELD_OUT, D = 5000, 3072
SIZES = (10_000, 45_000)
SETTINGS = {
    "[128, 512]": ((128, 512), 3),
    "[128, 512], compressed again": ((128, 512), 3),
    "[128, 512], 5 × 5": ((128, 512), 5),
    "[128, 1024]": ((128, 1024), 3),
    "[128, 2048]": ((128, 2048), 3),
}
"""Exp/Exp's anchors, and the side of its second layer's patches."""

Pixels = NDArray[np.uint8]


def compressed(image: Pixels) -> Pixels:
    """By JPEG at quality 75, on blocks that lie across those of an earlier compression."""
    file, padded = io.BytesIO(), np.pad(image, ((4, 4), (4, 4), (0, 0)), mode="symmetric")
    Image.fromarray(padded).save(file, "JPEG", quality=75)
    return np.asarray(Image.open(file))[4:-4, 4:-4]


def accuracies(kernel: dict[str, object], x: Pixels, y: NDArray[np.intp]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        file, (x_test, x_train), (y_test, y_train) = (
            Path(folder, "held-out.npz"),
            *(np.split(each, [HELD_OUT]) for each in (x, y)),
        )
        np.savez(file, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
        arm = {"model": {"kind": "image_kernel", **kernel}, "training": {"dtype": "float32"}}
        spec = {"name": "held-out", "task": {"kind": "images", "file": str(file)}, "dims": [D]}
        spec |= {"samples": SIZES, "seeds": 1, "test_samples": HELD_OUT, "arms": {"exp-exp": arm}}
        return list(1 - nstar.run(spec, progress=False).trials.sort_values("n").test_error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=SETTINGS)
    options = parser.parse_args()
    images = read_images(digest(options.file), lambda: options.file)
    order = np.random.default_rng(0).permutation(len(images.x) - images.test_rows)
    x, y = images.x[order], images.y[order]
    print("| Anchors |", *(f"n = {n:,} |" for n in SIZES), "\n|---|--:|--:|")
    for name in options.only:
        anchors, patch = SETTINGS[name]
        kernel = {"anchors": anchors, "layers": [{"pooling": 2}, {"patch": patch, "pooling": 5}]}
        own = np.stack(list(map(compressed, x))) if "compressed" in name else x
        found = (f"{each:.1%} |" for each in accuracies(kernel, own, y))
        print(f"| {name} |", *found, flush=True)


if __name__ == "__main__":
    main()
