"""Shows that a sweep which was disturbed lost nothing and repeated nothing."""

import time
from pathlib import Path

MEASURED = ("arm", "d", "n", "seed", "state", "train_error", "test_error", "param_norm")


def trials(service, sweep_id):
    rows = []
    while page := service.get(f"/v1/sweeps/{sweep_id}/trials?offset={len(rows)}")["items"]:
        rows += page
    return rows


def outcome(service, sweep_id):
    """All that must not depend on a crash: the results, and every trial but for its time."""
    table = [[row[column] for column in MEASURED] for row in trials(service, sweep_id)]
    return service.get(f"/v1/sweeps/{sweep_id}/results"), table


class Witness:
    """Compares when trials start on the workers with when they were seen committed.

    Give ``variables`` to the service. Sweeps must have one arm, and differ in ``root_seed``.
    """

    def __init__(self, folder):
        self._starts = Path(folder) / "trial-starts"
        self._starts.touch()
        self.variables = {
            "PYTHONPATH": str(Path(__file__).with_name("witness")),
            "TRIAL_STARTS": str(self._starts),
        }
        self.committed = {}

    def look(self, service, sweep_id, root_seed):
        rows, now = trials(service, sweep_id), time.time()
        for row in rows:
            self.committed.setdefault((root_seed, row["d"], row["n"], row["seed"]), now)

    def starts(self):
        for line in self._starts.read_text().splitlines():
            moment, *trial = line.split()
            yield tuple(map(int, trial)), float(moment)

    def repeated(self):
        """The trials that started again after they had been committed."""
        starts = list(self.starts())
        assert set(self.committed) <= {trial for trial, _ in starts}, "The witness missed trials."
        return [trial for trial, moment in starts if moment > self.committed.get(trial, moment)]
