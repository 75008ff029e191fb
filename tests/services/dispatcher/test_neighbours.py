"""Code that hangs, crashes, leaks or meddles stalls no other sweep, and its status says where."""

from itertools import count

import psutil
import pytest

from tests.support.lab import Lab
from tests.support.neighbourhood import CULPRITS, PLUGIN, bad_spec, names, small_spec
from tests.support.service import alive, until
from tests.support.sweeps import tiny_spec

_SEEDS = count()
LOCAL = pytest.mark.parametrize("service", ["local"], indirect=True)
"""For variants, and what the acceptance test shows on Ray."""


@pytest.fixture(scope="module", params=["local", pytest.param("ray", marks=pytest.mark.slow)])
def service(tmp_path_factory, request):
    settings = {"NSTAR_WORKERS": "1", "NSTAR_SLICE_SECONDS": "0.5"}
    with Lab(tmp_path_factory.mktemp("lab"), request.param, **settings) as lab:
        lab.command, lab.manifest = lab.dispatcher(), lab.publish(PLUGIN)
        yield lab


@pytest.fixture
def submit(lab, tmp_path):
    return lambda kind, *manner, **changes: lab.submit(
        bad_spec(kind, tmp_path, *manner, **changes), lab.manifest
    )


def quick(**changes):
    arms = {"linear": {"model": {"kind": "linear"}}}
    return tiny_spec(arms=arms, dims=[8], samples=[16], root_seed=next(_SEEDS), **changes)


def signed(folder, name):
    """The ids of the processes in each fit so far."""
    text = until(lambda: (folder / name).exists() and (folder / name).read_text())
    return [list(map(int, line.split())) for line in text.splitlines()]


def stopped(processes):
    return all(process.status() == psutil.STATUS_STOPPED for process in processes)


def test_a_long_job_makes_way_whatever_its_priority_and_keeps_its_work(lab, submit, tmp_path):
    long = submit("sleeper", priority=10)
    [[pid]] = signed(tmp_path, "Sleeper")
    assert lab.run(quick(priority=-10)).state == "succeeded"
    lab.until(long, lambda status: names(status, *CULPRITS["sleeper"]))
    (tmp_path / "gate").touch()
    status = lab.wait(long)
    assert (status.state, status.waiting_for, status.faults) == ("succeeded", None, ())
    assert signed(tmp_path, "Sleeper") == [[pid]]


def test_ending_one_long_job_leaves_the_other_on_its_worker(lab, submit, tmp_path):
    spinner = submit("sleeper", "spins in C", priority=10)
    first = psutil.Process(signed(tmp_path, "Sleeper")[0][0])
    patient = submit("sleeper")
    until(lambda: len(signed(tmp_path, "Sleeper")) == 2)
    lab.until(spinner, lambda status: names(status, "has run for", "sum(range("))
    lab.store.cancel(spinner)
    until(lambda: not alive([first]))
    (tmp_path / "gate").touch()
    assert lab.wait(patient).state == "succeeded"
    assert len(signed(tmp_path, "Sleeper")) == 2


@LOCAL
def test_a_suspended_job_goes_on_for_a_sweep_that_shares_it(lab, submit, tmp_path):
    first = submit("sleeper")
    signed(tmp_path, "Sleeper")
    second = submit("sleeper")
    lab.until(second, lambda status: status.trials.pending)
    lab.store.cancel(first)
    until(lambda: f"sweep={first} is cancelled" in lab.command.log)
    (tmp_path / "gate").touch()
    assert lab.wait(second).state == "succeeded"
    assert len(signed(tmp_path, "Sleeper")) == 1


@LOCAL
@pytest.mark.parametrize(
    ("manner", "cause", "line"),
    [
        ("", *CULPRITS["crasher"]),
        pytest.param(
            "exits", "exited with code 3", '@nstar.model("crasher")', marks=pytest.mark.slow
        ),
        ("when examined", "SIGABRT", "os.abort()"),
    ],
)
def test_a_crash_is_named_with_its_line_and_costs_no_worker(lab, submit, manner, cause, line):
    assert lab.run(quick()).state == "succeeded"
    before = until(lab.workers)[0].pid
    status = lab.wait(submit("crasher", manner))
    assert status.state == "failed"
    assert names(status, cause, line), status.faults
    assert lab.run(quick()).state == "succeeded"
    assert [worker.pid for worker in lab.workers()] == [before]


@LOCAL
@pytest.mark.parametrize(
    ("manner", "cause", "line"),
    [
        ("", *CULPRITS["leaker"]),
        pytest.param("in C", "more memory", '@nstar.model("leaker")', marks=pytest.mark.slow),
    ],
)
def test_a_leak_is_named_and_its_memory_is_given_back(lab, submit, tmp_path, manner, cause, line):
    sweep = submit("leaker", manner, seeds=1000)
    lab.until(sweep, lambda status: names(status, cause, line))
    until(lambda: len({pid for [pid] in signed(tmp_path, "Leaker")}) > 1)
    first, *_, last = (pid for [pid] in signed(tmp_path, "Leaker"))
    assert not psutil.pid_exists(first)
    assert lab.store.status(sweep).faults == ()
    lab.store.cancel(sweep)
    until(lambda: not psutil.pid_exists(last), seconds=60)


@pytest.mark.parametrize("manner", ["", pytest.param("hangs", marks=pytest.mark.slow)])
def test_what_a_job_leaves_running_is_stopped_and_ends_with_its_sweep(
    lab, submit, tmp_path, manner
):
    sweep = submit("litterer", manner, seeds=1000, samples=[100, 200])
    litter = [psutil.Process(pid) for pid in signed(tmp_path, "Litterer")[0]]
    submit("sleeper", priority=10)
    signed(tmp_path, "Sleeper")
    until(lambda: stopped(litter), seconds=60)
    if not manner:
        status = lab.store.status(sweep)
        assert names(status, "leaves a thread running", "threading.Thread(")
        assert names(status, "leaves a process running", "subprocess.Popen(")
    lab.store.cancel(sweep)
    until(lambda: not alive(litter), seconds=60)


@LOCAL
@pytest.mark.slow
def test_changes_to_global_state_are_named_and_change_no_other_sweep(lab, submit):
    def small():
        status = lab.wait(lab.submit(small_spec(), lab.manifest))
        assert (status.state, status.trials.cached, status.notices) == ("succeeded", 0, ())
        table = lab.measurements(status.id)
        lab.forget(status.id)
        return table

    expected = small()
    vandal = submit("vandal", seeds=1000, samples=[100, 200])
    status = lab.until(vandal, lambda status: status.notices)
    deeds = {
        "default dtype": "set_default_dtype",
        "grad mode": "set_grad_enabled",
        "handling of errors": "np.seterr",
        "replaces numpy.linalg.lstsq": "np.linalg.solve =",
        "variable WIDTH": 'os.environ["WIDTH"]',
        "working folder": "os.chdir",
    }
    assert [deed for deed, line in deeds.items() if not names(status, deed, line)] == []
    assert len(status.notices) == len(deeds) + 2  # solve and eigh
    assert small().equals(expected)
