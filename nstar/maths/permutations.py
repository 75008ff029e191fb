"""Groups and sets of permutations, listed member by member.

A permutation is a row p with ``p[u] = sigma(u)``. It acts by ``(sigma.x)[p[u]] = x[u]``, so that
``<sigma.x, y> = <x, y[p]>``. Listings give up past a fixed size, and so are always quick.
"""

from collections import Counter
from functools import lru_cache
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

Permutations = NDArray[np.intp]
CycleType = tuple[tuple[int, int], ...]
"""Pairs of a cycle length and the number of such cycles."""

MOST_MEMBERS = 60_000
MOST_ENTRIES = 2**22
_MOST_PREFIXES = 200_000


def most_members(d: int) -> int:
    """The longest list of permutations of d coordinates that is ever built."""
    return max(1, min(MOST_MEMBERS, MOST_ENTRIES // d))


def shifts(d: int, step: int = 1) -> Permutations:
    """The rotations of d coordinates by multiples of ``step``."""
    return (np.arange(0, d, step)[:, None] + np.arange(d)) % d


def block_shifts(d: int, length: int) -> Permutations:
    """Every way to rotate each run of ``length`` coordinates on its own."""
    blocks = d // length
    amounts = np.arange(length**blocks)[:, None] // length ** np.arange(blocks) % length
    within = (amounts[:, :, None] + np.arange(length)) % length
    return (within + length * np.arange(blocks)[:, None]).reshape(-1, d)


@lru_cache(maxsize=8)
def closure(generators: tuple[tuple[int, ...], ...]) -> Permutations | None:
    """The group that the permutations generate, or None if it is too large to list.

    Dimino's algorithm: each generator extends the group so far by whole cosets.
    """
    d = len(generators[0])
    identity = tuple(range(d))
    members = {identity: None}
    used = []
    for generator in generators:
        if generator in members:
            continue
        used.append(itemgetter(*generator))
        subgroup, representatives = list(members), [identity]
        for representative in representatives:
            for times_generator in used:
                product = times_generator(representative)
                if product in members:
                    continue
                if len(members) + len(subgroup) > most_members(d):
                    return None
                representatives.append(product)
                members.update(dict.fromkeys(map(itemgetter(*product), subgroup)))
    # Sorted, so that the order of a sum does not depend on how the group was presented.
    return np.array(sorted(members), dtype=np.intp)


def rigid_steps(d: int, epsilon: int, cyclic: bool) -> tuple[int, ...]:
    """For an epsilon below 2, the steps ``p[u+1] - p[u]`` that occur. A member's are all equal."""
    return (1, 2) if cyclic and epsilon == 1 and d % 2 == 1 and d > 1 else (1,)


@lru_cache(maxsize=32)
def deformations(d: int, epsilon: int, cyclic: bool) -> Permutations | None:
    """The set G_epsilon, or None if it is too large to list.

    By the triangle inequality it is enough that each step ``p[u+1] - p[u]`` be within epsilon of 1.
    """
    if d > 24:
        return None
    gap = np.arange(d) - np.arange(d)[:, None] - 1
    allowed = (np.minimum(gap % d, -gap % d) if cyclic else np.abs(gap)) <= epsilon
    # A cyclic set is closed under shifts, so only the members that fix 0 are searched for.
    prefixes = np.arange(1 if cyclic else d, dtype=np.int8)[:, None]
    unused = prefixes != np.arange(d)
    for _ in range(d - 1):
        options = allowed[prefixes[:, -1]] & unused
        if np.count_nonzero(options) > _MOST_PREFIXES:
            return None
        parent, value = np.nonzero(options)
        prefixes = np.column_stack([prefixes[parent], value.astype(np.int8)])
        unused = unused[parent]
        unused[np.arange(len(value)), value] = False
    if cyclic:
        closed = prefixes[allowed[prefixes[:, -1], 0]]
        prefixes = ((closed + np.arange(d, dtype=np.int8)[:, None, None]) % d).reshape(-1, d)
    return prefixes.astype(np.intp) if len(prefixes) <= most_members(d) else None


def quotients(members: Permutations) -> tuple[Permutations, NDArray[np.intp]]:
    """The distinct ``tau^-1 sigma`` over all pairs of members, and how many pairs give each."""
    d = members.shape[1]
    small = np.min_scalar_type(d)
    products = np.argsort(members, axis=1).astype(small)[:, members].reshape(-1, d)
    rows = np.ascontiguousarray(products).view(f"V{d * small.itemsize}").ravel()
    _, first, counts = np.unique(rows, return_index=True, return_counts=True)
    return products[first].astype(np.intp), counts


def cycle_types(
    members: Permutations, counts: NDArray[np.intp] | None = None
) -> Counter[CycleType]:
    """How many members have each cycle type, each member standing for ``counts`` of them."""
    size, d = members.shape
    # Pointer doubling labels every coordinate with the least one in its cycle.
    jump = (members + d * np.arange(size)[:, None]).ravel().astype(np.int32)
    label = np.arange(size * d, dtype=np.int32)
    for _ in range((d - 1).bit_length()):
        label, jump = np.minimum(label, label[jump]), jump[jump]
    lengths = np.sort(np.bincount(label, minlength=size * d).reshape(size, d), axis=1)
    tally: Counter[bytes] = Counter()
    for row, count in zip(lengths, [1] * size if counts is None else counts.tolist(), strict=True):
        tally[row.tobytes()] += count
    types: Counter[CycleType] = Counter()
    for key, count in tally.items():
        cycles = Counter(np.frombuffer(key, dtype=lengths.dtype).tolist())
        types[tuple(item for item in cycles.items() if item[0])] = count
    return types
