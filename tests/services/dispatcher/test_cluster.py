"""A head and nodes in processes of their own, which join and leave."""

import shutil
from pathlib import Path

import pytest

import nstar
from tests.support.cluster import RayCluster
from tests.support.lab import STAND_IN_GPUS, Lab
from tests.support.service import until
from tests.support.sweeps import tiny_spec

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def head():
    with RayCluster() as cluster:
        cluster.start(env={"RAY_health_check_period_ms": "500"})
        yield cluster


@pytest.fixture
def cluster(head):
    yield head
    for node in head.nodes[1:]:
        head.kill(node)


@pytest.fixture(scope="module")
def lab(head, tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab"), NSTAR_IDLE_SECONDS="3", **head.env) as lab:
        lab.dispatcher()
        yield lab


def waits_for(lab, sweep, words):
    return lab.until(sweep, lambda status: words in (status.waiting_for or "")).waiting_for


def test_nodes_join_mid_sweep_and_one_is_killed(cluster, lab, probe):
    probe.tell("hang")
    sweep = lab.submit(probe.spec(seeds=10))
    waits_for(lab, sweep, "needs 1 CPU; the cluster has 0, so it waits for nodes")
    until(lambda: lab.store.health()["workers"].detail == "the cluster has no node to train on")
    assert not lab.store.health()["workers"].up
    nodes = {}
    for name in ("doomed", "spared"):
        nodes[name] = cluster.add_node(env={"PROBE_NODE": name, "OMP_NUM_THREADS": "64"})
        assert probe.first_fit(node=name)["threads"] == 1
    cluster.kill(nodes["doomed"])
    probe.withdraw("hang")
    status = lab.wait(sweep)
    assert (status.state, status.trials.done, status.faults) == ("succeeded", 40, ())
    assert len(probe.fits(node="spared")) == 40
    until(lambda: not nodes["spared"].find("actor"), what="the idle worker to leave")


def test_whole_and_fractional_gpus_are_reserved_once_a_node_has_them(cluster, lab, probe):
    probe.tell("hang")
    whole = lab.submit(probe.gpu_spec("whole", 1))
    waits_for(lab, whole, "needs 1 GPU; the cluster has 0")
    node = cluster.add_node(cpus=1, gpus=2, env={"CUDA_VISIBLE_DEVICES": "0,1", **STAND_IN_GPUS})
    until(lambda: len(probe.fits()) == 2)
    assert sorted(fit["gpus"] for fit in probe.fits()) == ["0", "1"]
    probe.withdraw("hang")
    assert lab.wait(whole).state == "succeeded"

    probe.tell("hang")
    halves = lab.submit(probe.gpu_spec("half", 0.5))
    until(lambda: len(probe.fits(tag="half")) == 4)
    assert sorted(fit["gpus"] for fit in probe.fits(tag="half")) == ["0", "0", "1", "1"]
    probe.withdraw("hang")
    assert lab.wait(halves).state == "succeeded"
    until(lambda: not node.find("actor"), what="idle workers to give their GPUs back")


def test_jobs_that_would_not_fit_in_memory_together_take_turns(cluster, lab, probe):
    probe.tell("hang")
    cluster.add_node(cpus=2, memory=100_000)  # each job's estimate is 68 kB
    one = {"dims": [8], "samples": [200], "seeds": 1}
    first = lab.submit(probe.spec("first", **one))
    probe.first_fit()
    second = lab.submit(probe.spec("second", **one))
    waits_for(lab, second, "needs memory")
    assert len(probe.fits()) == 1
    probe.withdraw("hang")
    assert {lab.wait(sweep).state for sweep in (first, second)} == {"succeeded"}


def test_a_declared_gpu_counts_only_once_a_product_has_run_on_it(cluster, lab):
    import torch

    cluster.add_node(cpus=1, gpus=1)
    until(lambda: lab.store.figures().gpus == 1)
    arms = {
        name: {"model": {"kind": "fcn", "widths": [width]}, "training": {"steps": 5}}
        for name, width in (("narrow", 2), ("wide", 256))
    }
    status = lab.run(tiny_spec(dims=[1024]) | {"arms": arms, "samples": [8], "seeds": 2})
    assert (status.state, status.faults) == ("succeeded", ())
    assert "GPUs for each worker: narrow: 0, wide: auto." in [
        e.message for e in lab.store.events(status.id)
    ]
    real = torch.cuda.is_available()
    assert set(lab.store.table(status.id)["device"]) == {"cpu", "cuda" if real else "cpu"}
    assert any("No GPU can be used" in notice for notice in status.notices) != real
    assert real or not any(worker.gpus for worker in lab.workers())


def test_a_gpu_that_is_not_cudas_gets_no_work_and_its_node_still_trains(cluster, lab, probe):
    # As on a Mac, Ray counts a GPU and names no device to the worker that reserves it.
    cluster.add_node(cpus=1, gpus=1, env={"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"})
    status = lab.run(probe.gpu_spec("apple", 1))
    assert (status.state, status.faults) == ("succeeded", ())
    assert any("no CUDA device" in notice for notice in status.notices)
    assert {fit["gpus"] for fit in probe.fits()} == {""}


def test_a_node_with_another_nstar_is_refused_by_name(cluster, lab, probe, tmp_path):
    other = shutil.copytree(Path(nstar.__file__).parent, tmp_path / "other" / "nstar")
    with (other / "__init__.py").open("a") as module:
        module.write('__version__ = "0.0.1"\n')
    cluster.add_node(env={"PYTHONPATH": str(other.parent), "PROBE_NODE": "other"})
    sweep = lab.submit(probe.spec())
    reason = waits_for(lab, sweep, "refused")
    assert f"it has nstar 0.0.1, and the dispatcher has {nstar.__version__}" in reason
    cluster.add_node(env={"PROBE_NODE": "same"})
    assert lab.wait(sweep).state == "succeeded"
    assert {fit["node"] for fit in probe.fits()} == {"same"}


def test_sweeps_wait_for_a_head_that_is_down_and_the_urgent_one_goes_first(tmp_path, probe):
    with RayCluster() as cluster, Lab(tmp_path, **cluster.env) as lab:
        first = lab.dispatcher()
        sweeps = [lab.submit(probe.spec(str(i), priority=int(i == 19))) for i in range(20)]
        waits_for(lab, sweeps[-1], f"Ray at {cluster.address} does not answer")
        assert not lab.store.health()["workers"].up
        assert first.stop() == 0
        second = lab.dispatcher()
        head = cluster.start(cpus=1)
        assert {lab.wait(sweep).state for sweep in sweeps} == {"succeeded"}
        assert {fit["tag"] for fit in probe.fits()[:12]} == {"19"}
        assert "external connectivity" not in second.log
        cluster.kill(head)
        assert second.process.wait(30) == 1
