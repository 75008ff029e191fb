"""A trial's key follows what users' code does. Each key comes from a new worker, as in a sweep."""

import json
import pickle
import sys
from contextlib import closing
from textwrap import dedent

import numpy as np
import pytest
import torch

from nstar import SweepSpec
from nstar.plugins.bundles import gather
from nstar.plugins.loading import describe_apart
from nstar.plugins.manifest import PluginEntry, PluginManifest, PluginRef
from nstar.settings import load_settings
from nstar.spec.findings import GRAIN, Fingerprint
from nstar_services.executors.messages import request
from nstar_services.executors.processes import WarmParent
from nstar_services.executors.slots import SlotProcesses
from nstar_services.executors.supplies import answer_here
from nstar_workers.examination.sketches import sketch
from nstar_workers.streams import Purpose, stream
from tests.support.plugins import TORCH, spec_text, write

TASK = """
@nstar.task("mine")
def mine(n, d, rng):
    "Its docstring."
    x = rng.standard_normal((n, d))
    return x, {}
"""
TEACHER = TASK.replace("rng):", "rng, target_rng):")
MODULE = """
class Net(nn.Linear):
    "Its docstring."
    steps = 0

    def forward(self, x):
        class Inner:
            "An inner docstring."
        self.steps += 1  # a comment
        out = super().forward(x)
        return {}

@nstar.model("mine")
def mine(d) -> nn.Module:
    return Net(d, 1)
"""
LOSS = """
@nstar.loss("mine")
def mine(predicted, y):
    return {}
"""
ESTIMATOR = """
@nstar.model("mine")
class Mine:
    def fit(self, x, y):
        self.level = {}

    def predict(self, x):
        return np.full(len(x), self.level)
"""
OF_A_LIBRARY = """
from sklearn.linear_model import Ridge

@nstar.model("mine")
def mine():
    return Ridge({})
"""
BUILDS = {
    TASK: "task",
    TEACHER: "task",
    MODULE: "module",
    LOSS: "loss",
    ESTIMATOR: "estimator",
    OF_A_LIBRARY: "estimator",
}
PRELUDE = """
import functools, importlib, os, pathlib, sqlite3, threading
HERE = pathlib.Path(__file__).parent
"""


@pytest.fixture(scope="module")
def parent():
    with closing(WarmParent()) as warm:
        warm.preload("sklearn.linear_model")
        yield warm


class Project:
    """A plug-in's folder, another on the import path, and a third for installed libraries."""

    def __init__(self, folder, parent, monkeypatch):
        self.folder, self.parent, self.setenv = folder, parent, monkeypatch.setenv
        for name in ("elsewhere", "site-packages"):
            monkeypatch.syspath_prepend(folder / name)
        monkeypatch.chdir(folder)

    def put(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(dedent(text))

    def recipe(self, template, expression, more="", edit=lambda text: text):
        builds = BUILDS[template]
        role = builds if builds in ("task", "loss") else "model"
        parts = [TORCH * (builds in ("module", "loss")), PRELUDE, dedent(more)]
        path = write(self.folder, edit("".join(parts) + template.format(expression)))
        bundle, named = gather(str(path)), {"kind": "mine"}
        ref = PluginRef(sha256=bundle.sha256, builds=builds)
        offer = PluginManifest(descriptions=[PluginEntry(role=role, summary="", ref=ref, **named)])
        text = {
            "task": spec_text({"kind": "linear"}, task=named),
            "model": spec_text(named),
            "loss": spec_text({"kind": "fcn", "widths": [2]}, training={"loss": "mine"}),
        }[role]
        recipe = SweepSpec.parse(text, plugins=offer).recipe("a", 4)
        asked = request("examine", recipe, (), code=[bundle.model_dump_json()], arm="a")
        environment = load_settings().environment()
        with closing(SlotProcesses(self.parent, environment, gpus="")) as processes:
            reply = pickle.loads(answer_here(asked, processes.advance))
        assert reply.error is None, reply.traceback
        return reply.recipe

    def key(self, *arguments, **options):
        return self.recipe(*arguments, **options).key


@pytest.fixture
def project(tmp_path, parent, monkeypatch):
    return Project(tmp_path, parent, monkeypatch)


def in_a_database(project, value):
    import sqlite3

    with closing(sqlite3.connect(project.folder / "settings")) as database:
        database.execute(f"PRAGMA user_version = {value}")


def in_a_helper(project, value):
    # The lengths differ, or Python itself could take the bytecode for fresh.
    project.put("elsewhere/labhelper.py", f"def level():\n    return {value}" + " " * value)


def in_a_library(project, value):
    project.put("site-packages/lablib.py", f"__version__ = '1.{value}'\nONE = 1" + " " * value)


def in_an_unnumbered_library(project, value):
    project.put("site-packages/lablib/__init__.py", "ONE = 1" + " " * value)


def install(project, distribution, module, source, *, version="0.1", needs="", origin=None):
    """As pip leaves it. An ``origin`` is recorded for whatever did not come from an index."""
    record = f"site-packages/{distribution}-0.dist-info"
    headers = f"Name: {distribution}\nVersion: {version}\n"
    project.put(f"{record}/METADATA", headers + f"Requires-Dist: {needs}\n" * bool(needs))
    project.put(f"{record}/RECORD", f"{module}/__init__.py,,\n")
    if origin:
        project.put(f"{record}/direct_url.json", json.dumps({"url": "file:///lab", origin: {}}))
    project.put(f"site-packages/{module}/__init__.py", f"__version__ = '{version}'\n{source}")


def in_a_package(origin):
    def change(project, value):
        install(project, "lab_tools", "lablib", "ONE = 1" + " " * value, origin=origin)

    return change


def in_an_import_of_a_package(project, value):
    source = "ONE = 1\ndef later():\n    import os, labcore.parts"
    install(project, "lab_tools", "lablib", source, origin="dir_info")
    install(project, "lab_core", "labcore", "#" * value, origin="vcs_info")


def in_a_requirement(project, value):
    install(project, "lab_tools", "lablib", "ONE = 1", needs="lab-core>=1")
    install(project, "lab_core", "labcore", "", version=f"1.{value}")


SOURCES = {
    "file": ("int((HERE / 'k.txt').read_text())", lambda p, v: p.put("k.txt", str(v))),
    "variable": ("int(os.environ['LEVEL'])", lambda p, v: p.setenv("LEVEL", str(v))),
    "helper": ("helper_level()", in_a_helper),
    "library": ("library_one()", in_a_library),
    "unnumbered library": ("library_one()", in_an_unnumbered_library),
    "package from a folder": ("library_one()", in_a_package("dir_info")),
    "package from a wheel": ("library_one()", in_a_package("archive_info")),
    "what a package imports": ("library_one()", in_an_import_of_a_package),
    "what a library requires": ("library_one()", in_a_requirement),
    # No line of these says where the value comes from, so only a run can show it.
    "database": (
        "sqlite3.connect('settings').execute('PRAGMA user_version').fetchone()[0]",
        in_a_database,
    ),
    "module by name": ("importlib.import_module('labhelper').level()", in_a_helper),
}
IMPORTERS = """
def helper_level():
    import labhelper
    return labhelper.level()

def library_one():
    import lablib
    return lablib.ONE
"""


def assert_follows(project, source, template, expression):
    value, change = SOURCES[source]
    keys = []
    for level in (2, 3, 2):
        change(project, level)
        keys.append(project.key(template, expression.format(value), IMPORTERS))
    assert keys[0] == keys[2] != keys[1]


@pytest.mark.parametrize("source", SOURCES)
def test_a_tasks_key_follows_what_it_takes_from_outside_its_file(project, source):
    assert_follows(project, source, TASK, "x[:, 0] + {} * x[:, 1]")


@pytest.mark.parametrize(
    ("template", "expression"),
    [
        pytest.param(MODULE, "out * {}", id="a module's outputs"),
        pytest.param(MODULE, "out.clamp(max=1000 * {})", id="a bound that is not met yet"),
        pytest.param(LOSS, "(predicted - y).abs() ** {}", id="a loss"),
        pytest.param(ESTIMATOR, "{}", id="an estimator's fit"),
        pytest.param(OF_A_LIBRARY, "{}", id="an estimator's settings"),
    ],
)
def test_a_key_follows_what_only_a_run_shows(project, template, expression):
    assert_follows(project, "database", template, expression)


@pytest.mark.parametrize("source", ["file", "variable", "helper"])
def test_a_key_follows_what_matters_only_late_in_training(project, source):
    assert_follows(project, source, MODULE, "out * {} if self.steps > 1000 else out")


@pytest.mark.parametrize(
    ("path", "unrelated"),
    [("{k}.txt", "notes.txt"), ("bank/{k}/w.txt", "bank/1/log.txt"), ("{chr(k)}.w", "a.csv")],
)
def test_a_key_follows_every_file_that_a_seed_may_choose(project, path, unrelated):
    # No seed that is examined draws the last one.
    names = [path.replace("{k}", str(k)).replace("{chr(k)}", chr(k)) for k in range(97, 123)]
    level = f"(lambda k: int((HERE / f'{path}').read_text()))(target_rng.integers(97, 122))"
    for place, name in enumerate(names):
        project.put(name, str(1 + place % 2))
    before = project.key(TEACHER, f"x[:, 0] * {level}")
    project.put(unrelated, "1")
    assert project.key(TEACHER, f"x[:, 0] * {level}") == before
    project.put(names[-1], "1")
    assert project.key(TEACHER, f"x[:, 0] * {level}") != before


def test_a_key_follows_what_the_first_seed_does_not_show(project):
    first = stream(0, Purpose.TARGET, 4, 0).integers(1000)
    expression = f"x[:, 0] * (1 if target_rng.integers(1000) == {first} else {{}})"
    assert_follows(project, "database", TEACHER, expression)


def test_a_file_for_another_d_or_an_extra_of_a_library_leaves_the_key_alone(project):
    install(project, "lab_tools", "lablib", "ONE = 1", needs="lab-core; extra == 'plots'")
    level = "library_one() * int((HERE / f'w_{d}_{target_rng.integers(3)}').read_text())"
    keys = set()
    for d in (4, 8):
        install(project, "lab_core", "labcore", "", version=f"1.{d}")
        for k in range(3):
            project.put(f"w_{d}_{k}", "1")
        keys.add(project.key(TEACHER, f"x[:, 0] * {level}", IMPORTERS))
    assert len(keys) == 1


def test_a_key_follows_all_of_a_file_of_which_a_sample_shows_little(project):
    keys = set()
    for last in (0, 1):
        np.save(project.folder / "rows.npy", np.append(np.ones(10**5), last))
        keys.add(project.key(TASK, "x[:, 0] * np.load(next(HERE.glob('ro*')))[:n]"))
    assert len(keys) == 2


@pytest.mark.parametrize(
    ("template", "expression", "more"),
    [
        pytest.param(TASK, "x[:, 0] * (1 if n < 10**6 else 111)", "", id="at large n"),
        pytest.param(ESTIMATOR, "0 if len(x) < 10**6 else K", "K = 111", id="a global"),
        pytest.param(
            ESTIMATOR,
            "0 if len(x) < 10**6 else globals()['la' + 'te'.lower()]()",
            "def late(): return 111",
            id="a function by name",
        ),
        pytest.param(
            ESTIMATOR,
            "0 if len(x) < 10**6 else next(LEVELS)",
            "LEVELS = (111 for _ in range(9))",
            id="what cannot be pickled",
        ),
        pytest.param(
            MODULE,
            "out",
            "nn.init.kaiming_uniform_ = lambda weight, a: nn.init.constant_(weight, 111)",
            id="starting weights",
        ),
        pytest.param(ESTIMATOR, "0", "np.setbufsize(16 * 111)", id="a library's setting"),
    ],
)
def test_a_key_follows_an_edit_to_the_code(project, template, expression, more):
    before = project.key(template, expression, more)
    edited = project.key(template, expression, more, edit=lambda text: text.replace("111", "222"))
    assert edited != before


def test_comments_docstrings_and_other_definitions_leave_the_key_alone(project):
    more = """
        import labhelper
        GUARD = threading.Lock()

        @nstar.model("other")
        def other(d) -> nn.Module:
            return nn.Linear(d, 111)
    """
    project.put("elsewhere/labhelper.py", "USED, UNUSED = 2, 3")
    before = project.recipe(MODULE, "out * labhelper.USED", more)
    project.put("elsewhere/labhelper.py", "# A remark.\nUSED, UNUSED = 2, 4")
    project.setenv("UNRELATED", "1")

    def edit(text):
        return "\n\n" + text.replace("docstring", "words").replace("comment", "").replace(
            "111", "2"
        )

    after = project.recipe(MODULE, "out * labhelper.USED", more, edit=edit)
    assert after.plugins != before.plugins
    assert after.key == before.key


@pytest.mark.parametrize(
    ("template", "expression", "more"),
    [
        pytest.param(MODULE, "out + np.random.default_rng().normal()", "", id="unseeded noise"),
        pytest.param(ESTIMATOR, "print(len(x), file=open('fits.log', 'a')) or 0", "", id="a log"),
        pytest.param(
            TASK,
            "x @ teacher(d)",
            """
            def teacher(d):
                if not os.path.exists("teacher.npy"):
                    np.save("teacher.npy", np.arange(d))
                    return np.arange(d)
                return np.load("teacher.npy")
            """,
            id="a cache of its own",
        ),
    ],
)
def test_code_that_never_runs_twice_alike_still_keeps_its_key(project, template, expression, more):
    assert project.key(template, expression, more) == project.key(template, expression, more)


def test_a_teacher_that_is_drawn_anew_on_import_is_another_task(project):
    teacher = "TEACHER = np.random.default_rng().normal(size=4)"
    assert project.key(TASK, "x @ TEACHER", teacher) != project.key(TASK, "x @ TEACHER", teacher)


def test_a_default_from_a_helper_or_a_variable_is_read_again(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(project.folder / "elsewhere"))
    source = """
        import labhelper, os
        nstar.task("mine")(lambda n, d, rng, k=labhelper.level() + int(os.environ["LEVEL"]): 0)
    """
    bundles = (gather(str(write(project.folder, source))),)
    for helper, variable in [(1, 10), (2, 10), (2, 20)]:
        in_a_helper(project, helper)
        project.setenv("LEVEL", str(variable))
        assert (
            f'"default":{helper + variable}'
            in describe_apart(bundles).find("task", "mine").parameters
        )
    assert "labhelper" not in sys.modules


def test_rounding_seldom_moves_a_fingerprint_and_one_changed_value_does():
    def of(*arrays):
        return Fingerprint(parts={}, sketches={"outputs": sketch(arrays)})

    kept = 0
    for seed in range(200):
        rng = np.random.default_rng(seed)
        x, w = rng.standard_normal((67, 64)), rng.standard_normal((64, 8)) / 8
        # Two routes to one result, as two processors would take.
        exact, rounded = (
            np.tanh(x @ w),
            torch.tanh(torch.tensor(x).float() @ torch.tensor(w).float()).numpy(),
        )
        assert not np.array_equal(exact.astype(np.float32), rounded)
        assert not of(w, exact).differences(of(w, rounded))
        kept += of(w, exact).digest == of(w, rounded).digest
        changed = rounded.copy()
        changed[seed % 67, 0] += 250 * GRAIN
        assert of(w, changed).digest != of(w, rounded).digest
        assert of(w * 1.05, rounded).differences(of(w, rounded)) == ["outputs"]
    assert kept >= 198
