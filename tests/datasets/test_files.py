import wave

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import wavfile

import selfhealing as sh
from selfhealing._internal.registry.lookup import build
from selfhealing.harness.inputs.shorthands import data_table

TONE = 0.5 * np.sin(np.arange(50) / 3)


def read(path, **options):
    return build("dataset", {**data_table(str(path)), **options})


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_recordings_of_any_depth_run_from_minus_one_to_one(tmp_path, width):
    steps = np.round(TONE * 2 ** (8 * width - 1)).astype(int) + 128 * (width == 1)
    with wave.open(str(tmp_path / "A.WAV"), "wb") as file:
        file.setparams((1, width, 8000, 0, "NONE", ""))
        file.writeframes(
            b"".join(int(n).to_bytes(width, "little", signed=width > 1) for n in steps)
        )
    assert read(tmp_path).unlabelled().take()[0].numpy() == pytest.approx(
        TONE[None, None], abs=0.005
    )


def test_mono_averages_the_channels_and_notes_are_left_out_with_a_warning(tmp_path):
    wavfile.write(tmp_path / "a.wav", 8000, np.stack([TONE, 0 * TONE], 1))
    (tmp_path / "README.txt").write_text("One recording.")
    with pytest.warns(UserWarning, match="README.txt"):
        inputs = read(tmp_path, mono=True).unlabelled().take()[0]
    assert inputs.numpy() == pytest.approx(TONE[None] / 2)


def test_another_sample_rate_and_a_cut_recording_are_refused(tmp_path):
    wavfile.write(tmp_path / "a.wav", 8000, TONE)
    wavfile.write(tmp_path / "b.wav", 16000, TONE)
    with pytest.raises(sh.InputError, match="16000 samples a second"):
        read(tmp_path).unlabelled()
    whole = (tmp_path / "a.wav").read_bytes()
    for length in range(0, len(whole), 3):
        (tmp_path / "b.wav").write_bytes(whole[:length])
        with pytest.raises(sh.InputError, match=r"b\.wav"):
            read(tmp_path).unlabelled()


def test_arrays_come_one_to_a_file_or_all_in_one(tmp_path):
    values = np.arange(24.0).reshape(4, 2, 3)
    (tmp_path / "flat").mkdir()
    for row, sample in enumerate(values):
        np.save(tmp_path / f"flat/{row}.npy", sample)
    np.save(tmp_path / "all.npy", values)
    np.savez(tmp_path / "named.npz", Inputs=values)
    np.savez(tmp_path / "unnamed.npz", values)
    for name in ("flat", "all.npy", "named.npz", "unnamed.npz"):
        assert read(tmp_path / name).unlabelled().take()[0].equal(torch.tensor(values).float())


def test_an_array_of_objects_is_never_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], object))
    with pytest.raises(sh.InputError, match="cannot read arrays"):
        read(tmp_path).unlabelled()


def test_texts_in_class_folders_keep_their_parts(tmp_path):
    for name in ("train/pos", "train/neg", "Test/pos"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "1.txt").write_text(f"é {name}\n", "utf-8-sig")
    texts = read(tmp_path).texts()
    assert (texts.classes, texts.train.labels.tolist()) == (("neg", "pos"), [0, 1])
    assert (texts.test.texts, texts.test.labels.tolist()) == ([("é Test/pos",)], [1])
    assert read(tmp_path / "train/neg").unlabelled().take()[0] == [("é train/neg",)]


def test_pictures_with_captions_are_read_as_pictures(tmp_path):
    Image.new("L", (2, 2)).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("black")
    assert data_table(str(tmp_path))["name"] == "images"
