"""Compiled code on disk: reused when it is whole and current, and never needed."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from nstar.plugins import traces
from nstar_workers.engines.fused import binaries
from nstar_workers.engines.fused.binaries import cache_folder
from nstar_workers.engines.fused.codegen.cpu import host
from nstar_workers.engines.fused.engine import obstacle
from nstar_workers.engines.fused.program import program
from tests.support.compiled import assert_trains_as_torch, batch_of, gaussian, spec_of
from tests.support.module_blocks import Step
from tests.support.populations import STRIDED, case, fused

GIVEN = case(STRIDED["lcn-filter-5-one-layer"])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NSTAR_CACHE_DIR", str(tmp_path / "compiled"))
    cache_folder.cache_clear()
    yield tmp_path / "compiled"
    cache_folder.cache_clear()


@pytest.fixture
def compilations(monkeypatch):
    seen, compile_module = [], binaries.compile_module
    monkeypatch.setattr(binaries, "compile_module", lambda c: seen.append(c) or compile_module(c))
    return seen


def train_as_a_new_process(cpu=None):
    program.cache_clear()
    return GIVEN.train(partial(fused, cpu=cpu)).params


def test_a_second_process_compiles_nothing(folder, compilations):
    first = train_as_a_new_process()
    assert len(compilations) == len(list(folder.iterdir())) == 2
    np.testing.assert_array_equal(train_as_a_new_process(), first)
    assert len(compilations) == 2


def test_a_process_with_a_patched_library_leaves_no_code_for_others(folder, monkeypatch):
    for stock in ("_settings", "_libraries", "_environment"):
        monkeypatch.setattr(traces, stock, {})
    traces.take_stock()
    monkeypatch.setattr(np, "zeros", partial(np.zeros))
    train_as_a_new_process()
    assert not folder.exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[: len(own) // 2],
        lambda own, other: own[:200] + bytes([own[200] ^ 1]) + own[201:],
        lambda own, other: other,
    ],
    ids=["empty", "cut", "flipped-bit", "another-file"],
)
def test_a_damaged_file_is_replaced(folder, damage):
    first = train_as_a_new_process()
    path, other = folder.iterdir()
    whole = path.read_bytes()
    path.write_bytes(damage(whole, other.read_bytes()))
    np.testing.assert_array_equal(train_as_a_new_process(), first)
    assert path.read_bytes() == whole


def test_a_folder_that_cannot_be_made_costs_only_time(folder):
    folder.write_text("a file is in the way")
    assert np.isfinite(train_as_a_new_process()).all()


def test_a_failed_write_leaves_nothing_behind(folder):
    first = train_as_a_new_process()
    paths = sorted(folder.iterdir())
    paths[0].unlink()
    paths[0].mkdir()
    np.testing.assert_array_equal(train_as_a_new_process(), first)
    assert sorted(folder.iterdir()) == paths


def test_another_processor_or_generator_gets_its_own_code(folder, compilations, monkeypatch):
    train_as_a_new_process()
    train_as_a_new_process(replace(host(), name="generic"))
    assert len(compilations) == 4
    monkeypatch.setattr(binaries, "_VERSION", "next")
    train_as_a_new_process()
    assert len(compilations) == 6


def scaled(number, table):
    def build():
        return Step(
            lambda m, x: m.linear(x * m.table) * number,
            linear=nn.Linear(2, 1),
            table=nn.Buffer(torch.tensor(table)),
        )

    return spec_of(build, gaussian(2), optimizer="sgd", momentum=0.5)


def test_code_is_kept_by_what_the_module_computes(folder):
    assert obstacle(scaled(2.0, [1.0, 3.0])) is obstacle(scaled(2.0, [1.0, 3.0])) is None
    assert len(list(folder.iterdir())) == 2
    # These edits are too small for the check against torch to notice stale code.
    for count, edited in ((4, scaled(2.0001, [1.0, 3.0])), (6, scaled(2.0, [1.0, 3.0001]))):
        assert_trains_as_torch(batch_of(edited, gaussian(2), [20]))
        assert len(list(folder.iterdir())) == count


def test_rates_lengths_and_strengths_share_their_code(folder, compilations):
    for steps, strength in ((3, 0.1), (9, 0.2)):
        settings = dict.fromkeys(("clip_norm", "penalty", "weight_decay"), strength)
        case(GIVEN.architecture, lr=strength, steps=steps, **settings).train(fused)
    assert len(compilations) == 2


def test_threads_can_compile_and_train_at_once(folder):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: train_as_a_new_process(), range(4)))
    np.testing.assert_array_equal(results, [results[0]] * 4)
    assert [path.suffix for path in folder.iterdir()] == [".bin", ".bin"]
