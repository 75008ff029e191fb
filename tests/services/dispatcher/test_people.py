"""Several people's sweeps on one worker."""

import pytest

from nstar_services.store import Caller

pytestmark = pytest.mark.slow

ADA, BO = Caller("ada"), Caller("bo")
LARGE = {"seconds": 0.1, "seeds": 1000, "dims": [8], "samples": [100]}


def test_seven_sweeps_at_the_cap_do_not_hold_up_another_person(lab, probe):
    specs = (probe.spec(f"ada{i}", priority=ADA.max_priority, **LARGE) for i in range(7))
    seven = [lab.submit(spec, by=ADA) for spec in specs]
    lab.until(seven[0], lambda status: status.started_at)
    assert lab.wait(lab.submit(probe.spec("bo", dims=[8]), by=BO)).state == "succeeded"
    tags = [fit["tag"] for fit in probe.fits()]
    assert "ada6" not in tags[: tags.index("bo")]


def test_a_status_says_what_it_waits_behind_and_how_long_is_left(lab, probe):
    def left_for(sweep, sweeps):
        """At least the sleeps of so many sweeps like it, however busy this machine is."""
        return lab.until(sweep, lambda s: (s.seconds_left or 0) > 0.08 * s.trials.pending * sweeps)

    first = lab.submit(probe.spec("ada", **LARGE), by=ADA)
    assert left_for(first, 1).trials.done
    second = lab.submit(probe.spec("bo", **LARGE), by=BO)
    left_for(second, 1.8)
    lab.store.set_priority(second, 101)
    words = f"the CPU worker is busy; behind bo's sweep {second} (put first by the operator)"
    lab.until(first, lambda status: status.waiting_for == words)
    assert lab.store.pause(first, by=ADA).seconds_left is None
