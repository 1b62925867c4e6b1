import json
import re
import sys
from functools import wraps
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.io import wavfile

import selfhealing as sh
from selfhealing.harness.robustness.single_fit import SingleFit

MODELS = """
import torch
from torch import nn

def larger():
    return nn.Sequential(nn.Flatten(), linear([[1, 1, 0, 0], [0, 0, 1, 1]]))

def total():
    return nn.Sequential(nn.Flatten(), linear([[1, 1, 1, 1]]))

def louder():
    return nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten())

def linear(weights):
    layer = nn.Linear(4, len(weights), bias=False)
    layer.weight.data = torch.tensor(weights).float()
    return layer
"""
PIXELS = np.random.default_rng(0).integers(0, 256, (400, 1, 2, 2), dtype=np.uint8)
X = torch.tensor(PIXELS) / 255
Y = X.sum(3)[:, 0].argmax(1)
PROJECTION = ["--set=sites=['input']", "--set=embedding={name='pca',rank=1,over='state'}"]
QUICK = "--set=trainer.epochs=1"


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("models.py").write_text(MODELS)
    np.savez("set.npz", x=PIXELS, y=Y)


@pytest.fixture
def heal(command):
    def run(*options, model="models.py:larger", data="set.npz", out="c.safetensors"):
        return command("heal", "--model", model, "--data", data, "--out", out, *options)

    return run


def test_a_flat_folder_of_pictures_gives_a_controller_and_its_cost(heal):
    Path("flat").mkdir()
    for row, picture in enumerate(PIXELS):
        Image.fromarray(picture[0]).save(f"flat/{row}.png")
    status, stdout, stderr = heal(
        QUICK, "--shifted=flat", "--max-drop=0.1", "--task=classes", data="flat"
    )
    assert status == 0, stderr
    summary = sh.load("c.safetensors", sh.pretrained("models.py:larger")).summary()
    assert (
        f"lost {summary['drop']:.1%} of accuracy, and at most {summary['drop_bound']:.1%}" in stdout
    )
    assert "\nGain: " in stdout


def test_the_export_answers_as_the_saved_controller_does(heal):
    status, stdout, stderr = heal(*PROJECTION, "--export=new/healed.pt2", "--json")
    assert status == 0, stderr
    healed = sh.load("c.safetensors", sh.pretrained("models.py:larger"))
    assert json.loads(stdout)["drop"] == healed.summary()["drop"]
    torch.testing.assert_close(torch.export.load("new/healed.pt2").module()(X), healed(X))


def test_a_regressor_is_healed_on_a_file_of_amounts(heal):
    np.savez("amounts.npz", x=X, y=X.sum((1, 2, 3)))
    options = [*PROJECTION, "--tolerance=10", "--json"]
    status, stdout, stderr = heal(*options, model="models.py:total", data="amounts.npz")
    assert status == 0, stderr
    assert json.loads(stdout)["drop"] == 0


def test_shifted_rows_are_read_by_column_name_without_labels(heal, monkeypatch):
    frame = pd.DataFrame(X.flatten(1).numpy(), columns=list("abcd"))
    frame.assign(label=Y.numpy()).to_csv("clean.csv", index=False)
    frame[list("dcba")].rename(columns=str.upper).to_csv("new.csv", sep=";", index=False)
    given = {}

    @wraps(sh.heal)
    def note(model, data, **arguments):
        given.update(arguments)
        raise sh.InputError("noted")

    monkeypatch.setattr(sys.modules[SingleFit.__module__], "heal", note)
    assert "noted" in heal("--shifted=new.csv", data="clean.csv")[2]
    torch.testing.assert_close(given["shifted"], X.flatten(1))


@pytest.mark.parametrize(
    ("options", "out", "cause"),
    [
        ([], "models.py", "holds no controller"),
        ([], ".", "no ordinary file"),
        ([], "models.py/c.safetensors", "cannot write"),
        (["--export=healed.bin"], "c", "must end in"),
        (["--export=mine.pt2"], "c", "add --overwrite"),
        (["--export=c.pt2"], "c.pt2", "the same file"),
        (["--overwrite"], "c", "is for --export"),
        (["--model=models.py:total"], "c", "one model"),
        (["--set=minuets=1"], "c", "minutes"),
        (["--minutes=1", "--set=minutes=2"], "c", "would undo"),
        (["--max-drop=2"], "c", "max_drop"),
        (["--task=classy"], "c", "classes"),
        (["--shifted=none.npz"], "c", "none.npz"),
        (["--device=abacus"], "c", "can't be used"),
    ],
)
def test_bad_input_gets_one_line_and_changes_no_file(heal, options, out, cause):
    Path("mine.pt2").write_text("mine")
    status, stdout, stderr = heal(*options, out=out)
    assert (status, stdout, stderr.count("\n")) == (2, "", 1), stderr
    assert cause in stderr
    assert (Path("mine.pt2").read_text(), Path("models.py").read_text()) == ("mine", MODELS)
    assert not Path("c").exists()


def test_evaluate_judges_a_saved_controller_and_says_nothing_of_attacks(heal, command):
    heal(*PROJECTION)
    options = ["--model=models.py:larger", "--data=set.npz", "--controller=c.safetensors"]
    with pytest.warns(UserWarning, match="only the 80 of 400 samples"):
        assert command("evaluate", *options, "--out=fifth")[0] == 0
    status, table, stderr = command("evaluate", *options, "--new-data", "--out=all")
    assert status == 0, stderr
    plain, row = json.loads(Path("all/results.json").read_bytes())["rows"]
    right = sh.load("c.safetensors", sh.pretrained("models.py:larger"))(X).argmax(1) == Y
    assert row["clean"]["value"] == pytest.approx(float(right.float().mean()))
    assert (plain["clean"]["n"], row["comparison"]["lost"]) == (400, int((~right).sum()))
    page = re.sub(r'src="[^"]*"', "", Path("all/report.html").read_text("utf-8"))
    shown = (
        table + json.dumps(row) + Path("all/samples.jsonl").read_text() + page.split("<details")[0]
    )
    assert not re.findall(r"robust\b|attack|adversar|oblivious", shown.lower())


def test_runs_without_a_threat_are_gated_and_compared(command):
    options = ["evaluate", "--model=models.py:larger", "--data=set.npz"]
    assert command(*options, "--out=old", "--require=clean>=0.9")[0] == 0
    assert command(*options, "--out=old", "--require=robust>=0.1")[0] == 2
    assert command(*options, "--out=new", "--against=old", "--mean=0", "--std=-1")[0] != 0
    assert command(*options, "--out=attacked", "--eps=0")[0] == 0
    assert command("report", "old", "attacked", "--out=both.html")[0] == 0
    assert command("report", "old", "--paper", "--out=table.md")[0] == 0


def test_recordings_of_different_lengths_are_healed_and_judged_whole(heal, command):
    for row in range(60):
        recording = np.random.default_rng(row).normal(0, 0.1, (20 + row % 7, 2)).astype("float32")
        recording[-1, row % 2] = recording[-1, row % 2] + 9  # which cutting would lose
        Path(f"takes/{row % 2}").mkdir(parents=True, exist_ok=True)
        wavfile.write(f"takes/{row % 2}/{row}.wav", 8000, recording)
    model = "models.py:louder"
    status, _, stderr = heal(QUICK, "--task=classes", "--max-drop=0.5", model=model, data="takes/0")
    assert status == 0, stderr
    options = ["evaluate", "--model", model, "--data=takes", "--out=out"]
    status, stdout, stderr = command(*options, "--controller=c.safetensors", "--new-data", "--json")
    assert status == 0, stderr
    assert json.loads(stdout)["rows"][0]["clean"]["value"] == 1
    assert "one shape" in command(*options, "--eps=0.1", "--bounds=none")[2]


def test_a_regressors_controller_is_judged_by_its_mean_error(heal, command):
    amounts = X.sum((1, 2, 3)) + 2.5
    np.savez("amounts.npz", x=X, y=amounts)
    assert heal(*PROJECTION, "--tolerance=10", model="models.py:total", data="amounts.npz")[0] == 0
    options = ["evaluate", "--model=models.py:total", "--data=amounts.npz", "--out=out"]
    status, table, stderr = command(*options, "--controller=c.safetensors", "--new-data")
    assert status == 0, stderr
    healed = sh.load("c.safetensors", sh.pretrained("models.py:total"))
    errors = [
        row["error"]["value"] for row in json.loads(Path("out/results.json").read_bytes())["rows"]
    ]
    assert errors == pytest.approx([2.5, float((healed(X)[:, 0] - amounts).abs().mean())])
    assert "2.5 [2.5, 2.5]" in table
    assert [command(*options, f"--require=error<={most}")[0] for most in (3, 2)] == [0, 1]
    assert "Share within tolerance is 100.0%" in command(*options, "--tolerance=3")[1]


def test_masks_in_a_file_are_judged_by_pixel(command):
    scores = torch.cat([X, 1 - X], 1)
    np.savez("masks.npz", x=scores, y=(X[:, 0] < 0.25).long())
    options = ["--model=torch.nn:Identity", "--data=masks.npz", "--out=out"]
    status, table, stderr = command("evaluate", *options)
    assert status == 0, stderr
    assert f"Pixel accuracy is {((X < 0.25) == (X < 0.5)).float().mean():.1%}" in table


def test_a_language_model_is_healed_on_a_flat_folder_of_texts(heal, command, saved, reviews):
    for row, (text, label) in enumerate(zip(reviews[0][:40], reviews[1][:40], strict=True)):
        Path(f"reviews/{int(label)}").mkdir(parents=True, exist_ok=True)
        Path(f"reviews/{int(label)}/{row}.txt").write_text(text, "utf-8")
    subspace = "--set=embedding={name='pca',rank=4}"
    status, _, stderr = heal(subspace, model=str(saved), data="reviews/0")
    assert status == 0, stderr
    options = ["--model", saved, "--data=reviews", "--controller=c.safetensors", "--new-data"]
    status, stdout, stderr = command("evaluate", *options, "--out=out", "--json")
    assert status == 0, stderr
    assert [(row["clean"]["n"], "robust" in row) for row in json.loads(stdout)["rows"]] == [
        (40, False)
    ] * 2
