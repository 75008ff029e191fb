"""An image kernel's features, as pieces that a sweep makes once and shares."""

import io
import subprocess
import time
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits

import nstar
from nstar.data import files
from nstar.peaks import known_peaks
from nstar.settings import load_settings
from nstar.spec.admission import admit
from nstar.spec.pieces import pieces, seconds_of
from nstar.spec.writing import dump_document
from nstar.trials import Job
from nstar_services.dispatcher.workshop import Workshop
from nstar_services.pieces import PieceFolder
from nstar_workers import jobs
from nstar_workers.kernels.image_features import find_anchors
from nstar_workers.learner import pieces as stored_pieces
from nstar_workers.learner.pieces import StoredFeatures, image_source
from tests.support import small
from tests.support.service import NSTAR, environment

MEASURED = ["arm", "n", "seed", "train_error", "test_error", "param_norm", "ridge"]


def arm(kappa, anchors=(32, 96)):
    layers = [{"pooling": 2}, {"kappa": {"kind": kappa}, "pooling": "global"}]
    return {"model": {"kind": "image_kernel", "layers": layers, "anchors": list(anchors)}}


def digits(folder, copies=1, **task):
    """Further copies are noisy ones, which only make the file longer."""
    x, y = load_digits(return_X_y=True)
    x = np.concatenate([x + np.random.default_rng(i).random(x.shape) for i in range(copies)])
    x, y = x.reshape(-1, 8, 8) / 17, np.tile(y, copies)
    split = {"x_train": x[300:], "y_train": y[300:], "x_test": x[:300], "y_test": y[:300]}
    np.savez(folder / "digits.npz", **split)
    return {
        "name": "features",
        "task": {"kind": "images", "file": str(folder / "digits.npz"), **task},
        "dims": [64],
        "samples": [40, 1100],
        "target_error": 0.2,
        "seeds": 2,
        "arms": {"exp": arm("exp"), "linear": arm("linear")},
    }


def stored(home):
    seen = {path.name: path.stat() for path in (home / "features").glob("*") if not path.suffix}
    return {name: (stat.st_ino, stat.st_mtime_ns) for name, stat in seen.items()}


def recipe(spec, folder, monkeypatch, label="exp"):
    monkeypatch.setenv("NSTAR_DATA_DIR", str(folder))
    spec = spec | {"task": spec["task"] | {"file": "digits.npz"}}
    return admit(nstar.SweepSpec.model_validate(spec), load_settings()).spec.recipe(label, 64)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("digits")


@pytest.fixture(scope="module")
def sweep(folder):
    return nstar.run(digits(folder, copies=2) | {"metrics": ["cross_entropy"]})


def test_it_learns_and_says_where_its_anchors_come_from(sweep):
    assert sweep.status.state == "succeeded"
    errors = sweep.trials.groupby(["arm", "n"])["test_error"].mean()
    assert errors["exp", 1100] < 0.1 < errors["exp", 40]
    assert "without their labels" in repr(sweep)


def test_arms_share_their_anchors_and_a_later_sweep_makes_nothing(sweep, folder):
    exp, linear = (pieces(sweep.spec.recipe(label, 64)) for label in ("exp", "linear"))
    assert [piece.work for piece in exp] == [piece.work for piece in linear]
    before = stored(load_settings().home)
    assert set(before) >= {piece.name for piece in (*exp, *linear)}
    assert len({piece.name for piece in (*exp, *linear)}) == 1 + 2 * 2
    spec = digits(folder, copies=2, noise=0.1) | {"samples": [70], "seeds": 3}
    assert nstar.run(spec).status.trials.done == 6
    assert stored(load_settings().home) == before


def test_arms_with_one_first_layer_are_made_together_and_once(tmp_path, monkeypatch):
    begun, begin = [], Workshop.begin

    def noted(self, making):
        begun.append((making.place, len(making.recipes)))
        begin(self, making)

    monkeypatch.setattr(Workshop, "begin", noted)
    nstar.run(digits(tmp_path, copies=2) | {"samples": [40], "root_seed": 1})
    assert sorted(begun) == [(0, 1), (1, 2), (2, 2)]


@pytest.mark.parametrize("n", [40, 1100])
def test_the_model_behind_a_row_takes_images(sweep, n):
    row = {"arm": "exp", "n": n, "seed": 1}
    data, model = sweep.data(**row), sweep.model(**row)
    error = np.mean(model.predict(data.x_test).argmax(axis=1) != data.y_test)
    assert [error] == list(sweep.trials.query("arm == 'exp' and n == @n and seed == 1").test_error)


def test_a_worker_that_is_sent_no_pieces_computes_the_same(sweep, folder, monkeypatch):
    own = recipe(digits(folder, copies=2), folder, monkeypatch)
    (record,) = jobs.run_job(Job(recipe=own, trials=((1100, 0),)))
    row = sweep.trials.query("arm == 'exp' and n == 1100 and seed == 0").iloc[0]
    assert record.param_norm == pytest.approx(row.param_norm, rel=1e-4)


def test_a_piece_that_is_cut_short_is_made_again(sweep, folder):
    home, wanted = load_settings().home, pieces(sweep.spec.recipe("exp", 64))
    whole = {(path := home / "features" / piece.name): path.read_bytes() for piece in wanted[:2]}
    for (path, content), lost in zip(whole.items(), (2000, 1), strict=True):
        path.write_bytes(content[:-lost])
    assert nstar.run(digits(folder, copies=2) | {"samples": [50]}).status.trials.done == 4
    assert np.array_equal(*(np.load(io.BytesIO(each)) for each in (content, path.read_bytes())))
    assert [path.stat().st_size for path in whole] == [len(each) for each in whole.values()]


def test_a_worker_computes_what_it_cannot_read(sweep, folder, tmp_path, monkeypatch):
    own = recipe(digits(folder, copies=2), folder, monkeypatch, "linear")
    (tmp_path / "zeros").write_bytes(bytes(1000))
    paths = (tmp_path / name for name in ("zeros", "zeros", "deleted"))
    given = {piece.name: path for piece, path in zip(pieces(own), paths, strict=True)}
    monkeypatch.setattr(files, "given", given.get)
    (record,) = jobs.run_job(Job(recipe=own, trials=((40, 0),)))
    row = sweep.trials.query("arm == 'linear' and n == 40 and seed == 0").iloc[0]
    assert record.param_norm == pytest.approx(row.param_norm, rel=1e-4)


def test_metrics_are_tried_without_making_the_arms_features(tmp_path, monkeypatch):
    own = recipe(digits(tmp_path) | {"metrics": ["cross_entropy"]}, tmp_path, monkeypatch)
    monkeypatch.setattr(stored_pieces, "find_anchors", find := Mock(wraps=find_anchors))
    jobs.prepare(own)
    assert [call.args[0].anchors for call in find.call_args_list] == [(8, 8)]


def test_pieces_of_other_anchors_are_not_mixed_in(sweep, folder, tmp_path, monkeypatch):
    own = recipe(digits(folder, copies=2), folder, monkeypatch, "linear")
    given = {piece.name: load_settings().home / "features" / piece.name for piece in pieces(own)}
    monkeypatch.setattr(files, "given", given.get)
    numbers, (anchors, _, last) = torch.tensor([0, 3000]), given
    before = StoredFeatures(own)(numbers)
    with np.load(given[anchors]) as layers:
        np.savez(tmp_path / "other.npz", *(each[::-1] for each in layers.values()))
    given[anchors] = tmp_path / "other.npz"
    del given[last]
    found = StoredFeatures(own)(numbers)
    given = {anchors: given[anchors]}
    monkeypatch.setattr(files, "given", given.get)
    assert torch.equal(found, StoredFeatures(own)(numbers))
    assert not torch.allclose(found[0], before[0])


def test_anchors_come_from_no_seeds_test_images(tmp_path, monkeypatch):
    own = recipe(digits(tmp_path, test_rows=200), tmp_path, monkeypatch)
    untested = image_source(own).untested_rows()
    assert len(untested) > 500
    assert not any(np.isin(image_source(own, s).test_rows, untested).any() for s in range(20))


def test_a_test_set_that_is_not_used_gets_no_features(tmp_path, monkeypatch):
    for task, count in (({}, 1797), ({"test_rows": 200}, 1497)):
        own = recipe(digits(tmp_path, **task), tmp_path, monkeypatch)
        assert pieces(own)[-1].rows.stop == count


def test_scaled_pixels_have_anchors_from_each_seed_and_no_pieces(tmp_path, monkeypatch):
    own = recipe(digits(tmp_path, standardize=True), tmp_path, monkeypatch)
    (record,) = jobs.run_job(Job(recipe=own, trials=((600, 0),)))
    assert not pieces(own)
    assert record.test_error < 0.2


def test_a_trial_that_makes_its_own_features_is_charged_for_them(tmp_path, monkeypatch):
    reads, makes = (
        recipe(digits(tmp_path, standardize=scaled), tmp_path, monkeypatch)
        for scaled in (False, True)
    )
    every_image = 1797 - makes.test_samples
    extra = makes.seconds(every_image) - reads.seconds(every_image)
    assert extra == pytest.approx(seconds_of(pieces(reads)))
    assert makes.memory_bytes(1400) - makes.memory_bytes(400) > 1000 * 64 * 8


def test_memory_counts_the_images_that_anchors_come_from(tmp_path, monkeypatch):
    few, many = (recipe(digits(tmp_path, copies), tmp_path, monkeypatch) for copies in (1, 2))
    assert many.memory_bytes(1) - few.memory_bytes(1) >= 1797 * 64 * 8


def test_the_search_knows_the_peak_at_as_many_images_as_features(tmp_path, monkeypatch):
    spec = digits(tmp_path) | {"arms": {"exp": arm("exp") | {"training": {"ridge": 0}}}}
    own = recipe(spec, tmp_path, monkeypatch)
    before, at, after = jobs.run_job(Job(recipe=own, trials=((48, 0), (96, 0), (192, 0))))
    assert at.test_error > 1.5 * max(before.test_error, after.test_error)
    assert 96 in known_peaks(own)


def test_anchors_are_given_for_each_layer(tmp_path):
    spec = digits(tmp_path) | {"arms": {"a": arm("exp", anchors=[8])}}
    with pytest.raises(nstar.SpecError, match="a number for each of the 2 layers"):
        nstar.run(spec)


def test_features_that_would_fill_the_disk_are_refused_and_others_are_sized(tmp_path, monkeypatch):
    monkeypatch.setenv("NSTAR_DATA_DIR", str(tmp_path))
    spec = digits(tmp_path, file="digits.npz")
    spec["arms"]["same"] = arm("exp") | {"training": {"ridge": 1}}
    spec, size = nstar.SweepSpec.model_validate(spec), 2 * 1797 * 96 * 4

    def admitted(limit):
        return admit(spec, load_settings().model_copy(update={"max_feature_bytes": limit}))

    assert any("take 1.3 MiB of disk" in notice for notice in admitted(size).notices)
    with pytest.raises(nstar.SpecError, match=r"1\.3 MiB of disk.*NSTAR_MAX_FEATURE_BYTES"):
        admitted(size - 1)


def test_pruning_spares_what_an_unfinished_sweep_needs(sweep, tmp_path):
    folder = PieceFolder(load_settings().model_copy(update={"home": tmp_path}))
    needed = pieces(sweep.spec.recipe("linear", 64))
    for name in ("0" * 32, *(piece.name for piece in needed)):
        folder.put(name, b"four")
    assert folder.prune([sweep.spec]) == 4
    assert set(stored(tmp_path)) == {piece.name for piece in needed}
    assert "of features" in small.nstar("prune", home=tmp_path).stdout
    assert not stored(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("variables", [{}, {"RAY_ADDRESS": "local"}], ids=["local", "ray"])
def test_a_killed_run_gives_the_same_table_and_makes_no_piece_twice(tmp_path, variables):
    spec = digits(tmp_path, copies=20)
    spec["task"]["file"] = "digits.npz"
    (path := tmp_path / "spec.yaml").write_text(dump_document(spec))
    calm, home = tmp_path / "calm", tmp_path / "home"
    command, env = [NSTAR, "run", path], environment(home, **variables)
    with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL) as run:
        while len(stored(home)) < 6 and run.poll() is None:
            time.sleep(0.005)
        run.kill()
    finished = stored(home)
    for each, own in ((home, variables), (calm, {})):
        done = small.nstar("run", path, "--out", each / "out", home=each, **own)
        assert done.returncode == 0, done.stderr
    assert 6 <= len(finished) < len(stored(home)) == len(stored(calm))
    assert finished.items() <= stored(home).items()
    killed, whole = (pd.read_csv(each / "out" / "trials.csv")[MEASURED] for each in (home, calm))
    assert killed.equals(whole)
