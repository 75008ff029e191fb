"""The dispatcher's handle on a Ray actor, here a stand-in."""

from unittest.mock import Mock

from nstar_services.executors.messages import JobOrder
from nstar_services.executors.ray import RayWorker
from tests.support.service import until


def test_output_is_taken_again_after_a_call_that_failed_in_passing():
    actor, taken = Mock(), []
    actor.output.options().remote().future().result.side_effect = [ConnectionError, ["a piece"]]
    worker = RayWorker(actor, Mock(), taken.append)
    until(lambda: worker.send(JobOrder("job", None, 1)) and taken, seconds=30)
    assert taken == ["a piece"]
