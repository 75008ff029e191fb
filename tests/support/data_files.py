"""Small data files, and a quick sweep on one."""

import numpy as np
from PIL import Image


def rows(seed):
    x = np.random.default_rng(seed).standard_normal((80, 3))
    return "".join(["a,b,y\n", *(f"{a:.4f},{b:.4f},{a - b + e:.4f}\n" for a, b, e in x)]).encode()


def table_spec(file, **fields):
    return {
        "name": "rows",
        "task": {"kind": "table", "file": str(file), **fields},
        "dims": [1, 2],
        "samples": [8, 16],
        "seeds": 3,
        "arms": {"linear": {"model": {"kind": "linear"}}},
    }


def write_pictures(folder, each=12):
    """Grey pictures of 4 × 4 pixels, in two classes."""
    rng = np.random.default_rng(0)
    for part in ("train/cat", "train/dog", "test/cat", "test/dog"):
        (folder / part).mkdir(parents=True)
        for number in range(each):
            pixels = rng.integers(0, 128, (4, 4), np.uint8) + 100 * part.endswith("dog")
            Image.fromarray(pixels.astype(np.uint8)).save(folder / part / f"{number}.png")
    return folder
