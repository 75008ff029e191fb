"""What plug-ins print reaches their own sweep's logs, on both executors."""

import socket
import time

import pytest

from nstar.logs import follow
from nstar_services.store.logs import KEPT_BYTES
from tests.support.service import until

PLUGIN = """
import ctypes, logging, os, subprocess, sys, time, warnings
import nstar

@nstar.trial("loud")
def loud(n, d, seed, manner: str, tag: str, gate: str = ""):
    print(f"{tag} at {d}")
    if manner == "every way":
        print("to stderr", file=sys.stderr)
        ctypes.CDLL(None).printf(b"from C\\n")
        subprocess.run(["echo", "from a child"])
        warnings.warn("a warning")
        logging.getLogger("mine").warning("a record")
        os.write(1, b"\\x1b[31mred\\x1b[0m \\x1b]0;title\\x07 \\x00\\xff \\xc2\\x9b\\xc3\\xa9\\n")
    elif manner == "crash":
        print("last words", end="")
        ctypes.string_at(0)
    elif manner == "hang":
        print("no newline", end="")
        while not os.access(gate, os.F_OK):
            time.sleep(0.02)
        print("let go")
    elif manner == "flood":
        for step in range(3000):
            print(step, "x" * 200)
        print("the end")
    return 1 / n
"""


@pytest.fixture(scope="module")
def manifest(service, tmp_path_factory):
    (plugin := tmp_path_factory.mktemp("loud") / "loud.py").write_text(PLUGIN)
    return service.publish(plugin)


@pytest.fixture
def submit(lab, manifest):
    def submit(manner, tag, *, dims=(8,), seeds=1, **more):
        arms = {"mine": {"trial": {"kind": "loud", "manner": manner, "tag": tag, **more}}}
        sizes = {"dims": list(dims), "samples": [100], "seeds": seeds}
        return lab.submit({"name": tag, "arms": arms, **sizes}, manifest)

    return submit


def test_every_way_to_print_is_kept_labelled_and_apart(lab, submit, probe):
    began = time.time()
    loud, other = submit("every way", "alpha", dims=(8, 16)), submit("plain", "beta")
    silent = lab.submit(probe.spec())
    assert [lab.wait(each).has_logs for each in (loud, other, silent)] == [True, True, False]
    logs = lab.store.logs(loud)
    for words in ("to stderr", "from C", "from a child", "UserWarning: a warning", "a record"):
        assert words in logs
    assert r"red \x1b]0;title\x07 \x00\xff \x9bé" in logs
    for d in (8, 16):
        assert f" mine d={d} {socket.gethostname()} | alpha at {d}\n" in str(logs)
    assert all(began - 1 < entry.at.timestamp() < time.time() + 1 for entry in logs.items)
    assert "beta" not in logs
    assert {line for e in lab.store.logs(other).items for line in e.text.split("\n")} == {
        "beta at 8"
    }
    assert not lab.store.logs(silent).items


def test_a_crash_leaves_its_last_words(lab, submit):
    status = lab.wait(submit("crash", "gamma"))
    assert status.state == "failed"
    assert "last words" in lab.store.logs(status.id)


def test_a_job_that_hangs_can_be_followed(lab, submit, tmp_path):
    sweep = submit("hang", "delta", gate=str(tmp_path / "gate"))
    until(lambda: "no newline" in lab.store.logs(sweep))
    seen = []
    for entry in follow(lab.store, sweep):
        seen.append(entry)
        (tmp_path / "gate").touch()
    assert tuple(seen) == lab.store.logs(sweep).items
    assert seen[-1].text.endswith("let go")


def test_a_flood_keeps_its_start_and_its_end(lab, submit):
    status = lab.wait(submit("flood", "epsilon", dims=range(1, 11)))
    logs = lab.store.logs(status.id)
    assert status.state == "succeeded"
    assert logs.next > 2 * KEPT_BYTES >= sum(len(entry.text) for entry in logs.items)
    assert logs.items[0].text.startswith("epsilon at")
    assert logs.items[-1].text.endswith("the end")
    assert sum(entry.after_gap for entry in logs.items) == 1
