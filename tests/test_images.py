"""Images, and the readers of MNIST and YFCC100M, in the forms in which people save them."""

import bz2
import codecs
import gzip
import shutil

import numpy as np
import pytest
from PIL import Image
from test_datasets import write_yfcc

from domainbed_fair.data.samples import Samples
from domainbed_fair.lib.errors import UserError
from domainbed_fair.readers import images, mnist, yfcc

GREY = np.random.default_rng(0).integers(256, size=(8, 8), dtype=np.uint8)
INK = np.where(GREY > 128, 255, 0).astype(np.uint8)
BLACK, WHITE = np.zeros_like(INK), np.full_like(INK, 255)


def shown(path, array, mode=None, **options):
    image = Image.fromarray(array)
    (image.convert(mode) if mode else image).save(path, **options)
    (pixels,) = images.decode([images.Source(path)], 8)
    assert (pixels == pixels[..., :1]).all()
    return pixels[..., 0]


@pytest.mark.parametrize(
    ("name", "array"),
    [
        ("a.tif", GREY.astype(np.float32) / 255),
        ("a.tif", GREY.astype(np.float32)),
        ("a.tif", GREY.astype(np.int32)),
        ("a.tif", GREY.astype(np.uint16) * 257),
        ("a.tif", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("a.png", GREY.astype(np.uint16) * 257),
        ("a.png", np.dstack([GREY, GREY, GREY, WHITE])),
    ],
)
def test_every_depth_gives_the_same_picture(tmp_path, name, array):
    assert np.array_equal(shown(tmp_path / name, array), GREY)


def test_a_tiff_in_which_zero_is_white(tmp_path):
    array = GREY.astype(np.uint16) * 257
    assert np.array_equal(shown(tmp_path / "a.tif", array, tiffinfo={262: 0}), 255 - GREY)


@pytest.mark.parametrize(
    "array",
    [
        GREY.astype(np.float32) / 128 - 1,
        GREY.astype(np.float32) / 100,
        np.full((8, 8), np.nan, np.float32),
        GREY.astype(np.int32) << 20,
        GREY.astype(np.uint16),
    ],
)
def test_values_of_no_known_range_are_an_error_that_names_the_file(tmp_path, array):
    with pytest.raises(UserError, match=r"a\.tif has .*; save it with 8 bits"):
        shown(tmp_path / "a.tif", array)


@pytest.mark.parametrize(
    ("name", "array", "options"),
    [
        ("a.png", np.dstack([BLACK, BLACK, BLACK, INK]), {}),
        ("a.webp", np.dstack([BLACK, BLACK, BLACK, INK]), {"lossless": True}),
        ("a.tif", np.dstack([BLACK, INK]), {}),
        ("a.png", np.dstack([BLACK, INK]), {}),
        ("a.png", (255 - INK) // 255, {"transparency": 1}),
        ("a.png", (255 - INK) // 255, {"transparency": 1, "mode": "P"}),
        ("a.gif", (255 - INK) // 255, {"transparency": 1, "mode": "P"}),
    ],
)
def test_black_ink_on_a_transparent_ground_is_black_on_white(tmp_path, name, array, options):
    assert np.array_equal(shown(tmp_path / name, array, **options), 255 - INK)


def test_white_ink_does_not_vanish_and_an_empty_image_is_white(tmp_path):
    assert np.array_equal(shown(tmp_path / "a.png", np.dstack([WHITE, INK])), INK)
    assert np.array_equal(shown(tmp_path / "a.png", np.dstack([GREY, BLACK])), WHITE)


def attached(path, caveats=()):
    zeros = np.zeros(2, np.int64)
    samples = Samples(np.empty(0), zeros, zeros, zeros, ("a", "b"), ("c", "d"), ("e",), caveats=caveats)
    return images.attach(samples, [images.Source(path), None], 8)


def test_pixels_of_an_earlier_decoding_are_not_served_and_caveats_are_kept(tmp_path, monkeypatch):
    Image.fromarray(np.dstack([BLACK, INK])).save(path := tmp_path / "a.png")
    with monkeypatch.context() as earlier:
        earlier.setattr(images, "DECODING", images.DECODING - 1)
        earlier.setattr(images, "_as_rgb", lambda image: image.convert("RGB"))
        assert not attached(path).x.any()
    samples = attached(path, caveats=("3 rows were dropped",))
    assert np.array_equal(samples.x[0, ..., 0], 255 - INK)
    assert samples.caveats == ("3 rows were dropped", "1 of 2 rows had images")


@pytest.mark.parametrize("archive", [None, "zip", "tar", "gztar", "xztar"])
def test_hidden_folders_are_skipped(tmp_path, archive):
    folder = tmp_path / ".a hidden parent" / "loose"
    for name in "a/1.png", "a/._1.png", "a/.ipynb_checkpoints/1.png", "__MACOSX/a/1.png", "b/2.PNG":
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    if archive:
        shutil.make_archive(tmp_path / "packed" / "all", archive, folder)
        folder = tmp_path / "packed"
    assert [source.parts[-2:] for source in images.find_images(folder)] == [["a", "1.png"], ["b", "2.PNG"]]


def write_mnist(root, pattern="raw/{}-{}-ubyte.gz", change=gzip.compress, labels=30):
    ink = np.random.default_rng(0).integers(256, size=(30, 28, 28), dtype=np.uint8)
    for part in "train", "t10k":
        for what, array in ("images", ink), ("labels", np.arange(labels, dtype=np.uint8) % 10):
            path = root / pattern.format(f"{part}-{what}", f"idx{array.ndim}")
            path.parent.mkdir(parents=True, exist_ok=True)
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            path.write_bytes(change(header + array.tobytes()))
    return root / "raw"


@pytest.mark.parametrize(
    ("pattern", "change"),
    [
        ("raw/{}-{}-ubyte", bytes),
        ("raw/{}-{}-ubyte.gz", bytes),
        ("raw/{}-{}-ubyte", gzip.compress),
        ("raw/{}-{}-ubyte.gz", lambda content: gzip.compress(gzip.compress(content))),
        ("raw/archive/{}.{}-ubyte", bytes),
        ("raw/{0}-{1}-ubyte/{0}-{1}-ubyte", bytes),
        ("{}-{}-ubyte.gz", gzip.compress),
    ],
)
def test_mnist_however_it_is_saved(tmp_path, pattern, change):
    clean = mnist.read_ccmnist(write_mnist(tmp_path / "clean"), 28)
    other = mnist.read_ccmnist(write_mnist(tmp_path / "other", pattern, change), 28)
    assert other.fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"change": lambda content: content[:-1]}, "damaged"),
        ({"change": lambda content: content.replace(b"\n", b"\r\n")}, "damaged"),
        ({"change": lambda _: b"<html>Not found</html>"}, "damaged"),
        ({"labels": 29}, "30 images but 29 labels"),
    ],
)
def test_damaged_mnist_is_named(tmp_path, options, cause):
    with pytest.raises(UserError, match=cause):
        mnist.read_ccmnist(write_mnist(tmp_path, **options), 28)


def resaved_yfcc(root, pattern, change):
    write_yfcc(root / "clean", 60)
    for name in yfcc.FILES:
        path = root / "other" / pattern.format(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(change(bz2.decompress((root / "clean" / f"{name}.bz2").read_bytes())))
    return yfcc.sample_photos(root / "other")


@pytest.mark.parametrize(
    ("pattern", "change"),
    [
        ("{}-v1.bz2", bz2.compress),
        ("{}-v1", bytes),
        ("{}.bz2", bytes),
        ("{}.tsv", lambda text: text.replace(b"\n", b"\t\n \n")),
        ("metadata/{}.gz", gzip.compress),
        ("{}.txt", lambda text: codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n") + b"\r\n\r\n"),
        ("{}.bz2", lambda text: bz2.compress(codecs.BOM_UTF8 + text)),
    ],
)
def test_yfcc_however_it_is_saved(tmp_path, pattern, change):
    assert resaved_yfcc(tmp_path, pattern, change) == yfcc.sample_photos(tmp_path / "clean") != []


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(b"\t", b";"),
        lambda text: text.decode().encode("utf-16"),
        lambda text: bz2.compress(text)[:-20],
    ],
)
def test_unreadable_yfcc_files_are_named(tmp_path, change):
    with pytest.raises(UserError, match="damaged or out of step"):
        resaved_yfcc(tmp_path, "{}.csv", change)
