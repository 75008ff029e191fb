"""A small sweep on real Ray, beside four that misbehave."""

import pytest

from tests.support.lab import Lab
from tests.support.neighbourhood import CULPRITS, PLUGIN, lasting_spec, names, small_spec


@pytest.mark.slow
def test_a_small_sweep_finishes_beside_bad_ones_as_on_a_fresh_service(tmp_path):
    def service(name, workers):
        (folder := tmp_path / name).mkdir()
        own = {"NSTAR_CACHE_DIR": str(folder / "compiled"), "NSTAR_SLICE_SECONDS": ""}
        return Lab(folder, "ray", NSTAR_WORKERS=workers, **own)

    def small(lab):
        status = lab.wait(lab.submit(small_spec(), lab.publish(PLUGIN)))
        assert (status.state, status.trials.cached, status.notices) == ("succeeded", 0, ())
        return lab.measurements(status.id)

    with service("shared", "2") as lab:
        lab.dispatcher()
        manifest = lab.publish(PLUGIN)
        bad = {kind: lab.submit(lasting_spec(kind, tmp_path), manifest) for kind in CULPRITS}
        for kind, sweep in bad.items():
            lab.until(sweep, lambda status: names(status, *CULPRITS[kind]))  # noqa: B023
        if lab.store.status(bad["crasher"]).ended:  # its attempts are soon used up
            lab.store.retry(bad["crasher"])
        beside = small(lab)
        states = {kind: lab.store.status(sweep).state for kind, sweep in bad.items()}
        assert states.pop("crasher") in ("running", "failed")
        assert set(states.values()) == {"running"}

    with service("fresh", "1") as lab:
        lab.dispatcher()
        assert small(lab).equals(beside)
