"""Priorities, the fair share, and what users do to a sweep under way."""

from itertools import groupby

import psutil

from tests.support.service import alive, until


def order(probe):
    return [tag for tag, _ in groupby(fit["tag"] for fit in probe.fits())]


def hold_the_slot(lab, probe, tag="blocker", **changes):
    probe.tell(f"hang-{tag}")
    sweep = lab.submit(probe.spec(tag, **changes))
    return sweep, psutil.Process(probe.first_fit(tag=tag)["pid"])


def test_the_urgent_go_first_and_the_others_say_why_they_wait(lab, probe):
    hold_the_slot(lab, probe, dims=[8], samples=[100], seeds=1)
    priorities = {"low": -1, "first": 0, "second": 0, "urgent": 5}
    sweeps = [lab.submit(probe.spec(tag, priority=p)) for tag, p in priorities.items()]
    for sweep in sweeps:
        lab.until(sweep, lambda status: "the CPU worker is busy; behind" in str(status.waiting_for))
    probe.withdraw("hang-blocker")
    assert {lab.wait(sweep).state for sweep in sweeps} == {"succeeded"}
    assert order(probe)[:2] == ["blocker", "urgent"]
    assert order(probe)[-1] == "low"


def test_a_small_sweep_is_not_starved_by_a_large_one(lab, probe):
    large = lab.submit(probe.spec("large", seconds=0.2, seeds=1000))
    lab.until(large, lambda status: status.trials.done)
    assert lab.run(probe.spec("small")).state == "succeeded"
    done = lab.store.status(large).trials.done
    assert done < 200
    assert 0 < lab.until(large, lambda status: status.trials.done > done).progress < 0.2


def test_cancelling_frees_the_slot_and_keeps_what_is_finished(lab, probe):
    probe.tell("hang-n100")
    sweep = lab.submit(probe.spec("long"))
    worker = psutil.Process(probe.first_fit(n=100)["pid"])
    finished = lab.until(sweep, lambda status: status.trials.done).trials.done
    lab.store.cancel(sweep)
    assert lab.run(probe.spec("next", samples=[200])).state == "succeeded"
    assert not alive([worker])
    status = lab.store.status(sweep)
    assert (status.state, status.trials.failed, status.faults) == ("cancelled", 0, ())
    assert status.trials.done == len(lab.store.table(sweep)) >= finished

    probe.withdraw("hang-n100")
    lab.store.retry(sweep)
    assert lab.wait(sweep).trials.done == 12


def test_cancelling_leaves_a_job_that_another_sweep_waits_for(lab, probe):
    first, _ = hold_the_slot(lab, probe)
    second = lab.submit(probe.spec("blocker"))
    lab.until(second, lambda status: status.trials.pending)
    lab.store.cancel(first)
    until(lambda: f"sweep={first} is cancelled" in lab.command.log)
    probe.withdraw("hang-blocker")
    assert lab.wait(second).trials.done == len(probe.fits()) == 12


def test_a_paused_sweep_gives_up_its_slot_and_goes_on_when_resumed(lab, probe):
    sweep, _ = hold_the_slot(lab, probe)
    lab.store.pause(sweep)
    assert lab.run(probe.spec("next")).state == "succeeded"
    assert lab.store.status(sweep).state == "paused"
    assert order(probe) == ["blocker", "next"]
    probe.withdraw("hang-blocker")
    lab.store.resume(sweep)
    assert lab.wait(sweep).trials.model_dump() == {
        "done": 12,
        "cached": 0,
        "failed": 0,
        "pending": 0,
    }


def test_a_gpu_sweep_waits_with_a_reason_and_blocks_nobody(lab, probe):
    waiting = lab.submit(probe.gpu_spec("gpu", 1) | {"priority": 9})
    assert lab.run(probe.spec("cpu")).state == "succeeded"
    status = lab.until(waiting, lambda status: "GPU" in status.waiting_for)
    assert (status.state, status.waiting_for) == ("queued", "needs 1 GPU; the cluster has 0")
