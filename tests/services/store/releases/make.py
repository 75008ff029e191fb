"""Store this release's database, for later releases to open.

python -m tests.services.store.releases.make
"""

import gzip
import json
import math
import tempfile
from pathlib import Path

from nstar import SweepSpec, __version__
from nstar.settings import Settings
from nstar_services.store import Store
from nstar_services.store.queue import Queue
from tests.support.stored import fill, job_of, record, spec_of


def facts(study):
    """What must read the same for ever."""
    arms = study.results.arms
    return {
        "name": study.spec.name,
        "state": study.status.state,
        "test_errors": list(map(repr, study.table["test_error"])),
        "exponents": {arm: found.exponent.value for arm, found in arms.items() if found.exponent},
        "traces": sum(map(len, study.traces.values())),
    }


def _some_diverge(n, seed, d):
    diverged = {"state": "diverged", "train_error": math.inf, "test_error": math.inf}
    return record(n, seed, d, **diverged) if (n, seed) == (8, 0) else record(n, seed, d)


def main():
    with (
        tempfile.TemporaryDirectory() as home,
        Store.open(Settings(home=Path(home), database_url=None)) as store,
    ):
        queue = Queue(store.database, "gone:1:0")
        queue.take_lead(1, strike=0)
        fill(store, queue, spec_of(name="succeeded"), make=_some_diverge)
        fill(store, queue, spec_of(name="partial", root_seed=1), failing=[16])
        queue.claim("unfinished", job_of(spec_of(root_seed=2)))
        store.submit(SweepSpec.load("examples/separation.yaml"), idempotency_key="key")
        expected = {status.id: facts(store.study(status.id)) for status in store.sweeps().items}
        store.close()
        stored = gzip.compress((Path(home) / "nstar.db").read_bytes(), mtime=0)
    folder = Path(__file__).parent
    (folder / f"{__version__}.db.gz").write_bytes(stored)
    (folder / f"{__version__}.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
