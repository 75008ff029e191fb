"""The engines' benchmark compares like with like."""

import pytest
import torch

from benchmarks import engines

TINY = ["--n", "80", "--steps", "10", "--seeds", "2", "--restarts", "2"]


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(engines, "SHORTEST_SECONDS", 1e-9)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_all_contenders_reach_the_same_errors(capsys):
    assert engines.main(["cnn:8", "lcn:8", "fcn:8", *TINY]) == 0
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if " d=8 " in line]
    assert [float(row[-2]) < 1e-4 for row in rows] == [True] * 3


def test_a_contender_that_trains_less_fails_the_run(monkeypatch, capsys):
    honest = engines.through_vmap

    def lazy(device, work):
        return honest(device, work.with_steps(1))

    monkeypatch.setattr(engines, "through_vmap", lazy)
    assert engines.main(["cnn:8", *TINY]) == 1
    assert "errors differ" in capsys.readouterr().err
