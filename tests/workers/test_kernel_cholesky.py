"""The blocked solver, against NumPy."""

import numpy as np
import pytest
import torch

from nstar_workers.kernels.cholesky import solve
from nstar_workers.kernels.gram import blocks

RIDGES = [1e-3, 0.1, 3.0]


def problem(outputs):
    """The labels are not contiguous."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(362, 6))
    return np.exp(-np.square(x[:, None] - x).sum(axis=2) / 6), rng.normal(size=(outputs, 362)).T


def solved(matrix, y, sizes):
    n = sizes[-1]
    triangle = [torch.tensor(matrix)[a:b, :b] for a, b in blocks(n)]
    return solve(triangle, torch.from_numpy(y[:n]), RIDGES, sizes)


def assert_inverts(solutions, place, matrix, y, n):
    inverse = np.linalg.inv(matrix[:n, :n] + RIDGES[place] * np.eye(n))
    np.testing.assert_allclose(solutions.coefficients[place].T, inverse @ y[:n], atol=1e-8)
    np.testing.assert_allclose(solutions.inverse_diagonal[place], inverse.diagonal(), rtol=1e-9)


@pytest.mark.parametrize("outputs", [1, 3])
def test_solutions_agree_with_numpy_on_both_sides_of_every_edge(outputs):
    matrix, y = problem(outputs)
    sizes = [*range(1, 51), 64, 65, 257, 301]
    found = solved(matrix, y, sizes)
    assert list(found) == sizes
    for n, solutions in found.items():
        assert solutions.solved.all()
        for place in range(len(RIDGES)):
            assert_inverts(solutions, place, matrix, y, n)


def test_a_solution_does_not_depend_on_the_other_sizes():
    matrix, y = problem(2)
    for n, together in solved(matrix, y, [1, 7, 23, 24, 25, 96, 270, 301]).items():
        assert all(map(torch.equal, together, solved(matrix, y, [n])[n]))


@pytest.mark.parametrize("row", [0, 13, 23, 24, 280])
@pytest.mark.parametrize(("entry", "survives"), [(-1.0, True), (np.nan, False), (np.inf, False)])
def test_a_bad_pivot_spoils_no_earlier_row_and_no_other_ridge(row, entry, survives):
    matrix, y = problem(1)
    matrix[row, row] = entry
    for n, solutions in solved(matrix, y, [max(row, 1), row + 2, 301]).items():
        assert solutions.solved.tolist() == [n <= row, n <= row, n <= row or survives]
        for place in np.flatnonzero(solutions.solved.numpy()):
            assert_inverts(solutions, place, matrix, y, n)
