"""What one arm's code does to its process stays there, and ends with it."""

import psutil

from nstar_services.executors.slots import WARM_PER_CPU
from tests.support.plugins import write
from tests.support.service import alive, until
from tests.support.sweeps import tiny_spec

ARMS = """
    import os
    import torch

    @nstar.model("net")
    def net(d, vandal: bool = False) -> torch.nn.Module:
        if vandal:
            torch.set_default_dtype(torch.float64)
            os.environ["WIDTH"] = "1"
            np.linalg.solve = np.linalg.lstsq = np.linalg.svd = np.linalg.eigh = None
            torch.manual_seed = lambda seed: None
        width = int(os.environ.get("WIDTH", 8))
        layers = torch.nn.Linear(d, width), torch.nn.Tanh(), torch.nn.Linear(width, 1)
        return torch.nn.Sequential(*layers).float()
"""


def test_an_arm_that_changes_globals_changes_no_other_arm(lab, tmp_path):
    manifest = lab.publish(write(tmp_path, ARMS))
    training = {"steps": 20, "restarts": 1}
    honest = tiny_spec()["arms"] | {
        "net": {"model": {"kind": "net"}, "training": training},
        "linear": {"model": {"kind": "linear"}},
    }
    vandal = {"model": {"kind": "net", "vandal": True}, "training": training}
    sizes = {"dims": [8, 16], "samples": [32, 64], "root_seed": 41}

    def run(arms):
        status = lab.wait(lab.submit(tiny_spec(arms=arms, **sizes), manifest))
        assert (status.state, status.trials.cached) == ("succeeded", 0), status.faults
        table = lab.measurements(status.id).query("arm != 'vandal'")
        return status.id, table[["arm", "d", "n", "seed", "train_error", "test_error"]]

    first, expected = run(honest)
    lab.forget(first)
    run({"vandal": vandal | {"training": training | {"steps": 10}}})
    assert run({**honest, "vandal": vandal})[1].equals(expected)


def test_each_arm_keeps_a_process_of_its_own_and_only_a_few_are_kept(lab, probe):
    def spec(count, **changes):
        arms = {f"{count}-{i}": probe.spec(f"{count}-{i}")["arms"]["probe"] for i in range(count)}
        return probe.spec(arms=arms, **changes)

    def pids(count):
        return [{fit["pid"] for fit in probe.fits(tag=f"{count}-{i}")} for i in range(count)]

    assert lab.run(spec(2)).state == "succeeded"
    assert [len(own) for own in pids(2)] == [1, 1]
    until(lambda: not any(map(psutil.pid_exists, set().union(*pids(2)))), what="their release")

    probe.tell("hang")
    sweep = lab.submit(spec(count := WARM_PER_CPU + 2, dims=[8], seeds=1))
    until(lambda: any(pids(count)))  # by when each arm has been examined
    assert len(lab.command.find("worker")) == WARM_PER_CPU
    probe.withdraw("hang")
    assert lab.wait(sweep).state == "succeeded"
    assert len(set().union(*pids(count))) == sum(map(len, pids(count))) >= count


def test_what_a_worker_forks_ends_with_it(lab, probe):
    probe.tell("fork")
    probe.tell("hang")
    sweep = lab.submit(probe.spec())
    first = until(psutil.Process(probe.first_fit()["pid"]).children)
    first[0].parent().kill()
    second = until(psutil.Process(until(lambda: probe.fits()[1:])[0]["pid"]).children)
    assert not alive(first)
    lab.store.cancel(sweep)
    until(lambda: not alive(second), seconds=30)


def test_a_warm_parent_that_is_killed_costs_no_trial(lab, probe):
    probe.tell("hang")
    before = lab.submit(probe.spec("before"))
    psutil.Process(probe.first_fit()["pid"]).parent().parent().kill()
    probe.withdraw("hang")
    assert lab.wait(before).state == "succeeded"
    status = lab.run(probe.spec("after"))
    assert (status.state, status.faults, len(probe.fits(tag="after"))) == ("succeeded", (), 12)
