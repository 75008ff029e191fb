"""What ``cholesky.solve`` computes, by generated code, in float64 on one thread of a CPU.

It uses the widest vectors that the processor has, and spends almost nothing on a triangle's zeros.
"""

import hashlib
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from nstar.settings import load_settings
from nstar_workers.engines.fused.compiler import Compiled, load
from nstar_workers.engines.fused.cpu import Cpu, host
from nstar_workers.kernels import doubles, panel_code
from nstar_workers.kernels.cholesky import Solutions, least_pivots

# The compiler's cache knows only the fused engine's source, so ours goes in as an argument.
_VERSION = hashlib.sha256(
    b"".join(Path(str(module.__file__)).read_bytes() for module in (doubles, panel_code))
).hexdigest()


def solve(
    triangle: Sequence[Tensor],
    y: Tensor,
    ridges: Sequence[float],
    sizes: Sequence[int],
    *,
    cpu: Cpu | None = None,
) -> dict[int, Solutions]:
    """As ``cholesky.solve``, on a triangle in float64. ``cpu`` can narrow the host's."""
    cpu, folder = cpu or host(), load_settings().cache_folder
    factorise = load(folder, panel_code.factor_module, cpu, _VERSION)
    add_up = load(folder, panel_code.sums_module, cpu, _VERSION)
    height, width = panel_code.tile_shape(cpu)
    most, outputs = sizes[-1], y.shape[1]
    panels = -(-most // width)
    points = panels * width
    starts = [width**2 * p * (p + 1) // 2 for p in range(panels + 1)]
    places = torch.tensor([start + r for start in starts[:-1] for r in range(0, width, height)])
    gram = _in_panels(triangle, most, starts, width)
    least = least_pivots(torch.cat([rows[:, -len(rows) :].diagonal() for rows in triangle])[:most])
    labels = gram.new_zeros(points, outputs)
    labels[:most] = y[:most]

    firsts, cuts, targets, length = _cuts(sizes, width, outputs + 1)
    sums = gram.new_zeros(len(ridges), length)
    factor, scales = torch.empty_like(gram), gram.new_empty(points)
    inverse, identity = gram.new_empty(points, width), gram.new_zeros(width + 1, width)
    identity.diagonal(-1).fill_(1)

    sound_rows = []
    for ridge, own in zip(gram.new_tensor(ridges), sums, strict=True):
        _call(factorise, places, gram, factor, scales, ridge, panels)
        pivots = scales[:most].reciprocal()
        sound = int(((pivots > least) & pivots.isfinite()).cumprod(0).sum())
        sound_rows.append(sound)
        whole, rest = divmod(sound, width)
        if rest:
            # The rest of the last panel gets multiplied by zeros, which a NaN would survive.
            factor[starts[whole] : starts[whole + 1]].view(-1, width)[:, rest:] = 0
            scales[sound:] = 0
        arrays = places, factor, scales, identity, inverse, labels, firsts, cuts, own
        _call(add_up, *arrays, outputs, whole + bool(rest))

    solutions, reached = {}, torch.tensor(sound_rows)
    for n, target in targets.items():
        found = sums[:, target : target + n * (outputs + 1)].view(len(ridges), n, -1).mT
        solutions[n] = Solutions(
            found[:, :-1].contiguous(), found[:, -1].contiguous(), reached >= n
        )
    return solutions


def _in_panels(triangle: Sequence[Tensor], n: int, starts: Sequence[int], width: int) -> Tensor:
    gram = torch.zeros(starts[-1], dtype=torch.float64)
    for rows in triangle:
        first, end = rows.shape[1] - len(rows), min(rows.shape[1], n)
        for p in range(first // width, -(-end // width)):
            a, b = max(first, p * width), min(end, (p + 1) * width)
            panel = gram[starts[p] : starts[p + 1]].view(-1, width)
            panel[:b, a - p * width : b - p * width] = rows[a - first : b - first, :b].T
    return gram


def _cuts(
    sizes: Sequence[int], width: int, each: int
) -> tuple[Tensor, Tensor, dict[int, int], int]:
    """The tables of ``sums_module``, where each size's sums go, and the length of them all."""
    cuts: list[list[tuple[int, int]]] = [[] for _ in range(0, sizes[-1], width)]
    targets, length = {}, len(cuts) * width * each
    for n in sizes:
        p = (n - 1) // width
        cuts[p].append((n - p * width, length))
        targets[n] = length
        length += (p + 1) * width * each
    for own in cuts:
        own.append((width, 0))  # last, the whole panel joins the running sums
    firsts = torch.tensor([0, *accumulate(map(len, cuts))])
    return firsts, torch.tensor([cut for own in cuts for cut in own]), targets, length


def _call(function: Compiled, *arguments: Tensor | int) -> None:
    function(*(each.data_ptr() if isinstance(each, Tensor) else each for each in arguments))
