"""Images from CIFAR-10's own formats and from .npz files."""

import os
import pickle
import shutil
import struct
import tracemalloc

import numpy as np
import pytest
from sklearn.datasets import load_digits

from nstar import SpecError, SweepSpec
from nstar.data import images
from nstar.settings import load_settings
from nstar.spec.admission import admit
from nstar.trials import Job
from nstar_workers import learner
from nstar_workers.datasets import Dataset
from nstar_workers.jobs import run_job
from nstar_workers.tasks.images import ImageSource

PIXELS = np.random.default_rng(0).integers(256, size=(30, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(30) % 10
BATCHES = {"data_batch_1": slice(0, 10), "data_batch_2": slice(10, 20), "test_batch": slice(20, 30)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NSTAR_DATA_DIR", str(tmp_path))
    monkeypatch.setenv("NSTAR_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path


def admitted(file, d, *, model="{kind: kernel}", training="{}", more=""):
    text = f"""
    name: images
    task: {{kind: images, file: {file}, {more}}}
    dims: [{d}]
    samples: [8]
    arms: {{a: {{model: {model}, training: {training}}}}}
    """
    return admit(SweepSpec.parse(text), load_settings()).spec.recipe("a", d)


class Python2Pickler(pickle._Pickler):
    """Writes text and bytes as Python 2's str, as in the files that CIFAR-10 ships."""

    def save(self, value, save_persistent_id=True):
        if not isinstance(value, str | bytes):
            return super().save(value, save_persistent_id)
        data = value.encode() if isinstance(value, str) else value
        return self.write(pickle.BINSTRING + struct.pack("<i", len(data)) + data)


def write_cifar(folder, version):
    folder.mkdir()
    (folder / "readme.html").write_text("<p>")
    for name, rows in BATCHES.items():
        planes = PIXELS[rows].transpose(0, 3, 1, 2).reshape(10, -1)
        if version == "binary":
            records = np.column_stack([LABELS[rows], planes]).astype(np.uint8)
            (folder / f"{name}.bin").write_bytes(records.tobytes())
        else:
            with (folder / name).open("wb") as file:
                Python2Pickler(file, 2).dump({"data": planes, "labels": LABELS[rows].tolist()})


def assert_serves_the_images(recipe):
    source = Dataset(recipe, 0)
    assert (recipe.task.most_samples(), recipe.test_samples, source.signature.outputs) == (
        20,
        10,
        10,
    )
    for (x, y), rows in ((source.train(20), slice(0, 20)), (source.test(10), slice(20, 30))):
        served = sorted(zip(x.tolist(), y, strict=True))
        expected = zip((PIXELS[rows].reshape(len(x), -1) / 255).tolist(), LABELS[rows], strict=True)
        assert served == sorted(expected)
        assert y.dtype == np.int64


@pytest.mark.parametrize("version", ["python", "binary"])
@pytest.mark.parametrize("name", ["batches", "cifar.tar.gz"])
def test_cifar_is_read_from_its_folder_or_its_archive(folder, version, name):
    write_cifar(folder / "batches", version)
    shutil.make_archive(folder / "cifar", "gztar", folder, "batches")
    assert_serves_the_images(admitted(name, 3072))


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["keras", "torch"])
def test_an_npz_is_read_with_channels_last_or_first(folder, axes):
    x, y = PIXELS.transpose(axes), LABELS[:, None]
    np.savez(folder / "a.npz", x_train=x[:20], y_train=y[:20], x_test=x[20:], y_test=y[20:])
    assert_serves_the_images(admitted("a.npz", 3072))


def test_held_out_images_are_never_trained_on_and_training_sets_nest(folder):
    np.savez(folder / "a.npz", x=PIXELS, y=np.where(LABELS % 2, "odd", "even"))
    recipe = admitted(
        "a.npz", 3072, more="validation_rows: 5, noise: 0.1", training="{ridge: oracle}"
    )
    source, most = Dataset(recipe, 0), recipe.task.most_samples()
    parts = source.train(most), source.test(100), source.validation(100)
    assert [len(part.x) for part in parts] == [18, 7, 5]
    assert len({row.tobytes() for part in parts for row in part.x}) == 30
    assert all((a == b[:4]).all() for a, b in zip(source.train(4), parts[0], strict=True))
    assert set(parts[1].y) == {0, 1}
    assert not np.array_equal(Dataset(recipe, 1).test(7).x, parts[1].x)


def test_a_smaller_d_shrinks_the_same_images(folder):
    np.savez(folder / "a.npz", x=PIXELS, y=LABELS)
    whole, halved, thirds = (
        Dataset(admitted("a.npz", 3 * s * s), 0).train(5).x for s in (32, 16, 3)
    )
    assert np.allclose(
        halved.reshape(5, 16, 16, 3), whole.reshape(5, 16, 2, 16, 2, 3).mean(axis=(2, 4))
    )
    assert np.allclose(thirds.mean(axis=1), whole.mean(axis=1))


def test_shrinking_never_holds_all_images_at_full_size(folder):
    pixels = np.random.default_rng(0).integers(256, size=(200, 192, 192), dtype=np.uint8)
    np.savez(folder / "a.npz", x=pixels, y=np.arange(200) % 2)
    source = ImageSource(admitted("a.npz", 16).task, d=16, root_seed=0, seed=0, pilot=False)
    tracemalloc.start()
    shrunk = source.images(np.arange(200)[::-1])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * pixels.size
    assert np.allclose(shrunk[::-1, ..., 0], pixels.reshape(200, 4, 48, 4, 48).mean((2, 4)) / 255)


@pytest.mark.parametrize(
    "model", ["{kind: kernel}", "{kind: image_kernel, layers: [{pooling: 2}]}"]
)
def test_kernels_learn_real_digits_and_report_accuracy(folder, model):
    digits = load_digits()
    np.savez(folder / "digits.npz", x=digits.images, y=digits.target)
    recipe = admitted("digits.npz", 64, model=model, more="test_rows: 100")
    few, many = run_job(Job(recipe=recipe, trials=((10, 0), (90, 0))))
    assert few.test_error > 0.3 > many.test_error
    assert many.extras["accuracy"] == 1 - many.test_error
    x, y = Dataset(recipe, 0).test()
    scores = learner.fit(recipe, n=90, seed=0).predict(x)
    assert np.mean(scores.argmax(axis=1) != y) == many.test_error


def test_the_content_of_the_file_is_part_of_the_key(folder):
    keys = set()
    for labels in (LABELS, LABELS[::-1]):
        np.savez_compressed(folder / "a.npz", x=PIXELS, y=labels)
        keys.add(admitted("a.npz", 3072).key)
    assert len(keys) == 2


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        (
            {"pictures": PIXELS},
            {},
            "task.file: the .npz needs the arrays 'x' and 'y'; it has 'pictures'",
        ),
        ({"x": PIXELS.reshape(30, -1), "y": LABELS}, {}, "x must be numbers of shape"),
        ({"x": PIXELS, "y": LABELS[1:]}, {}, "give one label each"),
        ({"x": PIXELS, "y": LABELS, "x_test": PIXELS}, {}, "no 'y_test'"),
        (
            {"x": PIXELS, "y": LABELS, "x_test": PIXELS[:, :9], "y_test": LABELS},
            {},
            r"'x_test' is uint8 \[9, 32, 3\]",
        ),
        (
            {"x": PIXELS, "y": LABELS, "x_test": PIXELS / 255, "y_test": LABELS},
            {},
            "'x_test' is float64",
        ),
        ({"x": PIXELS, "y": LABELS / 3}, {}, "use the `table` task"),
        ({"x": PIXELS, "y": LABELS * 0}, {}, "classes, not 1"),
        ({"x": PIXELS * np.nan, "y": LABELS}, {}, "NaN"),
        ({"x": PIXELS.astype(object), "y": LABELS}, {}, "damaged"),
        ({"x": PIXELS[..., 0], "y": LABELS}, {}, "d must be 1024"),
        ({"x": PIXELS, "y": LABELS}, {"more": "test_rows: 30"}, "leaves none of the 30 images"),
        ({"x": PIXELS, "y": LABELS}, {"more": f"sha256: {'a' * 64}"}, "its hash is now"),
        (
            {"x": PIXELS, "y": LABELS},
            {"training": "{ridge: oracle}"},
            "training.ridge: oracle needs validation rows",
        ),
        (
            {"x": PIXELS.reshape(30, 16, 64, 3), "y": LABELS},
            {"model": "{kind: image_kernel}"},
            r"model.shape: .* need \[16, 64, 3\]",
        ),
    ],
)
def test_a_file_that_does_not_fit_is_refused_at_submission(folder, arrays, options, message):
    np.savez(folder / "a.npz", **arrays)
    with pytest.raises(SpecError, match=message):
        admitted("a.npz", 3072, **options)


def test_arrays_that_are_left_out_are_told(folder):
    np.savez(folder / "a.npz", X=PIXELS, y=LABELS, X_test=PIXELS, y_test=LABELS)
    notices = admitted("a.npz", 3072).task.notices(folder / "a.npz")
    assert notices == ("a.npz: Arrays left out: 'X_test', 'y_test'.",)


def test_a_download_that_was_cut_short_is_refused(folder):
    write_cifar(folder / "batches", "binary")
    shutil.make_archive(folder / "cifar", "gztar", folder, "batches")
    np.savez(folder / "a.npz", x=PIXELS, y=LABELS)
    for path in (folder / "cifar.tar.gz", folder / "batches" / "test_batch.bin", folder / "a.npz"):
        path.write_bytes(path.read_bytes()[:20_000])
    for name in ("cifar.tar.gz", "batches", "a.npz"):
        with pytest.raises(SpecError, match="damaged"):
            admitted(name, 3072)


def test_a_pickle_cannot_call_anything(folder):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "made"),)

    (folder / "batches").mkdir()
    (folder / "batches" / "data_batch_1").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(SpecError, match="mkdir, which CIFAR-10 does not"):
        admitted("batches", 3072)
    assert not (folder / "made").exists()


@pytest.mark.parametrize("name", ["a.npz", "batches"])
def test_images_past_the_size_limit_are_refused(folder, monkeypatch, name):
    monkeypatch.setattr(images, "MOST_BYTES", 50_000)
    write_cifar(folder / "batches", "binary")
    np.savez_compressed(folder / "a.npz", x=PIXELS * 0, y=LABELS)
    with pytest.raises(SpecError, match="unpacked; keep fewer"):
        admitted(name, 3072)


@pytest.mark.parametrize(("more", "untested"), [("", 19), ("test_rows: 5, reserve: true", 10)])
def test_a_source_tells_which_rows_of_the_file_it_serves(folder, more, untested):
    x = np.concatenate([PIXELS[:29], PIXELS[:1]])  # the last test image is a training image too
    np.savez(folder / "a.npz", x=x[:20], y=LABELS[:20], x_test=x[20:], y_test=LABELS[20:])
    task = admitted("a.npz", 768, more=f"validation_rows: 3, noise: 0.5, {more}").task
    halved = x.reshape(30, 16, 2, 16, 2, 3).mean(axis=(2, 4)) / 255
    sources = [ImageSource(task, d=768, root_seed=0, seed=s, pilot=False) for s in range(20)]
    fixed = sources[0].untested_rows().tolist()
    assert len(set(fixed)) == untested
    for source in sources:
        assert source.untested_rows().tolist() == fixed
        assert not set(fixed) & set(source.test_rows)
        assert np.allclose(source.images(slice(5, 25)), halved[5:25])
        for (served, _), rows in (
            (source.train(8), source.train_rows[:8]),
            (source.test(4), source.test_rows[:4]),
            (source.validation(3), source.validation_rows),
        ):
            assert np.allclose(served, halved[rows].reshape(len(rows), -1))
        assert (source.train_labels(8) == source.train(8).y).all()


def test_copies_are_split_as_they_were_for_stored_trials(folder):
    which = np.arange(30) % 20
    np.savez(folder / "a.npz", x=PIXELS[which], y=which % 2)
    source = ImageSource(admitted("a.npz", 3072).task, d=3072, root_seed=0, seed=0, pilot=False)
    assert source.test_rows.tolist() == [14, 4, 7, 24, 3, 23, 27]
