"""Finding plug-ins, describing them, and binding specs to them."""

import os
import pickle
import subprocess
import sys

import pytest

import nstar
from nstar.errors import SpecError
from nstar.plugins.bundles import gather
from nstar.plugins.faults import PluginError
from nstar.plugins.importing import registered
from nstar.plugins.loading import absolute, describe_apart, gathered, sources
from nstar.plugins.manifest import PluginManifest
from nstar.plugins.signatures import arguments
from nstar.spec.catalog import catalog
from nstar.spec.sweep import SweepSpec
from tests.support.plugins import LINEAR_TASK, line_of, load, spec_text, spec_with, write
from tests.support.service import until

RICH = """
    import enum
    from typing import Annotated, Literal
    from pydantic import Field

    class Norm(enum.Enum):
        batch = "batch"
        layer = "layer"

    @nstar.model("rich")
    def rich(
        d: int,
        depth: Annotated[int, Field(ge=1, le=8, description="Layers.")],
        width=16,
        rate: float | None = 0.1,
        act: Literal["relu", "tanh"] = "relu",
        sizes: list[int] = [4, 4],
        pair: tuple[int, float] = (1, 2),
        gamma: float | Literal["scale"] = "scale",
        norm: Norm = Norm.batch,
        bias=True,
    ) -> "Anything":
        '''A model with many fields.'''
"""


@pytest.fixture
def rich(tmp_path):
    return write(tmp_path, RICH, LINEAR_TASK)


def key(path, **fields):
    return spec_with(path, {"kind": "rich", "depth": 2} | fields).recipe("a", 4).key


def refusals(path, model, **fields):
    with pytest.raises(SpecError) as refusal:
        spec_with(path, model, **fields)
    return {problem.path: problem.message for problem in refusal.value.problems}


def test_fields_reach_the_definition_as_the_types_it_declares(rich):
    model = {"kind": "rich", "depth": 2, "width": {"scale": 1.6}, "sizes": [3], "norm": "layer"}
    section = spec_with(rich, model).recipe("a", 4).model
    given = arguments(registered("model", "rich", section.plugin.sha256), section.arguments)
    assert given.pop("norm").name == "layer"
    assert given == {
        **{"depth": 2, "width": 6, "rate": 0.1, "act": "relu", "sizes": [3]},
        **{"pair": (1, 2.0), "gamma": "scale", "bias": True},
    }


def test_every_faulty_field_is_refused_with_its_path(rich):
    model = {"kind": "rich", "widht": 3, "width": True, "act": "gelu", "sizes": [1.5], "gamma": "x"}
    found = refusals(rich, model, task={"kind": "plane", "nois": 1})
    own = {path.removeprefix("arms.a.model."): message for path, message in found.items()}
    assert own.keys() == {"task.nois", "depth", "widht", "width", "act", "sizes[0]", "gamma"}
    assert "did you mean 'width'" in own["widht"]
    assert "did you mean 'noise'" in own["task.nois"]
    assert "a number or 'scale'" in own["gamma"]


def test_a_setting_that_follows_d_keeps_its_bounds(rich):
    found = refusals(rich, {"kind": "rich", "depth": {"scale": 1}}, dims=[4, 16])
    assert found == {"arms.a.model.depth": "at d=16, must be at most 8, not 16"}


def test_an_unknown_kind_is_compared_with_the_plugins_too(rich):
    assert "did you mean 'rich'" in refusals(rich, {"kind": "ritch"})["arms.a.model.kind"]
    assert "unknown kind" in refusals(rich, {"kind": "plane"})["arms.a.model.kind"]


def test_the_catalog_schema_has_the_fields_and_their_bounds(rich):
    schema = catalog(load([str(rich)])).models["rich"].fields
    assert schema["description"] == "A model with many fields."
    assert schema["required"] == ["kind", "depth"]
    assert schema["properties"]["depth"]["description"] == "Layers."
    assert schema["properties"]["depth"]["oneOf"][0]["maximum"] == 8


def test_a_stored_spec_reloads_with_no_plugin_present(rich):
    model = {"kind": "rich", "depth": {"scale": 0.5}, "rate": None}
    spec = spec_with(rich, model, task={"kind": "plane", "noise": 0.5})
    rich.unlink()
    for again in (
        SweepSpec.parse(spec.to_yaml()),
        SweepSpec.model_validate_json(spec.model_dump_json()),
        pickle.loads(pickle.dumps(spec)),
    ):
        assert again == spec
        assert again.recipe("a", 4).key == spec.recipe("a", 4).key
        assert again.arms["a"].model.arguments["rate"] is None


def test_a_saved_spec_cannot_name_code_that_is_not_on_offer(rich):
    saved = spec_with(rich, {"kind": "rich", "depth": 2}).to_yaml()
    with pytest.raises(SpecError, match="unknown kind 'rich'"):
        SweepSpec.parse(saved, plugins=PluginManifest())
    rich.write_text(rich.read_text() + "# edited\n")
    with pytest.raises(SpecError, match=r"model\.plugin: the code of 'rich' has changed"):
        SweepSpec.parse(saved, plugins=load([str(rich)]))


def test_the_key_follows_the_code_and_the_fields_but_not_how_they_are_saved(rich, tmp_path):
    plain = key(rich)
    assert key(rich, width=16.0, sizes=[4, 4], pair=[1, 2.0]) == plain
    assert key(rich, width=17) != plain
    assert key(rich, rate=None) != plain

    copy = tmp_path / "elsewhere" / rich.name
    copy.parent.mkdir()
    copy.write_bytes(b"\xef\xbb\xbf" + rich.read_bytes().replace(b"\n", b"\r\n"))
    assert key(copy) == plain
    copy.write_text(rich.read_text() + "LIMIT = 2\n")
    assert key(copy) != plain


def test_modules_beside_a_plugin_go_with_it_and_into_its_hash(tmp_path):
    path = write(tmp_path, "import json, scipy\ndef later():\n    from kit.parts import gear\n")
    write(tmp_path, "from . import oil\n", name="kit/parts/gear.py")
    oil = write(tmp_path, name="kit/parts/oil.py")
    for bystander in ("unused.py", "json.py"):
        write(tmp_path, name=bystander)
    bundle = gather(str(path))
    kit = {"kit", "kit.parts", "kit.parts.gear", "kit.parts.oil"}
    assert bundle.modules.keys() == {bundle.entry, *kit}
    oil.write_text("GRADE = 2\n")
    assert gather(str(path)).sha256 != bundle.sha256


def test_two_versions_live_in_one_process_each_with_its_own_helpers(tmp_path):
    source = """
        @nstar.model("versioned")
        def versioned() -> int:
            import version_helper
            return version_helper.VERSION
    """
    hashes = []
    for version in (1, 2):
        write(tmp_path, f"VERSION = {version}", name="version_helper.py")
        hashes.append(load([str(write(tmp_path, source))]).descriptions[0].ref.sha256)
    found = [registered("model", "versioned", sha).definition() for sha in hashes * 2]
    assert found == [1, 2, 1, 2]


def test_a_module_in_the_working_directory_is_found_from_another(tmp_path, monkeypatch):
    write(tmp_path, "from .sizes import N\n", LINEAR_TASK, name="lab/tasks.py")
    write(tmp_path, "N = 1", name="lab/sizes.py")
    write(tmp_path, LINEAR_TASK.replace("plane", "flat"), name="my tasks.py")
    monkeypatch.chdir(tmp_path)
    setting = absolute(" lab.tasks, my tasks.py,")
    monkeypatch.chdir(tmp_path.parent)
    assert [d.kind for d in load(sources(setting)).descriptions] == ["plane", "flat"]


def test_the_working_directory_may_have_a_comma_in_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "Doe, Jo", LINEAR_TASK).parent)
    setting = absolute(absolute("mine.py"))
    assert [d.kind for d in load(sources(setting)).descriptions] == ["plane"]


@pytest.mark.parametrize(
    "parameter", ["act=np.tanh", "act=np.ndarray", "act: type = float", "act: np.dtype = None"]
)
def test_a_parameter_that_no_spec_can_set_keeps_its_default(tmp_path, parameter):
    path = write(tmp_path, f'@nstar.model("m")\ndef m(d, width=3, {parameter}): ...')
    assert spec_with(path, {"kind": "m"}).arms["a"].model.arguments == {"width": 3}
    with pytest.raises(SpecError, match="act: unknown field"):
        spec_with(path, {"kind": "m", "act": "relu"})


def test_an_entry_point_needs_no_setting(tmp_path, monkeypatch):
    write(tmp_path, LINEAR_TASK, name="shipped/tasks.py")
    (info := tmp_path / "shipped-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: shipped\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[nstar.plugins]\ntasks = shipped.tasks\n")
    monkeypatch.syspath_prepend(tmp_path)
    spec = SweepSpec.parse(spec_text({"kind": "linear"}, task={"kind": "plane"}))
    assert spec.task.plugin.sha256 == gather("shipped.tasks").sha256


def test_a_definition_in_this_process_serves_specs_read_in_it():
    @nstar.task("nearby")
    def nearby(n, d, rng, power=2): ...

    spec = SweepSpec.parse(spec_text({"kind": "linear"}, task={"kind": "nearby"}))
    assert spec.task.arguments == {"power": 2}


def test_a_manifest_that_the_first_release_stored_loads_and_is_written_back_alike():
    ref = {"sha256": "ab", "builds": "task", "parameters": "{}"}
    entry = {"role": "task", "kind": "old", "summary": "", "stamp": ref}
    stored = {"descriptions": [entry], "fault": None}
    manifest = PluginManifest.model_validate(stored)
    assert manifest.find("task", "old").sha256 == "ab"
    assert manifest.model_dump(mode="json", exclude_unset=True) == stored


@pytest.mark.parametrize(
    ("source", "complaint", "line"),
    [
        ("x = 1 / 0", "ZeroDivisionError", "1 / 0"),
        ("def broken(:", "SyntaxError", "broken"),
        ("import not_installed", "Install not_installed wherever", "not_installed"),
        ("raise SystemExit(3)", "SystemExit", "raise"),
        ("@nstar.model\ndef bare(d): ...", r'write @nstar.model\("name"\)', "@nstar"),
        ('@nstar.task("t")\ndef t(n, d): ...', "parameters n, d and rng", "@nstar"),
        ('@nstar.task("t")\ndef t(n, d, rng, noise=0): ...', "nstar adds it", "@nstar"),
        ('@nstar.model("m")\ndef m(d, kind=1): ...', "rename it", "@nstar"),
        ('@nstar.model("m")\ndef m(d, o: dict): ...', "'o' that a spec cannot", "@nstar"),
        ('@nstar.loss("l")\ndef l(a): ...', "must take two arguments", "@nstar"),
        (LINEAR_TASK * 2, "registered twice", "@nstar"),
    ],
)
def test_a_broken_plugin_is_refused_at_its_own_line(tmp_path, source, complaint, line):
    path = write(tmp_path, source)
    with pytest.raises(PluginError, match=complaint) as refusal:
        load([str(path)])
    assert line_of(path, line) in str(refusal.value)


def test_a_name_that_leads_to_no_plugin_is_refused(tmp_path):
    for name, complaint in (
        ("absent.py", "no plug-in file"),
        ("absent.module", "no plug-in module 'absent.module'"),
        (str(write(tmp_path)), "registers nothing"),
    ):
        with pytest.raises(PluginError, match=complaint):
            load([name])


def test_loading_apart_imports_nothing_here_and_survives_a_crash(tmp_path):
    path = write(tmp_path, "print('chatter')\n", LINEAR_TASK, name="apart.py")
    assert [d.kind for d in describe_apart(gathered(str(path))).descriptions] == ["plane"]
    assert "nstar_plugin_apart" not in sys.modules
    with pytest.raises(PluginError, match="ended Python, which exited with code 7"):
        describe_apart(gathered(str(write(tmp_path, "import os\nos._exit(7)"))))


@pytest.mark.parametrize(
    ("deed", "complaint"),
    [("ctypes.string_at(0)", "got SIGSEGV"), ("while True: pass", "took over")],
)
def test_an_import_that_crashes_or_hangs_is_named_by_its_line(
    tmp_path, monkeypatch, deed, complaint
):
    def give_up_once_it_hangs(process, bundles, seconds):
        process.stdin.write(bundles)
        process.stdin.close()
        until((tmp_path / "reached").exists)
        raise subprocess.TimeoutExpired(process.args, seconds)

    if complaint == "took over":
        monkeypatch.setattr(subprocess.Popen, "communicate", give_up_once_it_hangs)
    sign = f"import ctypes\nfor _ in [open({str(tmp_path / 'reached')!r}, 'w').close()]:\n"
    path = write(tmp_path, f"def deed():\n    {deed}\n{sign}    deed()")
    with pytest.raises(PluginError, match=complaint) as raised:
        describe_apart(gathered(str(path)))
    assert line_of(path, "    deed()") in str(raised.value)


def test_a_process_that_an_import_leaves_behind_is_not_waited_for(tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    path = write(
        tmp_path, f"import subprocess\nsubprocess.Popen(['cat', {str(gate)!r}])", LINEAR_TASK
    )
    assert describe_apart(gathered(str(path))).kinds("task") == ["plane"]
    gate.write_text("")


def test_registering_loads_nothing_heavy():
    script = (
        "import nstar, sys; nstar.model, nstar.task; print({'torch', 'numpy'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
