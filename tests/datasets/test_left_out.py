import numpy as np
import pytest
from PIL import Image

import selfhealing as sh
from selfhealing._internal.registry.lookup import build
from selfhealing.datasets.frames import read_frame


def test_pictures_are_known_by_content_and_other_files_are_named(tmp_path):
    for name, form in {"a/1.jpe": "JPEG", "a/2": "PNG", "b/3.jp2": "JPEG2000"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (8, 8), "red").save(tmp_path / name, form)
    (tmp_path / "b/4.HEIC").write_bytes(b"\0\0\0\x18ftypheic" + bytes(40))
    (tmp_path / "b/Thumbs.db").write_bytes(b"litter")
    Image.new("RGB", (8, 8)).save(tmp_path / "loose.png")
    with pytest.warns(UserWarning) as seen:
        data = build("dataset", {"name": "images", "path": tmp_path}).load()
    assert data.undivided.labels.tolist() == [0, 0, 1]
    assert [str(each.message).partition(" (")[2] for each in seen] == [
        f"1): {tmp_path / name}" for name in ("b/4.HEIC", "loose.png")
    ]


def test_arrays_that_go_unused_are_named_and_an_idle_share_is_refused(tmp_path):
    parts = {f"{role}_{part}": np.arange(4) for role in "xy" for part in ("train", "val", "test")}
    np.savez(path := tmp_path / "set.npz", **parts)
    with pytest.warns(UserWarning, match="x_val, y_val"):
        build("dataset", {"name": "arrays", "path": path}).load()
    with pytest.warns(UserWarning), pytest.raises(sh.InputError, match="leave out test_share"):
        build("dataset", {"name": "arrays", "path": path, "test_share": 0.5}).load()


def test_rows_and_columns_of_a_table_that_go_unused_are_named(tmp_path):
    (path := tmp_path / "t.csv").write_text("Title\n\na,,b\n1,7,2\na,,b\n3,,4\n")
    with pytest.warns(UserWarning) as seen:
        assert read_frame(path, ["a"]).index.tolist() == [4, 6]
    assert [str(each.message).removeprefix("left out, as ") for each in seen] == [
        "rows above the header (1): 1",
        "columns without a name (1): 2",
        "rows that repeat the header (1): 5",
    ]
