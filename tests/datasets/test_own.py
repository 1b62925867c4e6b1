import gzip

import numpy as np
import pytest
import safetensors.numpy
import torch
from PIL import Image
from torch import nn

import selfhealing as sh
from selfhealing import InputError
from selfhealing.datasets import arrays
from selfhealing.datasets.arrays import Arrays
from selfhealing.datasets.images import Images

PIXELS = np.random.default_rng(0).integers(0, 256, (10, 3, 5, 6), dtype=np.uint8)
LABELS = np.arange(10) % 2
EXPECTED = torch.tensor(PIXELS) / 255


@pytest.mark.parametrize(
    ("names", "x", "y"),
    [
        ("x_train y_train x_test y_test", PIXELS / 255, LABELS),
        ("X_train Y_train X_test Y_test", PIXELS, LABELS[:, None].astype(float)),
        ("train_images train_labels val_images val_labels", PIXELS.transpose(0, 2, 3, 1), LABELS),
        ("trainX trainY testX testY", PIXELS, np.eye(2)[LABELS]),
        ("x_train y_train x_test y_test", PIXELS, np.array(["cat", "dog"])[LABELS]),
    ],
)
def test_arrays_are_read_as_people_save_them(names, x, y, tmp_path):
    np.savez(
        tmp_path / "set.npz", **dict(zip(names.split(), (x[:6], y[:6], x[6:], y[6:]), strict=True))
    )
    data = Arrays(path=tmp_path / "set.npz").load()
    torch.testing.assert_close(data.test.take(), (EXPECTED[6:], torch.tensor(LABELS[6:])))
    assert (len(data.train), len(data.classes)) == (6, 2)


def test_one_pair_of_arrays_is_divided_without_overlap(tmp_path):
    safetensors.numpy.save_file({"x": PIXELS, "y": LABELS}, tmp_path / "set.SafeTensors")
    data = Arrays(path=tmp_path / "set.SafeTensors", test_share=0.3).load()
    assert len(data.test) == 3
    assert sorted([*data.train.ids, *data.test.ids]) == list(range(10))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"arr_0": PIXELS, "arr_1": LABELS}, "but it has: arr_0, arr_1"),
        ({"x": PIXELS}, "has x, but no inputs or labels"),
        ({"x": PIXELS, "images": PIXELS, "y": LABELS}, "both x and images"),
        ({"x": PIXELS, "y": LABELS[:4]}, "x has 10 rows, and y has 4"),
        ({"x": PIXELS, "y": LABELS - 1}, "count classes from 0"),
        ({"x": PIXELS * np.nan, "y": LABELS}, "input 0 holds NaN"),
        ({"x": PIXELS, "y": LABELS.astype(object)}, "Object arrays cannot be loaded"),
        ({"x": np.zeros(10**5), "y": LABELS}, "the limit is"),
    ],
)
def test_bad_arrays_are_refused_with_the_cause(content, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "MOST_BYTES", 10**5)
    np.savez_compressed(tmp_path / "set.npz", **content)
    with pytest.raises(InputError, match=cause):
        Arrays(path=tmp_path / "set.npz").load()


@pytest.fixture
def pictures(tmp_path):
    for index, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        folder = tmp_path / ("Train" if index < 6 else "test") / ["cat", "dog"][label]
        folder.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(pixels.transpose(1, 2, 0)).convert("RGBA" if index % 3 else "RGB")
        image.save(folder / f"{index}.{'PNG' if index % 4 else 'png'}")
        for stray in (".DS_Store", "Thumbs.db", f"._{index}.png", "../.DS_Store"):
            (folder / stray).write_bytes(b"junk")
    return tmp_path


def test_a_folder_with_stray_files_and_mixed_modes_gives_the_pixels(pictures):
    data = Images(path=pictures).load()
    torch.testing.assert_close(
        data.test.take(), (EXPECTED[[6, 8, 7, 9]], torch.tensor([0, 0, 1, 1]))
    )
    assert data.classes == ("cat", "dog")


def test_grey_pictures_have_one_channel_whatever_their_depth(tmp_path):
    for name, pixels in (("a", PIXELS[0, 0]), ("b", PIXELS[0, 0].astype(np.uint16) * 257)):
        (tmp_path / name).mkdir()
        Image.fromarray(pixels).save(tmp_path / name / "0.png")
    data = Images(path=tmp_path).load()
    assert data.train.take()[0].equal(EXPECTED[:1, :1])
    assert data.test.take()[0].equal(EXPECTED[:1, :1])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda root: Image.new("RGB", (9, 9)).save(root / "test/cat/big.png"), "set `size`"),
        (lambda root: (root / "test/cat/bad.jpg").write_text("no"), r"picture .*bad.jpg"),
        (lambda root: (root / "Train/ant").mkdir(), "ant holds no pictures"),
        (lambda root: (root / "test/dog").rename(root / "test/fox"), "has the class 'fox'"),
    ],
)
def test_a_bad_folder_is_refused_with_the_cause(pictures, spoil, cause):
    spoil(pictures)
    with pytest.raises(InputError, match=cause):
        Images(path=pictures).load().test.take()


def test_size_makes_different_pictures_alike(pictures):
    Image.new("L", (90, 20)).save(pictures / "test/cat/big.png")
    assert Images(path=pictures, size=(4, 7)).load().test.take()[0].shape == (5, 3, 4, 7)


def _inked(mode):
    image = Image.new("RGBA", (6, 5), (0, 0, 0, 0))
    image.putalpha(Image.fromarray(255 - PIXELS[0, 0]))
    return image.convert(mode)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("0.pgm", lambda p: p.write_bytes(b"P5 6 5 65535\n" + PIXELS[0, 0].repeat(2).tobytes())),
        ("0.tif", Image.fromarray(PIXELS[0, 0].astype(np.float32) / 255).save),
        ("0.png", _inked("RGBA").save),
        ("0.png", _inked("LA").save),
    ],
)
def test_a_picture_is_read_as_a_viewer_shows_it(name, write, tmp_path):
    (tmp_path / "a").mkdir()
    write(tmp_path / "a" / name)
    for channel in Images(path=tmp_path).load().test.take()[0][0]:
        assert channel.equal(EXPECTED[0, 0])


def test_a_float_picture_of_unknown_range_is_refused(tmp_path):
    (tmp_path / "a").mkdir()
    Image.fromarray(PIXELS[0, 0].astype(np.float32)).save(tmp_path / "a/0.tif")
    with pytest.raises(InputError, match="its white is unknown"):
        Images(path=tmp_path).load()


def test_a_class_may_be_called_train(tmp_path):
    for name in ("bus", "train"):
        (tmp_path / name).mkdir()
        Image.new("L", (2, 2)).save(tmp_path / name / "0.png")
    assert Images(path=tmp_path).load().classes == ("bus", "train")


@pytest.mark.parametrize(("ending", "packed"), [("", bytes), (".gz", gzip.compress)])
def test_a_folder_of_idx_files_is_read(tmp_path, ending, packed):
    pixels, labels = np.random.randint(0, 256, (6, 4, 5), np.uint8), np.uint8([0, 1, 2, 0, 1, 1])
    for name, values in (("images-idx3", pixels), ("labels-idx1", labels)):
        header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
        (tmp_path / f"t10k-{name}-ubyte{ending}").write_bytes(packed(header + values.tobytes()))
    result = sh.evaluate(nn.Sequential(nn.Flatten(), nn.Linear(20, 3)), tmp_path, eps=0)
    assert result.samples["label"].tolist() == labels.tolist()
    assert result.adversarial[:, 0].equal(torch.tensor(pixels) / 255)
