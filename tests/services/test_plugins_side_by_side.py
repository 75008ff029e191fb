"""A plug-in that hangs or fails holds up no spec that does not name it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from nstar import SpecError
from nstar.settings import load_settings
from nstar_services import intake, plugins
from nstar_services.store import Store
from tests.support.plugins import line_of, spec_text, write
from tests.support.service import until

TASK = """
@nstar.task("{}")
def task(n, d, rng):
    x = rng.standard_normal((n, d))
    return x, x[:, 0]
"""
GATE = """
import pathlib, time

def wait():
    pathlib.Path({0!r}, "waits").touch()
    while not pathlib.Path({0!r}, "gate").exists():
        time.sleep(0.05)
"""
PATIENT = """
@nstar.task("patient")
def patient(n, d, rng, waits: bool = False):
    if waits:
        wait()
    x = rng.standard_normal((n, d))
    return x, x[:, 0]
"""


class Service:
    def __init__(self, folder, store, settings):
        self.folder, self.store, self.settings = folder, store, settings
        self.gate = GATE.format(str(folder))

    def admitted(self, kind, **fields):
        text = spec_text({"kind": "linear"}, task={"kind": kind, **fields}, samples=[8], seeds=1)
        return intake.admitted(text.encode(), self.store, self.settings)

    def plan(self, owner, kind, **fields):
        return intake.plan(self.admitted(kind, **fields), self.store, self.settings, owner=owner)


@pytest.fixture
def service(tmp_path, monkeypatch):
    monkeypatch.setattr(plugins, "PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(plugins, "RELOAD_SECONDS", 3600)
    paths = [write(tmp_path, TASK.format(name), name=f"{name}.py") for name in ("ada", "bo")]
    own = {"home": tmp_path / "home", "plugins": ",".join(map(str, paths))}
    with Store.open(settings := load_settings().model_copy(update=own)) as store:
        plugins.withdraw_offer(store, settings)
        (watcher := plugins.Watcher(store, settings)).start()
        yield Service(tmp_path, store, settings)
        watcher.stop()
        (tmp_path / "gate").touch()


def test_an_import_that_hangs_holds_up_no_other_plugin_nor_its_own_repair(service, monkeypatch):
    assert service.admitted("bo")
    write(service.folder, service.gate, "wait()", TASK.format("ada"), name="ada.py")
    until((service.folder / "waits").exists)
    assert service.admitted("bo")
    with monkeypatch.context() as later:
        later.setattr(plugins, "RELOAD_SECONDS", 0)
        with pytest.raises(SpecError, match=r"ada\.py is still being imported"):
            service.admitted("ada")
    write(service.folder, TASK.format("ada"), name="ada.py")
    assert service.admitted("ada")


def test_an_import_that_fails_or_takes_a_name_leaves_the_rest_on_offer(service):
    write(service.folder, "1 / 0", TASK.format("ada"), name="ada.py")
    with pytest.raises(SpecError, match="ZeroDivisionError"):
        service.admitted("ada")
    assert service.admitted("bo")

    path = write(service.folder, TASK.format("ada"), TASK.format("bo"), name="ada.py")
    assert service.admitted("ada")
    with pytest.raises(SpecError, match="registered twice") as refusal:
        service.admitted("bo")
    assert line_of(path, '"bo"') in str(refusal.value)

    write(service.folder, "import bo", TASK.format("ada"), name="ada.py")
    assert service.admitted("ada")
    assert service.admitted("bo")


@pytest.mark.slow
def test_a_plan_that_hangs_holds_up_no_other_person_and_no_other_code(service):
    write(service.folder, service.gate, PATIENT, name="ada.py")
    with ThreadPoolExecutor() as threads:
        hung = threads.submit(service.plan, "ada", "patient", waits=True)
        try:
            until((service.folder / "waits").exists)
            assert service.plan("bo", "patient").notices == ()
            assert service.plan("ada", "bo").notices == ()
            assert not hung.done()
        finally:
            (service.folder / "gate").touch()
    assert hung.result().notices == ()
