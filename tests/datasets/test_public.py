import gzip
import hashlib
import tarfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import numpy as np
import pytest
import torch

from selfhealing import InputError
from selfhealing.datasets.cifar import CIFAR10, CIFAR100
from selfhealing.datasets.download import fetch
from selfhealing.datasets.fashion import FashionMNIST


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SELFHEALING_DATA", str(tmp_path / "data"))
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def test_the_real_fashion_mnist_has_its_published_shape(real_data):
    real_data("fashion-mnist")
    data = FashionMNIST().load()
    x, y = data.test.take()
    assert (len(data.train), x.shape) == (60_000, (10_000, 1, 28, 28))
    assert y.bincount().tolist() == [1000] * 10
    assert (data.classes[y[0]], float(x.max())) == ("Ankle boot", 1)


def test_idx_files_are_read_and_a_cut_one_is_named(folder):
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    (folder / "fashion-mnist").mkdir()
    for part in ("train", "t10k"):
        for name, array in (("images-idx3", pixels), ("labels-idx1", np.uint8([9, 4]))):
            raw = (
                bytes([0, 0, 8, array.ndim])
                + np.array(array.shape, ">u4").tobytes()
                + array.tobytes()
            )
            (path := folder / f"fashion-mnist/{part}-{name}-ubyte.gz").write_bytes(
                gzip.compress(raw)
            )
    x, y = FashionMNIST().load().test.take()
    assert x.equal(torch.tensor(pixels)[:, None] / 255)
    assert y.tolist() == [9, 4]
    path.write_bytes(path.read_bytes()[:-6])
    with pytest.raises(InputError, match=r"t10k-labels.* is damaged"):
        FashionMNIST().load()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("reader", "labels"), [(CIFAR10, [2]), (CIFAR100, [0, 2])])
def test_cifars_binary_records_are_read(folder, tmp_path, reader, labels, packed):
    inner = (tmp_path if packed else folder) / reader.inner
    inner.mkdir()
    red_with_a_dot = [255, 0] + [255] * 1022 + [0] * 2048
    for name in (*reader.training, reader.testing):
        (inner / name).write_bytes(bytes(labels + red_with_a_dot) * 3)
    (inner / reader.names).write_text("ant\nbee\ncat\n\n")
    if packed:
        with tarfile.open(folder / reader.archive, "w:gz") as archive:
            archive.add(inner, reader.inner)
    data = reader().load()
    x, y = data.test.take()
    assert (len(data.train), data.classes[y[0]]) == (3 * len(reader.training), "cat")
    assert x[0, :, 0, :2].tolist() == [[1, 0], [0, 0], [0, 0]]


def test_a_download_is_checked_and_a_failure_says_what_to_put_where(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "set.bin").write_bytes(b"content")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    Thread(target=server.serve_forever, daemon=True).start()
    home, right = f"http://127.0.0.1:{server.server_port}", hashlib.md5(b"content").hexdigest()
    try:
        with pytest.raises(InputError, match="wrong checksum"):
            fetch("a/set.bin", f"{home}/set.bin", "md5:" + "0" * 32)
        with pytest.raises(InputError, match=f"get {home}/gone and save it as {folder}/a/set.bin"):
            fetch("a/set.bin", f"{home}/gone", f"md5:{right}")
        assert fetch("a/set.bin", f"{home}/set.bin", f"md5:{right}").read_bytes() == b"content"
    finally:
        server.shutdown()
        server.server_close()
