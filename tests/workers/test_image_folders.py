"""Images as picture files, in folders and archives."""

import gzip
import io
import os
import random
import shutil
import struct
import subprocess
import sys
import tarfile
import unicodedata
import zipfile
import zlib
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from nstar import SpecError, SweepSpec
from nstar.data import image_formats, images, kept, members, pictures
from nstar.settings import load_settings
from nstar.spec.admission import admit
from nstar.trials import Job
from nstar_workers.jobs import run_job
from nstar_workers.tasks.images import ImageSource

PIXELS = np.random.default_rng(0).integers(256, size=(16, 4, 6, 3), dtype=np.uint8)
NAMES = [
    f"{side}/{label}/{i}.png"
    for side, count in (("train", 6), ("test", 2))
    for label in ("cat", "éléphant")
    for i in range(count)
]
LABELS = [0] * 6 + [1] * 6 + [0, 0, 1, 1]
LITTER = dict.fromkeys(
    [
        ".DS_Store",
        "train/.DS_Store",
        "train/cat/._0.png",
        "train/cat/Thumbs.db",
        "train/.ipynb_checkpoints/0-checkpoint.png",
        "__MACOSX/train/cat/0.png",
    ],
    b"\0\5\26\7",
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NSTAR_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("NSTAR_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def encoded(image, kind="PNG", **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


FILES = {name: encoded(pixels) for name, pixels in zip(NAMES, PIXELS, strict=True)}


def write(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    elif path.suffix:
        with tarfile.open(path, f"w:{path.suffix[1:].replace('tar', '')}") as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                if isinstance(content, tuple):
                    (member.type, member.linkname), content = content, b""
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    else:
        for name, content in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(content)
    return path.name


def spec(file, d=72):
    return f"""
    name: pictures
    task: {{kind: images, file: {file}}}
    dims: [{d}]
    samples: [2]
    arms: {{a: {{model: {{kind: kernel}}}}}}
    """


def admitted(file, d=72):
    return admit(SweepSpec.parse(spec(file, d)), load_settings())


def source(file, d=72):
    task = admitted(file, d).spec.recipe("a", d).task
    return ImageSource(task, d=d, root_seed=0, seed=0, pilot=False)


def shades(file, d=72):
    return source(file, d).images(slice(None)) * 255


def refusal(file):
    with pytest.raises(SpecError) as raised:
        admitted(file)
    return str(raised.value)


@pytest.mark.parametrize("wrapper", ["", "./", "my pets/"])
@pytest.mark.parametrize("name", ["a", "a.tar", "a.tar.gz", "a.tar.bz2", "a.tar.xz", "a.zip"])
def test_every_packing_gives_the_same_rows_in_any_order(folder, name, wrapper):
    files = list((FILES | LITTER).items())
    random.Random(name).shuffle(files)
    # macOS spells accents as separate characters.
    write(folder / name, {unicodedata.normalize("NFD", wrapper + n): c for n, c in files})
    found = source(name)
    assert np.array_equal(found.images(slice(None)), PIXELS / 255)
    assert found.labels.tolist() == LABELS
    assert sorted(found.test_rows) == [12, 13, 14, 15]
    assert not admitted(name).notices


def test_a_folder_and_its_archive_give_the_same_trials(folder):
    write(folder / "pets", FILES)
    shutil.make_archive(folder / "pets", "gztar", folder, "pets")
    one, other = (
        run_job(Job(recipe=admitted(name).spec.recipe("a", 72), trials=((4, 0), (12, 1))))
        for name in ("pets", "pets.tar.gz")
    )
    assert [(t.test_error, t.extras) for t in one] == [(t.test_error, t.extras) for t in other]


@pytest.mark.parametrize("prefix", ["train/", "pets/Train/", "pets/", ""])
def test_without_a_test_folder_a_quarter_is_held_out(folder, prefix):
    files = {prefix + name.removeprefix("train/"): FILES[name] for name in NAMES[:12]}
    found = source(write(folder / "a.tar", files))
    assert (len(found.train_rows), len(found.test_rows)) == (9, 3)
    assert found.labels.tolist() == LABELS[:12]


def test_a_class_may_be_called_train(folder):
    for cut in ("", "train/"):
        files = {n.removeprefix(cut).replace("éléphant", "train"): FILES[n] for n in NAMES[:12]}
        assert source(write(folder / "a.tar", files)).labels.tolist() == LABELS[:12]


def forms():
    colour, grey = PIXELS[0], PIXELS[0, ..., 0]
    as_colour = np.dstack([grey] * 3)
    alpha = np.where(grey > 128, 255, 0).astype(np.uint8)
    palette = Image.fromarray(np.arange(24, dtype=np.uint8).reshape(4, 6))
    palette.putpalette(colour.tobytes())
    holed = colour.copy()
    holed[0, 0] = 255
    turned = Image.Exif()
    turned[0x0112] = 6
    smooth = np.dstack([np.add.outer(np.arange(4) * 20, np.arange(6) * 30)] * 3).astype(np.uint8)
    return {
        "grey.png": (encoded(grey), as_colour),
        "bits.png": (encoded(grey > 128), np.dstack([alpha] * 3)),
        "deep.png": (encoded(grey.astype(np.uint16) * 257), as_colour),
        "opaque.png": (encoded(np.dstack([colour, alpha | 255])), colour),
        "clear.png": (encoded(np.dstack([colour, alpha])), colour | ~alpha[..., None]),
        "clear-grey.png": (encoded(np.dstack([grey, alpha])), as_colour | ~alpha[..., None]),
        "palette.png": (encoded(palette), colour),
        "holed.png": (encoded(palette, transparency=0), holed),
        "LOUD.PNG": (encoded(colour), colour),
        "misnamed.jpg": (encoded(colour), colour),
        "no suffix": (encoded(colour), colour),
        "deeper/down.bmp": (encoded(colour, "BMP"), colour),
        "a.gif": (encoded(palette, "GIF"), colour),
        "a.tif": (encoded(colour, "TIFF"), colour),
        "a.webp": (encoded(colour, "WEBP", lossless=True), colour),
        "a.JPEG": (encoded(smooth, "JPEG", quality=100), smooth),
        "print.jpg": (
            encoded(Image.fromarray(smooth).convert("CMYK"), "JPEG", quality=100),
            smooth,
        ),
        "phone.jpg": (encoded(np.rot90(smooth), "JPEG", quality=100, exif=turned), smooth),
    }


@pytest.mark.parametrize("name", forms())
def test_pictures_are_read_as_a_viewer_shows_them(folder, name):
    content, expected = forms()[name]
    found = shades(write(folder / "a.tar", FILES | {f"train/ant/{name}": content}))
    assert np.abs(found[0] - expected).max() < (2.5 if content[:2] == b"\xff\xd8" else 1e-9)


@pytest.mark.parametrize(("kind", "top"), [(np.uint8, 255), (np.uint16, 65535)])
def test_grey_pictures_have_one_channel_and_keep_their_depth(folder, kind, top):
    grey = PIXELS[..., 0].astype(kind)
    write(folder / "a.tar", {name: encoded(x) for name, x in zip(NAMES, grey, strict=True)})
    assert np.allclose(source("a.tar", 24).images(slice(None)), grey[..., None] / top)


def test_what_is_left_out_is_told(folder):
    others = {"README": b"pets", "train/cat/notes.txt": b"", "val/cat/0.png": FILES[NAMES[0]]}
    (notice,) = admitted(write(folder / "a.zip", FILES | others)).notices
    assert "'README', 'train/cat/notes.txt', 'val/cat/0.png'" in notice
    assert len(shades("a.zip")) == 16


@pytest.mark.parametrize("name", ["a", "a.tar.gz"])
def test_one_message_names_every_faulty_picture(folder, name):
    faulty = {
        "train/cat/0.png": encoded(PIXELS[0, :3]),
        "train/cat/cut.png": FILES[NAMES[0]][:80],
        "train/cat/empty.jpg": b"",
        "train/cat/phone.HEIC": b"\0\0\0\x18ftypheic",
        "train/cat/scan.tif": encoded(np.zeros((4, 6), np.float32), "TIFF"),
        "test/loose.png": FILES[NAMES[0]],
    }
    message = refusal(write(folder / name, FILES | faulty | {"test/dog/0.png": FILES[NAMES[0]]}))
    assert all(repr(file) in message for file in faulty)
    assert "usual 6 × 4: 'train/cat/0.png' is 6 × 3" in message
    assert "none to train on: 'dog'" in message
    assert "1.png" not in message


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.png", "b.png"], "must be laid out"),
        (["train/a.png", "test/a.png"], "must be laid out"),
        (["training/a/0.png", "training/b/0.png", "testing/a/0.png"], "must be laid out"),
        (["train/train/a/0.png", "train/train/b/0.png", "train/test/a/0.png"], "must be laid out"),
        (["a/0.png", "b/c/d/0.png", "b/c/e/0.png"], "must be laid out"),
        (["x/train/a/0.png", "y/train/a/0.png"], "several sets of images, 'x/train', 'y/train'"),
        (["train/a/0.png", "train/a/1.png"], "classes, not 1"),
        (["notes.txt"], "holds no images"),
    ],
)
def test_another_layout_is_refused_and_not_guessed(folder, names, message):
    assert message in refusal(write(folder / "a.tar", dict.fromkeys(names, FILES[NAMES[0]])))


def test_links_are_followed_only_inside_the_archive(folder):
    links = {
        "train/cat/a.png": (tarfile.SYMTYPE, "1.png"),
        "train/cat/b.png": (tarfile.LNKTYPE, "train/cat/2.png"),
    }
    assert np.allclose(shades(write(folder / "a.tar", links | FILES))[6:8], PIXELS[1:3])
    (folder / "secret.png").write_bytes(FILES[NAMES[0]])
    links["train/cat/a.png"] = (tarfile.SYMTYPE, str(folder / "secret.png"))
    message = refusal(write(folder / "a.tar", links | FILES))
    assert "links to no image in the archive: 'train/cat/a.png'" in message


@pytest.mark.parametrize("name", ["a.tar", "a.zip"])
def test_no_member_is_written_anywhere(folder, name):
    write(folder / name, FILES | {"train/../../out.png": FILES[NAMES[0]]})
    assert "outside the archive's folder: '../out.png'" in refusal(name)
    assert not list(folder.parent.rglob("*.png"))


@pytest.mark.parametrize("damage", ["cut", "header", "checksum"])
def test_a_damaged_tar_is_not_read_in_part(folder, damage):
    whole = (folder / write(folder / "a.tar", FILES)).read_bytes()
    last = whole.index(b"test/cat/1.png")
    packed = gzip.compress(whole)
    damaged = {
        "cut": whole[:last],
        "header": whole[:last] + b"?" + whole[last + 1 :],
        "checksum": packed[:-8] + bytes(4) + packed[-4:],
    }
    (folder / "a.tar").write_bytes(damaged[damage])
    assert "damaged" in refusal("a.tar")


@pytest.mark.parametrize(
    ("kind", "message"), [(tarfile.REGTYPE, "over 1 GiB"), (tarfile.XHDTYPE, "a header claims")]
)
def test_a_huge_member_is_refused_by_its_header(folder, kind, message):
    member = tarfile.TarInfo("train/cat/0.png")
    member.size, member.type = 2**32, kind
    (folder / "a.tar.gz").write_bytes(gzip.compress(member.tobuf()))
    assert message in refusal("a.tar.gz")


@pytest.mark.parametrize(
    ("side", "count", "message"),
    [(9000, 16, "over 1 GiB"), (9000, 1, "is 9000 × 9000"), (60_000, 1, "too large to decode")],
)
def test_a_huge_picture_is_refused_by_its_header(folder, side, count, message):
    small = FILES[NAMES[0]]
    header = b"IHDR" + struct.pack(">II", side, side) + small[24:29]
    huge = small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]
    assert message in refusal(write(folder / "a.tar", FILES | dict.fromkeys(NAMES[:count], huge)))


@pytest.mark.parametrize("name", ["a", "a.tar.xz", "a.zip"])
def test_too_many_bytes_or_files_are_refused(folder, monkeypatch, name):
    write(folder / name, FILES | {"train/cat/big.bmp": bytes(100_000)})
    monkeypatch.setattr(images, "MOST_BYTES", 100_000)
    assert "unpacked; keep fewer" in refusal(name)
    monkeypatch.setattr(images, "MOST_BYTES", 200_000)
    monkeypatch.setattr(members, "MOST_MEMBERS", 10)
    assert "over 10 files" in refusal(name)


def test_decoding_stops_once_the_colours_pass_the_limit(folder, monkeypatch):
    blank, decoded = encoded(np.zeros((100, 100, 3), np.uint8)), Mock(wraps=pictures._decoded)
    monkeypatch.setattr(images, "MOST_BYTES", len(NAMES) * 100 * 100)
    monkeypatch.setattr(pictures, "_decoded", decoded)
    assert "unpacked; keep fewer" in refusal(write(folder / "a", dict.fromkeys(NAMES, blank)))
    assert decoded.call_count == len(NAMES) // 3 + 1


def test_an_edited_picture_is_seen(folder):
    before = admitted(write(folder / "a", FILES)).spec.recipe("a", 72).key
    write(folder / "a", {NAMES[0]: encoded(~PIXELS[0])})
    assert admitted("a").spec.recipe("a", 72).key != before
    assert np.allclose(shades("a")[0], ~PIXELS[0])


def test_a_file_that_changes_while_it_is_read_is_not_cached(folder, monkeypatch):
    def read_after_an_edit(path, read=image_formats.read_any, **limits):
        write(path, FILES | {NAMES[0]: encoded(~PIXELS[0])})
        return read(path, **limits)

    with monkeypatch.context() as patch:
        patch.setattr(image_formats, "read_any", read_after_an_edit)
        assert "changed while it was read" in refusal(write(folder / "a.tar", FILES))
    assert np.allclose(shades(write(folder / "a.tar", FILES)), PIXELS)


def test_another_process_maps_the_cache_and_loads_neither_a_decoder_nor_torch(folder):
    task = admitted(write(folder / "a.tar", FILES)).spec.recipe("a", 72).task
    script = f"""if True:
        import sys, numpy, nstar
        from nstar.data.images import read_images
        from nstar.settings import load_settings
        from nstar.spec.admission import admit

        x = read_images({task.sha256!r}, sys.exit).x
        admit(nstar.SweepSpec.parse({spec("a.tar")!r}), load_settings())
        print(x.dtype, x.sum(), type(x.base.base).__name__, {{"PIL", "torch"}} & set(sys.modules))
    """
    said = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert said == f"uint8 {PIXELS.sum()} memmap set()\n"


def test_a_cache_that_is_cut_short_or_cannot_be_written_costs_only_time(folder, monkeypatch):
    admitted(write(folder / "a.tar", FILES))
    (cached,) = (folder.parent / "cache").rglob("*.npy")
    whole = cached.read_bytes()
    for size in (0, 500, len(whole) - 200):
        images._opened.cache_clear()
        cached.unlink()
        cached.write_bytes(whole[:size])
        assert np.allclose(shades("a.tar"), PIXELS)
        assert cached.read_bytes() == whole
    monkeypatch.setenv("NSTAR_CACHE_DIR", str(folder / "a.tar" / "cache"))
    assert np.allclose(shades("a.tar"), PIXELS)


def test_the_cache_drops_what_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setattr(kept, "MOST_BYTES", 25_000)
    for age, name in enumerate("abac"):
        kept.kept(path := tmp_path / "kept" / f"{name}.npy", lambda: [np.zeros(10_000, np.uint8)])
        if age < 2:
            os.utime(path, (age, age))
    assert sorted(file.stem for file in path.parent.glob("*.npy")) == ["a", "c"]


def test_a_class_may_be_a_link_to_another_folder_of_data(folder):
    write(folder / "a", FILES)
    (folder / "a/train/cat").rename(folder / "cats")
    (folder / "a/train/cat").symlink_to(folder / "cats")
    assert np.allclose(shades("a"), PIXELS)
