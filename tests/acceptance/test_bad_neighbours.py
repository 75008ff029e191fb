"""A small sweep on a real service with Ray, beside four that misbehave."""

import pytest

from nstar import Client
from tests.support.neighbourhood import CULPRITS, PLUGIN, lasting_spec, names, small_spec
from tests.support.service import Service, until


def outcome(client, sweep_id):
    status = client.wait(sweep_id)
    assert (status.state, status.trials.cached, status.notices) == ("succeeded", 0, ())
    return client.trials(sweep_id).drop(columns="seconds").to_csv(float_format=float.hex)


@pytest.mark.slow
def test_a_small_sweep_finishes_beside_bad_ones_as_on_a_fresh_service(tmp_path):
    def service(name):
        (tmp_path / name).mkdir()
        own = {"NSTAR_WORKERS": "2", "NSTAR_CACHE_DIR": str(tmp_path / name / "compiled")}
        return Service(tmp_path / name, env={"NSTAR_PLUGINS": str(PLUGIN), **own})

    with service("shared") as shared, Client(shared.url) as client:
        bad = {kind: shared.submit(lasting_spec(kind, tmp_path)) for kind in CULPRITS}
        for kind, sweep_id in bad.items():
            until(lambda: names(client.status(sweep_id), *CULPRITS[kind]), seconds=400, what=kind)  # noqa: B023
        bad["crasher"] = shared.submit(lasting_spec("crasher", tmp_path))  # the first may be over
        beside = outcome(client, shared.submit(small_spec()))
        states = {kind: client.status(sweep_id).state for kind, sweep_id in bad.items()}
        assert states.pop("crasher") in ("running", "failed")
        assert set(states.values()) == {"running"}

    with service("fresh") as fresh, Client(fresh.url) as client:
        assert outcome(client, fresh.submit(small_spec())) == beside
