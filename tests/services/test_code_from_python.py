"""Models, tasks and losses that a script or a notebook defines: their hashes, and their travels."""

import importlib
import linecache
import os
import pickle
import subprocess
import sys
from itertools import count
from textwrap import dedent
from types import ModuleType

import pytest
import torch

from nstar import SpecError, SweepSpec
from nstar.plugins import snapshots
from nstar.plugins.returning import dumps
from nstar.settings import Settings
from nstar_services import plugins
from nstar_services.store import Store
from nstar_workers.definitions import Definition
from tests.support.plugins import LINEAR_TASK, line_of, spec_text, spec_with, write

IMPORTS = "import functools, threading, numpy as np, torch, nstar\nfrom torch import nn\n"
EVERYTHING = """
import dataclasses, enum, typing
from random import gauss

SCALE = 2.0
NAMES = {"alpha", "beta", "gamma", ("delta", 1)}
TABLE = np.arange(6.0).reshape(2, 3)
WEIGHTS = torch.tensor([1.0, 2.0]).bfloat16()
TEACHER = nn.Linear(2, 1)
nn.init.constant_(TEACHER.weight, 0.5), nn.init.zeros_(TEACHER.bias)
CLASS_WIDTH = 3

class Act(enum.Enum):
    relu = "relu"

@dataclasses.dataclass
class Config(typing.Generic[typing.TypeVar("T")]):
    depth: int = 1

@functools.cache
def helper(k):
    return k + 1 if k < 9 else helper(k - 1)

def scaled_by(factor):
    return lambda x: x * factor

double = scaled_by(2)

class Net(nn.Module):
    gain = 1.5

    def __init__(self, d):
        super().__init__()
        self.layer = nn.Linear(d, 1)

    @functools.cached_property
    def offset(self):
        return TABLE.sum() + WEIGHTS.sum().item() + len(NAMES) + Config().depth

    @torch.no_grad()
    def taught(self, x):
        return TEACHER(x[:, :2])

    def forward(self, x):
        try:
            out = torch.clamp(self.layer(x), max=9) * SCALE * self.gain + self.offset
        except KeyError:
            out = gauss(0, 1)
        return double(out) + helper(1) + self.taught(x) + ("a" in {"a", "b", "c"})

@nstar.model("net")
def net(d, width=4, act: Act = Act.relu, activation=nn.ReLU, tags={"x", "y", "z"}) -> nn.Module:
    class Inner:
        size = CLASS_WIDTH
    return Net(d + Inner.size - 3)
"""
IN_A_WORKER = """
import pickle, sys
from nstar.plugins.faults import PluginError
from nstar.trials import Job
from nstar_workers.definitions import Definition
from nstar.plugins.returning import dumps
from nstar_workers.jobs import receive, run_job
recipe, code = pickle.load(sys.stdin.buffer)
receive(code)
model = lambda: Definition(recipe.model, recipe.d)()
try:
    found = eval(sys.argv[1])
except PluginError as error:
    found = str(error)
sys.stdout.buffer.write(dumps(found))
"""


class Notebook:
    """Runs cells in a `__main__` of its own, each under a name that only linecache knows."""

    numbers = count()

    def __init__(self, store, settings):
        self.store, self.settings, self.main = store, settings, ModuleType("__main__")

    def run(self, *cells):
        for cell in map(dedent, cells):
            name = f"<cell {next(self.numbers)}>"
            linecache.cache[name] = (len(cell), None, cell.splitlines(keepends=True), name)
            exec(compile(cell, name, "exec"), vars(self.main))

    def bound(self, text):
        return SweepSpec.parse(text, plugins=plugins.publish_here(self.store, self.settings))

    def recipe(self, kind="net", **fields):
        return self.bound(spec_text({"kind": kind}, **fields)).recipe("a", 4)

    def in_a_worker(self, expression, recipe=None):
        recipe = recipe or self.recipe()
        sent = pickle.dumps((recipe, plugins.code_for(self.store, recipe)))
        command = [sys.executable, "-P", "-c", IN_A_WORKER, expression]
        return pickle.loads(subprocess.check_output(command, input=sent))


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    settings = Settings(home=tmp_path / "home")
    with Store.open(settings) as store:
        notebook = Notebook(store, settings)
        monkeypatch.setitem(sys.modules, "__main__", notebook.main)
        notebook.run(IMPORTS)
        yield notebook


@pytest.fixture
def beside(tmp_path, monkeypatch):
    """Writes a module in the script's folder."""
    monkeypatch.syspath_prepend(tmp_path)

    def written(name, source):
        write(tmp_path, source, name=name)
        importlib.invalidate_caches()

    yield written
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in f"{vars(module).get('__file__')}" or name == "kit":
            del sys.modules[name]


def test_a_cell_run_again_or_moved_or_commented_keeps_its_key(notebook):
    notebook.run(EVERYTHING)
    key = notebook.recipe().key
    notebook.main.net(4)(torch.ones(2, 4))
    assert notebook.recipe().key == key
    laid_out = EVERYTHING.replace("self.layer(x), ", "\n  self.layer(x),  # why\n")
    notebook.run("UNUSED = threading.Lock()\n\n" + laid_out)
    assert notebook.recipe().key == key


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
def test_annotations_may_name_what_only_a_type_checker_imports(notebook):
    cell = """
        from torch import nn

        class Net(nn.Linear):
            gain: Tensor

            def forward(self, x: Tensor) -> Tensor:
                return super().forward(x)

        @nstar.model("net")
        def net(d: Size, width: int = 1) -> Module:
            return Net(d, width)
    """
    notebook.run(cell)
    key = notebook.recipe().key
    with pytest.raises(NameError):  # the user's own function is as it was
        _ = notebook.main.net.__annotations__
    notebook.run(cell.replace("Tensor", "Array"))
    assert notebook.recipe().key == key


def test_a_script_has_the_key_of_the_same_cells_in_every_process(notebook, tmp_path):
    notebook.run(EVERYTHING)
    ending = f"""
        from nstar.settings import load_settings
        from nstar_services import plugins, store
        with store.Store.open(load_settings()) as opened:
            manifest = plugins.publish_here(opened, load_settings())
            spec = nstar.SweepSpec.parse({spec_text({"kind": "net"})!r}, plugins=manifest)
        print(spec.recipe("a", 4).key)
    """
    script = write(tmp_path, IMPORTS, EVERYTHING, ending, name="script.py")
    for seed in "12":
        env = os.environ | {"PYTHONHASHSEED": seed}
        printed = subprocess.check_output([sys.executable, script], env=env, text=True)
        assert printed.strip() == notebook.recipe().key


@pytest.mark.parametrize(
    "change",
    [
        "SCALE = 2.5",
        "SCALE = 2",
        "CLASS_WIDTH = 4",
        "NAMES.add('omega')",
        "TABLE[1, 2] = 0",
        "TABLE = TABLE.T",
        "WEIGHTS[0] = 3",
        "TEACHER.bias.data += 1",
        "double = scaled_by(3)",
        "Net.gain = 1",
        "def helper(k): return k",
        *(
            pytest.param(EVERYTHING.replace(old, new), id=new)
            for old, new in [
                ("max=9", "min=9"),
                ("k + 1", "k - 1"),
                ("depth: int = 1", "depth: int = 2"),
                ("nn.ReLU", "nn.Tanh"),
                ("except KeyError", "except IndexError"),
                ("torch.no_grad", "torch.enable_grad"),
                ("Net(d +", "Net(d *"),
            ]
        ),
    ],
)
def test_the_hash_follows_all_that_a_definition_reaches_when_it_is_run(notebook, change):
    notebook.run(EVERYTHING)
    before = notebook.recipe().model.plugin.sha256
    notebook.run(change)
    assert notebook.recipe().model.plugin.sha256 != before


def test_a_trained_module_comes_back_as_the_callers_class_unless_that_has_changed(notebook):
    notebook.run(EVERYTHING)
    recipe, own, x = notebook.recipe(), notebook.main.Net, torch.ones(2, 4)
    forward = own.forward
    net = notebook.in_a_worker("model()")
    assert type(net) is own
    assert own.forward is forward

    expected = net(x)
    notebook.run("SCALE = 7.0")
    copy = notebook.in_a_worker("model()", recipe)
    copy.load_state_dict(net.state_dict())
    assert type(copy) is not own
    assert torch.equal(copy(x), expected)
    assert not torch.equal(net(x), expected)


def test_a_plugin_files_module_loads_with_or_without_that_file(notebook, beside, tmp_path):
    beside("nets.py", IMPORTS + EVERYTHING)
    section = spec_with(tmp_path / "nets.py", {"kind": "net"}).recipe("a", 4).model
    net, x = Definition(section, 4)(), torch.ones(2, 4)
    check = "import pickle, sys, torch; print(pickle.load(sys.stdin.buffer)(torch.ones(2, 4)))"
    printed = subprocess.check_output([sys.executable, "-P", "-c", check], input=dumps(net))
    assert printed.decode().strip() == str(net(x))
    notebook.run("import nets")
    assert type(pickle.loads(dumps(net))) is notebook.main.nets.Net


def test_modules_beside_the_script_travel_as_they_are_in_memory(notebook, beside):
    beside("sizes.py", "import threading, kit.late\nLOCK = threading.Lock()\nWIDTH = 1")
    beside("kit/late.py", "import sizes\ndef depth():\n    from . import later\n    return later.N")
    beside("kit/later.py", "N = 5")
    beside(
        "zoo.py",
        """
        import sizes
        @nstar.model("net")
        def net() -> int:
            import kit.late
            return getattr(sizes, "WID" + "TH"), kit.late.depth()
        """,
    )
    notebook.run("import zoo, sizes")
    first = notebook.recipe()
    notebook.run("sizes.WIDTH = 3")
    assert notebook.recipe().key != first.key
    assert notebook.in_a_worker("model()") == (3, 5)


def test_a_helper_that_only_a_definition_imports_is_read_again_for_each_sweep(notebook, beside):
    notebook.run("""
        @nstar.model("net")
        def net() -> int:
            import sizes
            return sizes.WIDTH
    """)
    for width in (1, 22):
        beside("sizes.py", f"WIDTH = {width}")
        assert notebook.in_a_worker("model()") == width


def test_an_arms_model_and_loss_share_their_globals(notebook):
    notebook.run("""
        PENALTIES = []
        @nstar.model("net")
        def net() -> int:
            PENALTIES.append(7)
        @nstar.loss("with_penalty")
        def with_penalty(predicted, y):
            return PENALTIES[-1]
    """)
    recipe = notebook.recipe(training={"loss": "with_penalty"})
    call = "model() or Definition(recipe.training.loss, 4)(predicted=0, y=0)"
    assert notebook.in_a_worker(call, recipe) == 7


@pytest.mark.parametrize(
    "cell",
    [
        pytest.param(
            """
            def main():
                latest = 0
                @nstar.model("net")
                def net() -> int:
                    nonlocal latest
                    latest = 7
                nstar.loss("with_penalty")(lambda predicted, y: latest)
            main()
            """,
            id="a closure",
        ),
        pytest.param(
            """
            PENALTIES = []
            @nstar.model("net")
            def net(note=PENALTIES.append) -> int:
                note(7)
            nstar.loss("with_penalty")(lambda predicted, y: sum(PENALTIES))
            """,
            id="one list by two ways",
        ),
        pytest.param(
            """
            @nstar.model("net")
            class Net(nn.Sequential):
                penalty = 0
                def __init__(self):
                    super(Net, self).__init__()
                    type(self).penalty = 7
            nstar.loss("with_penalty")(lambda predicted, y: Net.penalty)
            """,
            id="a class",
        ),
    ],
)
def test_an_arms_model_and_loss_share_what_they_share_here(notebook, cell):
    notebook.run(cell)
    recipe = notebook.recipe(training={"loss": "with_penalty"})
    call = "model() or Definition(recipe.training.loss, 4)(predicted=0, y=0)"
    assert notebook.in_a_worker(call, recipe) == 7


def test_a_teacher_and_its_student_have_one_class(notebook):
    notebook.run("""
        class Block: ...
        TEACHER = Block()
        nstar.task("taught")(lambda n, d, rng: isinstance(TEACHER, Block))
        nstar.model("net")(lambda: Block())
    """)
    recipe = notebook.recipe(task={"kind": "taught"})
    assert notebook.in_a_worker("Definition(recipe.task, 4)(n=1, rng=None)", recipe) is True


def test_annotations_that_are_strings_still_convert_fields(notebook):
    notebook.run("""
        from __future__ import annotations
        from typing import Literal
        @nstar.model("net")
        def net(sizes: list[Literal[1, 2]] = (1, 2)) -> int:
            return sizes
    """)
    assert notebook.in_a_worker("model()") == [1, 2]


def test_a_worker_trains_on_a_task_from_a_cell_and_shows_the_cells_lines(notebook):
    notebook.run(LINEAR_TASK)
    call = "run_job(Job(recipe=recipe, trials=((32, 0),)), code)"
    recipe = notebook.recipe("linear", task={"kind": "plane"})
    assert notebook.in_a_worker(call, recipe)[0].test_error < 0.01
    notebook.run("SECRET = 'hunter2'\n" + LINEAR_TASK.replace("x, x @", "x, x[:, 9] @"))
    recipe = notebook.recipe("linear", task={"kind": "plane"})
    assert "line 6, in plane\n    return x, x[:, 9] @" in notebook.in_a_worker(call, recipe)
    assert "hunter2" not in plugins.code_for(notebook.store, recipe)[0]


def test_only_what_the_spec_uses_must_pickle_and_the_object_is_named(notebook, beside, monkeypatch):
    beside("shared.py", "import threading\nGUARD = threading.Lock()")
    notebook.run("""
        import shared
        STATE, LARGE = {"lock": threading.Lock()}, np.zeros(2**18)
        nstar.model("net")(lambda d: nn.Linear(d, 1))
        nstar.model("locked")(lambda d: STATE)
        nstar.model("guarded")(lambda d: shared.GUARD)
        nstar.model("large")(lambda d: LARGE)
    """)
    monkeypatch.setattr(snapshots, "MOST_BYTES", 2**20)
    assert notebook.recipe().user_code
    for kind, complaint in {
        "locked": r"(?s)arms.a.model: model 'locked' cannot be sent.* STATE → lock is a .*line 5",
        "guarded": "shared → GUARD is a lock",
        "large": "LARGE is a ndarray: what is captured comes to over 1 MiB",
    }.items():
        with pytest.raises(SpecError, match=complaint):
            notebook.recipe(kind)


def test_a_spec_built_before_a_redefinition_gets_the_new_code_and_defaults(notebook):
    cell = "@nstar.model('net')\ndef net(d, width=4, depth=1) -> nn.Module: ..."
    notebook.run(cell)
    spec = SweepSpec.parse(spec_text({"kind": "net", "depth": 1}))
    first = notebook.bound(spec.to_yaml())
    notebook.run(cell.replace("width=4, depth=1", "width=8, depth=2"))
    assert notebook.bound(spec.to_yaml()).arms["a"].model.arguments == {"width": 8, "depth": 1}
    with pytest.raises(SpecError, match="the code of 'net' has changed"):
        notebook.bound(first.to_yaml())


def test_a_default_can_be_swept_before_the_code_has_a_hash(notebook):
    notebook.run("@nstar.model('net')\ndef net(d, width=4) -> nn.Module: ...")
    axis = {"field": "model.width", "values": [2, 8]}
    assert SweepSpec.parse(spec_text({"kind": "net"}, axis=axis)).recipe("a", 8).model.width == 8


def test_a_model_is_built_here_only_to_learn_what_it_is_and_leaves_no_trace(notebook):
    notebook.run("""
        CALLS = []
        @nstar.model("net")
        def net(d):
            CALLS.append("net")
            return nn.Linear(d, 1)
        @nstar.model("annotated")
        def annotated(d) -> nn.Module:
            CALLS.append("annotated")
        nstar.model("unused")(lambda: CALLS.append("unused"))
    """)
    state = torch.get_rng_state()
    assert notebook.recipe().key == notebook.recipe().key
    notebook.recipe("annotated")
    assert notebook.main.CALLS == ["net"]
    assert torch.equal(torch.get_rng_state(), state)


def test_named_files_are_imported_once_and_the_services_offer_stays(notebook, tmp_path):
    log = tmp_path / "imports"
    path = write(tmp_path, f"print(file=open({str(log)!r}, 'a'), flush=True)", LINEAR_TASK)
    notebook.settings = notebook.settings.model_copy(update={"plugins": str(path)})
    notebook.store.publish("plugins", offer := '{"descriptions": [], "fault": "theirs"}')
    recipes = [notebook.recipe("linear", task={"kind": "plane"}) for _ in range(2)]
    assert log.read_text() == "\n"
    assert notebook.store.published("plugins") == offer

    path.write_text(path.read_text().replace("x, x @", "x, 1 / 0 @"))
    edited = notebook.recipe("linear", task={"kind": "plane"})
    assert recipes[0].key == recipes[1].key != edited.key
    call = "run_job(Job(recipe=recipe, trials=((8, 0),)), code)"
    assert line_of(path, "1 / 0") in notebook.in_a_worker(call, edited)
