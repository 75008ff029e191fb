"""Models that raise, hang or kill their worker."""

import os
import signal
from collections import Counter
from pathlib import Path

import pytest
from sqlalchemy import text

from tests.support.lab import PROBE, Lab
from tests.support.plugins import line_of
from tests.support.service import until
from tests.support.sweeps import tiny_spec


def failed(lab, status, column):
    return set(lab.store.table(status.id).query("state == 'failed'")[column])


def test_a_fault_shows_at_once_and_retry_runs_only_what_failed(lab, probe):
    probe.tell("raise-d16")
    probe.tell("stall-d16")
    sweep = lab.submit(probe.spec())
    [fault] = lab.until(sweep, lambda status: status.faults).faults
    assert (fault.arm, fault.d) == ("probe", 16)
    assert "TypeError: told to raise" in fault.message
    assert 'raise TypeError("told to raise")' in fault.traceback
    probe.withdraw("stall-d16")
    probe.withdraw("hang")
    status = lab.wait(sweep)
    assert (status.state, status.trials.done, status.trials.failed) == ("partial", 6, 6)
    assert failed(lab, status, "d") == {16}
    assert max(Counter(fit["trial"] for fit in probe.fits()).values()) == 3

    probe.withdraw("raise-d16")
    before = len(probe.fits())
    lab.store.retry(sweep)
    status = lab.wait(sweep)
    assert (status.state, status.trials.done, status.trials.cached) == ("succeeded", 12, 0)
    assert status.faults == ()
    assert [fit["d"] for fit in probe.fits()[before:]] == [16] * 6


def test_a_model_that_always_raises_stops_after_a_few_tries(lab, probe):
    probe.tell("raise")
    status = lab.run(probe.spec(samples=list(range(100, 120)), seeds=50))
    assert (status.state, status.trials.failed, len(status.faults)) == ("failed", 2000, 1)
    assert len(probe.fits()) <= 18


def test_a_model_that_cannot_be_built_fails_once_before_any_job(lab, probe):
    probe.tell("refuse")
    status = lab.run(probe.spec())
    assert (status.state, status.trials.failed, probe.fits()) == ("failed", 12, [])
    assert [(fault.d, "told to refuse" in fault.message) for fault in status.faults] == [
        (None, True)
    ]
    assert lab.events(status.id).count("error") == 2  # one for each d


@pytest.mark.parametrize("n", [100, 150, 200])
def test_a_fault_at_one_n_spares_the_others(lab, probe, n):
    probe.tell(f"raise-n{n}")
    status = lab.run(probe.spec(dims=[8], samples=[100, 150, 200], seeds=20))
    assert (status.state, status.trials.failed) == ("partial", 20)
    assert failed(lab, status, "n") == {n}


def test_a_retried_search_ends_as_if_nothing_had_failed(lab, probe):
    def search(tag):
        return probe.spec(tag, samples={"min": 100, "max": 400}, target_error=1.05)

    probe.tell("raise-d8")
    sweep = lab.run(search("mended")).id
    probe.withdraw("raise-d8")
    lab.store.retry(sweep)
    status, undisturbed = lab.wait(sweep), lab.run(search("undisturbed"))
    assert lab.measurements(sweep).equals(lab.measurements(undisturbed.id))
    assert status.trials.done == undisturbed.trials.done


def test_a_killed_worker_costs_no_trial(lab, probe):
    probe.tell("hang")
    sweep = lab.submit(probe.spec())
    os.kill(probe.first_fit()["pid"], signal.SIGKILL)
    until(lambda: len(probe.fits()) > 1)
    probe.withdraw("hang")
    status = lab.wait(sweep)
    assert (status.state, status.faults, len(probe.fits())) == ("succeeded", (), 13)
    assert "worker_died" in lab.events(sweep)


def test_a_sweep_that_cannot_be_read_fails_alone(lab, probe):
    lab.store.cancel(sweep := lab.submit(probe.gpu_spec("waits", 1)))
    with lab.store.database.begin(write=True) as connection:
        latest = "sweep = (SELECT max(sweep) FROM nstar_documents)"
        connection.execute(text(f"UPDATE nstar_documents SET spec = '{{}}' WHERE {latest}"))
    lab.store.retry(sweep)
    status = lab.wait(sweep)
    assert status.state == "failed"
    assert "cannot go on" in status.faults[0].message
    assert lab.run(probe.spec()).state == "succeeded"


@pytest.mark.slow
def test_a_trial_that_kills_every_worker_ends_alone(lab, probe):
    probe.tell("die-n200")
    status = lab.run(probe.spec(dims=[8], seeds=1))
    assert (status.state, status.trials.done, len(probe.fits(n=200))) == ("partial", 1, 6)
    assert "worker died" in status.faults[0].message


@pytest.mark.slow
def test_the_time_limit_ends_a_job_that_hangs_or_is_frozen(tmp_path, executor, probe):
    with Lab(
        tmp_path, executor, NSTAR_WORKERS="2", NSTAR_JOB_SECONDS="8", NSTAR_MAX_ATTEMPTS="2"
    ) as lab:
        probe.tell("hang-endless")
        probe.tell("hang-frozen")
        one = {"dims": [8], "samples": [100], "seeds": 1}
        endless, frozen = (lab.submit(probe.spec(tag, **one)) for tag in ("endless", "frozen"))
        lab.dispatcher()
        os.kill(probe.first_fit(tag="frozen")["pid"], signal.SIGSTOP)
        probe.withdraw("hang-frozen")
        for sweep, state in [(frozen, "succeeded"), (endless, "failed")]:
            status = lab.wait(sweep)
            assert status.state == state
            assert "time limit of 8 s (NSTAR_JOB_SECONDS)" in status.faults[0].message
        assert line_of(Path(PROBE), "def _obey").rpartition(",")[0] in status.faults[0].traceback
        assert "self._obey(n, d)" in status.faults[0].traceback
        assert len({fit["pid"] for fit in probe.fits(tag="frozen")}) == 2


def test_a_library_that_cannot_be_imported_is_named_and_tried_once(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libtorch.so is missing')")
    with Lab(tmp_path, "local", NSTAR_WORKERS="1") as lab:
        sweep = lab.submit(tiny_spec(dims=[8]))
        lab.dispatcher("--only", sweep, PYTHONPATH=str(tmp_path))
        [fault] = lab.wait(sweep).faults
        assert fault.message.endswith("import what it needs: OSError: libtorch.so is missing")
        assert lab.events(sweep).count("error") == 1
