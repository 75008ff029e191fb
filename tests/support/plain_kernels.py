"""Each kernel written straight from its definition, in NumPy, with no shortcut.

The tests check nstar against these, and the benchmarks time it against them.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

FLOOR = 1e-6


def unit(x):
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), FLOOR)


def group_average(kappa, members, x, y):
    """The mean over sigma of kappa(<sigma.x, y>)."""
    x, y = unit(x), unit(y)
    total = np.zeros((len(x), len(y)))
    for member in members:
        total += kappa(x @ y[:, member].T)
    return total / len(members)


def two_sided_average(kappa, members, x, y):
    moved = (y[:, np.argsort(member)] for member in members)
    return np.mean([group_average(kappa, members, x, each) for each in moved], axis=0)


def convolutional(kappa, x, y, *, patch, stride, first, second=None, second_patch=None):
    """One pair of inputs. ``first`` and ``second`` are filters, with a weight for each position."""
    ours, theirs = (
        unit(np.array([np.roll(z, -start)[:patch] for start in range(0, len(z), stride)]))
        for z in (x, y)
    )

    def pooled(matrix, taps):
        pooling = np.array([np.roll(taps, v) for v in range(len(taps))]).T
        return pooling @ matrix @ pooling.T

    products = pooled(kappa(ours @ theirs.T), first)
    if second is None:
        return np.trace(products)
    patches = sum(np.roll(products, (-p, -p), axis=(0, 1)) for p in range(second_patch))
    return np.trace(pooled(patches**2, second))


def whitened(image):
    """One image ``[height, width, channels]``."""
    height, width, _ = image.shape

    def rebuilt(patches):
        total, overlaps = np.zeros_like(image), np.zeros((height, width, 1))
        for i, j in np.ndindex(3, 3):
            total[i : i + height - 2, j : j + width - 2] += patches[..., i, j]
            overlaps[i : i + height - 2, j : j + width - 2] += 1
        return total / overlaps

    patches = sliding_window_view(image, (3, 3), axis=(0, 1))
    centred = rebuilt(patches - patches.mean(axis=(3, 4), keepdims=True))
    patches = sliding_window_view(centred, (3, 3), axis=(0, 1))
    rows = patches.reshape((height - 2) * (width - 2), -1)
    energies, directions = np.linalg.eigh(rows.T @ rows)
    kept = energies > 1e-16 * energies.max()
    transform = directions[:, kept] * energies[kept] ** -0.25 @ directions[:, kept].T
    return rebuilt((rows @ transform).reshape(patches.shape))


def pooling_matrix(pooling, side):
    if pooling == "none":
        return np.eye(side)
    if pooling == "global":
        return np.ones((1, side)) / side
    taps = np.exp(-(np.arange(-pooling, pooling + 1) ** 2) / pooling**2)
    matrix = np.zeros((side // pooling - 1, side + len(taps)))
    for j, row in enumerate(matrix):
        row[pooling * j : pooling * j + len(taps)] = taps / taps.sum()
    return matrix[:, :side]


def _image_layers(x, y, layers, norms):
    """Runs the layers on one pair. With ``norms`` None, y is x, and its norms are found."""
    state = np.tensordot(x, y, axes=(2, 2))
    found = []
    for place, (kappa, patch, pooling) in enumerate(layers):
        height, width = state.shape[:2]
        padded = np.pad(state, patch // 2)
        products = np.zeros_like(state)
        for i, j in np.ndindex(patch, patch):
            products += padded[i : i + height, j : j + width, i : i + height, j : j + width]
        if norms is None:
            found.append(np.sqrt(np.maximum(np.einsum("ijij->ij", products), 0)))
        ours, theirs = (found[-1],) * 2 if norms is None else (each[place] for each in norms)
        floored = np.multiply.outer(np.maximum(ours, FLOOR), np.maximum(theirs, FLOOR))
        state = np.multiply.outer(ours, theirs) * kappa(products / floored)
        for side in (height, width) * 2:  # each product moves the pooled axis to the end
            state = np.tensordot(state, pooling_matrix(pooling, side), axes=(0, 1))
    return np.einsum("ijij", state), found


def image_kernel(layers, xs, ys):
    """Between two lists of images. A layer is ``(kappa, patch, pooling)``."""
    ours, theirs = ([(z, _image_layers(z, z, layers, None)[1]) for z in zs] for zs in (xs, ys))
    return np.array([[_image_layers(x, y, layers, (a, b))[0] for y, b in theirs] for x, a in ours])
