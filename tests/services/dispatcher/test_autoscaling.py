"""Ray's autoscaler adds the nodes that sweeps could use, and takes them away after them."""

import pytest

from tests.support.cluster import RayCluster
from tests.support.lab import STAND_IN_GPUS, Lab
from tests.support.service import until


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_cluster_grows_from_no_workers_and_shrinks_again(tmp_path, probe, version):
    def size():
        figures = lab.store.figures()
        return figures.cpus, figures.gpus

    with RayCluster() as cluster, Lab(tmp_path, NSTAR_IDLE_SECONDS="1", **cluster.env) as lab:
        head = cluster.start_autoscaling(version, env=STAND_IN_GPUS)
        probe.tell("hang")
        sweeps = [lab.submit(probe.spec("cpu", seeds=10)), lab.submit(probe.gpu_spec("gpu", 1))]
        lab.dispatcher()
        until(lambda: size() == (2, 1), what="as many nodes as the autoscaler may start")
        until(lambda: len({fit["pid"] for fit in probe.fits(tag="cpu")}) == 2, what="two jobs")
        assert probe.first_fit(tag="gpu")["gpus"] == "0"
        probe.withdraw("hang")
        assert [lab.wait(sweep).state for sweep in sweeps] == ["succeeded"] * 2
        until(lambda: size() == (0, 0) and len(head.find("raylet")) == 1, what="the nodes to go")
