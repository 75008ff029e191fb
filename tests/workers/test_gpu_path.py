"""As much of the GPU path as a CPU can show, and the rest where there is a GPU."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from nstar import SweepSpec
from nstar.trials import Job
from nstar_workers.engines import choice, cohort, devices
from nstar_workers.engines.batched import engine as batched
from nstar_workers.engines.batched import network
from nstar_workers.jobs import prepare, run_job
from tests.support.conformance import assert_trains_as_autograd
from tests.support.gpus import needs_gpu, needs_interpreter, needs_triton
from tests.support.graphs import Graph, imitate_graphs
from tests.support.populations import ARCHITECTURES, STRIDED, case, dense, local

EVERYTHING = {"output_bound": 1.0, "loss_bound": 1.5, "penalty": 0.02, "weight_decay": 0.05}
EVERYTHING |= {"clip_norm": 0.2}
ROOT = Path(__file__).parents[2]


def recipe(device="cpu", model=None, **training):
    model = model or {"kind": "cnn", "activations": "relu2"}
    arm = {"model": model, "training": {"steps": 8, "restarts": 6} | training}
    spec = {"name": "x", "task": {"kind": "separation"}, "dims": [8], "arms": {"a": arm}}
    return SweepSpec.model_validate(spec | {"test_samples": 100}).recipe("a", 8, device=device)


def measurements(job):
    return [replace(record, seconds=0) for record in run_job(job)]


@pytest.mark.parametrize("name", ["cnn", "lcn", "fcn", "cnn-max", "lcn-average", "cnn-none"])
def test_a_captured_step_replays_to_the_same_result(monkeypatch, name):
    given = case(ARCHITECTURES[name], n=(5, 21), steps=9, **EVERYTHING)
    monkeypatch.setattr(cohort, "STRETCH", 4)
    expected = given.train(batched.BatchedEngine(device="cpu"), (2, 9))

    class Graphed(batched.BatchedEngine):
        def _cohort(self, *arguments):
            made = super()._cohort(*arguments)
            made._replayed = devices.Replayed()
            return made

    imitate_graphs(monkeypatch)
    found = given.train(Graphed(device="cpu"), (2, 9))
    assert Graph.replays == 9 - devices.WARM_UP_CALLS
    np.testing.assert_array_equal(found.population.params, expected.population.params)
    np.testing.assert_array_equal(found.loss, expected.loss)


@pytest.mark.parametrize("name", ["cnn", "lcn-max"])
def test_steps_need_nothing_from_the_host(name):
    # Tensors on the meta device have no values to read, and do not mix with the CPU's.
    given = case(ARCHITECTURES[name], **EVERYTHING)
    pool = cohort.Pool.of(given.data, torch.device("meta"))
    nets = batched.BatchedCohort(
        given.architecture, given.training, given.population, pool, root_seed=0
    )
    assert nets.advance(0, 1).is_meta


def test_cells_of_different_n_share_a_batch_that_is_sized_to_the_free_memory(monkeypatch):
    net, engine = STRIDED["cnn"], batched.BatchedEngine(device="cuda")
    batch_sizes = np.array([3, 20, 64] * 4)

    def sizes(free_nets):
        free = free_nets * batched._net_bytes(net, 64) / devices.USABLE_SHARE
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 80e9))
        return [len(rows) for rows in engine._groups(net, batch_sizes)]

    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 0)
    assert (sizes(100), sizes(5), sizes(0)) == ([12], [4, 4, 4], [1] * 12)

    class Together(batched.BatchedEngine):
        def _groups(self, architecture, batch_sizes):
            yield np.arange(len(batch_sizes))

    assert_trains_as_autograd(Together(device="cpu"), case(net, n=(3, 20, 70), batch_size=64))


def test_a_batch_that_runs_out_of_memory_splits_and_gives_the_same_results(monkeypatch):
    job = Job(recipe=recipe(engine="batched"), trials=((20, 0), (100, 0), (100, 1)))
    expected, forward, sizes, most = measurements(job), network.forward, [], 4

    def cramped(architecture, params, x):
        sizes.append(len(params))
        if len(params) > most:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return forward(architecture, params, x)

    monkeypatch.setattr(network, "forward", cramped)
    assert measurements(job) == expected
    assert max(sizes) == 12
    most = 0
    with pytest.raises(MemoryError, match="Tried to allocate"):
        run_job(job)


def test_only_a_lack_of_memory_counts_as_one():
    with pytest.raises(MemoryError), devices.memory_errors():
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="size"), devices.memory_errors():
        torch.ones(2) + torch.ones(3)


@needs_triton
@needs_interpreter
@pytest.mark.parametrize(
    ("net", "tile"),
    [
        (local("cnn", 12, filter=3, depth=1, channels=3), 32),
        (local("lcn", 4, channels=(3, 3), activations="relu2"), 64),
        (dense(5, widths=(3,), activations="square"), 32),
        (local("cnn", 256, filter=16, channels=(5, 3)), None),
    ],
)
def test_the_kernel_keeps_within_its_memory_on_nets_of_many_tiles(monkeypatch, net, tile):
    from triton.runtime.interpreter import InterpreterBuilder

    from nstar_workers.engines.triton import engine

    spans = []

    class Watched(engine.TritonCohort):
        def take_steps(self, first, count):
            tensors = filter(torch.is_tensor, self.arguments.values())
            spans[:] = [(t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors]
            self.arguments["scratch"].fill_(np.nan)  # nothing may be read before it is written
            self.arguments["all_gradients"].fill_(np.nan)
            super().take_steps(first, count)

    def checked(original, mask_at):
        def access(builder, pointers, *rest):
            used = pointers.data[rest[mask_at].data]
            assert any(((start <= used) & (used < end)).all() for start, end in spans)
            return original(builder, pointers, *rest)

        return access

    monkeypatch.setattr(engine, "TritonCohort", Watched)
    for name, mask_at in (("create_masked_load", 0), ("create_masked_store", 1)):
        monkeypatch.setattr(
            InterpreterBuilder, name, checked(getattr(InterpreterBuilder, name), mask_at)
        )
    given = case(net, n=(21,), steps=2, **EVERYTHING)
    assert_trains_as_autograd(engine.TritonEngine(device="cpu", tile=tile or engine.TILE), given)
    assert spans


@needs_triton
@needs_interpreter
def test_a_barrier_stands_between_any_two_accesses_that_could_race(monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    from nstar_workers.engines.triton import TritonEngine

    read, written, barriers = set(), set(), []
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def loading(builder, pointers, mask, *rest):
        places = set(pointers.data[mask.data].tolist())
        assert not places & written
        read.update(places)
        return load(builder, pointers, mask, *rest)

    def storing(builder, pointers, value, mask, *rest):
        places = set(pointers.data[mask.data].tolist())
        assert not places & (read | written)
        written.update(places)
        return store(builder, pointers, value, mask, *rest)

    def barrier(builder):
        barriers.append(len(written))
        read.clear()
        written.clear()

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", loading)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", storing)
    monkeypatch.setattr(InterpreterBuilder, "create_barrier", barrier)
    given = case(local("cnn", 4, channels=3), n=(70,), batch_size=70, steps=2, **EVERYTHING)
    given.train(TritonEngine(device="cpu"))
    assert any(barriers)


@needs_triton
def test_the_kernel_compiles_for_an_h100(tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.triton_build", "cnn:adam", "fcn-wide:sgd"]
    output = subprocess.check_output(command, env=env, cwd=ROOT, text=True)
    builds = [json.loads(line) for line in output.splitlines()]
    assert len(builds) == 2
    for build in builds:
        assert ".target sm_90" in build["ptx"]
        assert "bar.sync" in build["ptx"]
        assert "ld.global.nc" not in build["ptx"], "such loads may miss the program's own writes"
        assert build["shared_bytes"] <= 48 * 1024


class TestAuto:
    """The choice is made as on a GPU, with the interpreter in its place."""

    @pytest.fixture
    def unsettled(self):
        return replace(recipe(model={"kind": "cnn", "filter": 8}), engine="auto")

    @needs_triton
    @needs_interpreter
    def test_it_takes_a_kernel_that_passes(self, unsettled):
        assert prepare(unsettled).engine == "triton"

    @pytest.mark.parametrize(
        ("flaw", "complaint"),
        [
            ("rate", "steps differ"),
            ("race", "two runs"),
            ("nan", "two runs"),
            ("crash", "compiler"),
        ],
    )
    def test_it_leaves_one_that_does_not(self, unsettled, monkeypatch, caplog, flaw, complaint):
        rng = np.random.default_rng(0)

        class Flawed(batched.BatchedEngine):
            def train(self, net, training, population, *arguments, **options):
                if flaw == "crash":
                    raise RuntimeError("Failed to find C compiler")
                factor = {"rate": 1.05, "race": 1 + 1e-3 * rng.random(), "nan": np.nan}[flaw]
                population = replace(population, lr=population.lr * factor)
                return super().train(net, training, population, *arguments, **options)

        engines = {"triton": Flawed(device="cpu"), "batched": batched.BatchedEngine(device="cpu")}
        monkeypatch.setattr(choice, "engine", lambda name, device: engines[name])
        assert prepare(unsettled).engine == "batched"
        assert complaint in caplog.text

    def test_it_leaves_wide_layers_to_the_batched_engine(self, caplog):
        wide = replace(recipe(model={"kind": "fcn", "widths": [256, 256]}), engine="auto")
        assert (prepare(wide).engine, caplog.text) == ("batched", "")


@needs_gpu
@pytest.mark.parametrize("name", ["batched", pytest.param("auto", marks=needs_triton)])
def test_trials_on_a_gpu_are_those_on_a_cpu_up_to_rounding(name):
    on_gpu = prepare(recipe("cuda", engine=name, steps=40))
    assert on_gpu.engine == {"auto": "triton"}.get(name, name)
    trials = ((20, 0), (100, 0), (100, 1))
    found = run_job(Job(recipe=on_gpu, trials=trials))
    expected = run_job(Job(recipe=recipe(engine="batched", steps=40), trials=trials))
    assert [r.test_error for r in found] == pytest.approx([r.test_error for r in expected], 1e-2)


def test_the_gpu_benchmark_needs_only_torch_numpy_and_pydantic():
    absent = [
        "yaml",
        "scipy",
        "pandas",
        "sklearn",
        "llvmlite",
        "pydantic_settings",
        "ray",
        "triton",
    ]
    script = f"""if True:
        import runpy, sys
        sys.modules.update(dict.fromkeys({absent}))
        runpy.run_module("benchmarks.gpu", run_name="__main__")
    """
    options = ["cnn:8", "--device", "cpu", "--steps", "4", "--nets", "4"]
    output = subprocess.check_output([sys.executable, "-c", script, *options], cwd=ROOT, text=True)
    assert "| CNN d=8 | 4 |" in output
