"""A worker's own disk is full. The service's disk is filled in acceptance/test_full_disk.py."""

from tests.support.lab import Lab

WRITER = """
import errno
import os

import nstar


@nstar.trial("writer")
def writer(n: int, d: int, folder: str) -> float:
    if n == 8 and os.access(f"{folder}/full", os.F_OK):
        os.close(os.open(f"{folder}/try-{os.urandom(8).hex()}", os.O_CREAT))
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
    return d / n
"""


def test_a_job_that_finds_no_room_waits_for_it_and_holds_up_no_other(tmp_path, probe):
    (plugin := tmp_path / "writer.py").write_text(WRITER)
    (notes := tmp_path / "notes").mkdir()
    (notes / "full").touch()
    arms = {"own": {"trial": {"kind": "writer", "folder": str(notes)}}}
    spec = {"name": "writer", "dims": [4], "samples": [8], "seeds": 2, "arms": arms}
    with Lab(tmp_path, "local", NSTAR_WORKERS="1", NSTAR_MAX_ATTEMPTS="1") as lab:
        lab.dispatcher()
        sweep = lab.submit(spec, lab.publish(plugin))
        lab.until(sweep, lambda status: len(list(notes.glob("try-*"))) > 1)
        lab.until(sweep, lambda status: "quota exceeded" in (status.waiting_for or ""))
        assert lab.run(probe.spec()).state == "succeeded"
        (notes / "full").unlink()
        status = lab.wait(sweep)
        assert (status.state, status.faults) == ("succeeded", ())
        assert lab.events(sweep).count("disk_full") == 1
