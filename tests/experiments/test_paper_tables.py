"""The built-in experiments of chapter 3 at toy size, on small files in the publishers' formats."""

import json

import numpy as np
import pytest

import selfhealing as sh
from selfhealing._internal.registry.lookup import build, installed
from selfhealing.api.labels import IGNORED
from selfhealing.datasets.tiny_imagenet import TinyImageNet
from selfhealing.datasets.voc import CLASSES, VOC
from selfhealing.harness.runs.runner import read_experiment
from selfhealing.harness.runs.source import locate, read_settings
from selfhealing.harness.runs.sweep import flattened, settings


def test_tiny_imagenet_is_labelled_from_its_annotations():
    data = TinyImageNet().load()
    assert (data.classes, data.shape) == (("n01", "n02"), (3, 16, 16))
    assert data.test.take()[1].tolist() == [1, 0] * 3
    assert data.train.take()[1].tolist() == [0, 0, 0, 1, 1, 1]


def test_voc_ignores_a_class_that_is_present_only_as_difficult():
    data = VOC(size=12).load()
    labels = data.test.take()[1]
    found = [{CLASSES[n] for n in (row == 1).nonzero()} for row in labels]
    assert labels[:, CLASSES.index("person")].tolist() == [IGNORED, 1, IGNORED]
    assert found == [{"boat"}, {"bottle", "person"}, {"bus"}]
    assert (len(data.train), data.shape) == (6, (3, 12, 12))
    assert VOC(difficult=True).load().test.labels.sum() == 6


@pytest.mark.parametrize("name", [n for n in installed().entries["experiment"] if "table" in n])
@pytest.mark.parametrize("full", [False, True])
def test_every_setting_of_a_table_has_its_published_figures(name, full):
    table = read_settings(locate(name), full=full and "[full" in locate(name).read_text())
    labels = [label for label, _, _ in settings(table, flattened(table.get("sweep", {})))]
    assert labels == list(table.get("published", labels))
    for cells in table.get("published", {}).values():
        assert [cell.count("/") for cell in cells] == [len(table["defences"])] * (
            1 + len(table["threats"])
        )


@pytest.mark.parametrize("name", ["table-3-1", "table-3-2", "figure-3-6"])
def test_the_full_size_replaces_the_laptops_and_set_has_the_last_word(name):
    laptop, full = (read_experiment(locate(name), ["seed=3"], each) for each in (False, True))
    assert (laptop.samples < full.samples == 10_000, full.seed) == (True, 3)
    assert (laptop.minutes > 0, full.minutes) == (True, None)


def test_full_is_refused_without_a_full_size(command):
    status, _, stderr = command("run", "digits", "--full")
    assert (status, "no [full] table" in stderr) == (2, True)


@pytest.mark.slow
def test_any_option_can_be_swept(command, tmp_path):
    (tmp_path / "exp.toml").write_text(
        "data = 'digits'\nmodel = {name = 'mlp', hidden = []}\nsamples = 30\neffort = 'quick'\n"
        "curve = false\nthreats = [{eps = 0.05}]\ndefences = [{embedding = 'pca'}]\n"
        "[sweep]\ndefences.0.embedding.rank = [0, 64]\n"
    )
    status, shown, _ = command("run", tmp_path / "exp.toml", "--out", tmp_path / "out", "--json")
    rows = json.loads(shown)["rows"]
    assert (status, [row["setting"] for row in rows]) == (0, ["rank 0"] * 2 + ["rank 64"] * 2)
    assert rows[1]["clean"]["value"] < 0.3 < rows[3]["clean"]["value"] == rows[0]["clean"]["value"]
    assert (tmp_path / "out/settings/1/controllers/pca+riccati.safetensors").exists()
    status, _, stderr = command("run", tmp_path / "exp.toml", "--set", "sweep={seed=[1, -1]}")
    assert (status, "sweep seed -1: seed" in stderr) == (2, True)


def test_timm_models_are_built_by_name():
    pytest.importorskip("timm")
    data = TinyImageNet().load()
    model = build("model", {"name": "timm", "id": "efficientnet_b0"}).build(data)
    healed = sh.heal(model, data.train, embedding={"name": "pca", "rank": 4})
    assert healed(data.test.take()[0]).shape == (6, 2)
    assert sum(".blocks." in site.name for site in healed.sites) == 7


def test_the_error_by_layer_is_measured_on_the_traced_samples(command, tmp_path):
    (tmp_path / "exp.toml").write_text(
        "data = 'digits'\nmodel = {name = 'mlp', hidden = []}\nsamples = 140\n"
        "traced_samples = 135\n"
        "trainer = {name = 'erm', epochs = 1}\nattacks = ['pgd']\ncurve = false\n"
        "threats = [{eps = 0.05}]\n"
        "defences = [{sites = ['input'], embedding = {name = 'pca', rank = 30}}]\n"
    )
    options = "--out", tmp_path / "out", "--json", "--save-adversarial"
    plain, healed = json.loads(command("run", tmp_path / "exp.toml", *options)[1])["rows"]
    saved = np.load(tmp_path / "out" / plain["adversarial"])
    clean = build("dataset", "digits").load().test.source[saved["id"][:135]].flatten(1).numpy()
    errors = np.linalg.norm(saved["x"][:135].reshape(135, -1) - clean, axis=1)
    expected = (errors / np.linalg.norm(clean, axis=1)).mean()
    assert healed["layers"]["uncontrolled"] == pytest.approx([expected], rel=1e-4)
