import io

import pandas as pd
import pytest

from nstar import Client
from tests.support.service import Service


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_nothing_is_cut_from_a_sweep_of_100_000_trials(tmp_path):
    spec = {
        "name": "large",
        "task": {"kind": "separation"},
        "dims": [4, 8],
        "samples": range(16, 66),
        "seeds": 1000,
        "test_samples": 16,
        "arms": {"a": {"model": {"kind": "cnn", "channels": 2}, "training": {"steps": 2}}},
    }
    with Service(tmp_path) as service, Client(service.url) as client:
        status = client.wait(client.submit(spec).id)
        paged = client.trials(status.id)
        whole = service.http.get(f"/v1/sweeps/{status.id}/trials.csv").content
        curves = client.results(status.id).arms["a"].curves
    assert (status.state, status.trials.done) == ("succeeded", 100_000)
    for table in (paged, pd.read_csv(io.BytesIO(whole))):
        assert len(table) == len(table.drop_duplicates(["d", "n", "seed"])) == 100_000
    assert [curve.seeds for curve in curves] == [(1000,) * 50] * 2
