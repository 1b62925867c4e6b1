"""Models from the hub and from timm, beside their publishers' own pipelines."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import selfhealing as sh
from selfhealing.harness.inputs.published import read_for
from selfhealing.harness.inputs.shorthands import model_table

transformers = pytest.importorskip("transformers")
LABELS = {0: "dog", 1: "bird", 2: "fish", 3: "tabby, tabby cat"}
SQUARE, CROP = {"height": 20, "width": 20}, {"height": 16, "width": 16}
PROCESSORS = {
    "ConvNext": {"size": {"shortest_edge": 16}, "crop_pct": 0.875, "image_std": [0.2, 0.3, 0.4]},
    "DeiT": {"size": SQUARE, "crop_size": CROP},
    "MobileViT": {"size": {"shortest_edge": 20}, "crop_size": CROP},
    "EfficientNet": {"size": SQUARE, "include_top": True, "image_std": [0.48, 0.47, 0.46]},
}


def folder_of(root, classes):
    for number, name in enumerate(classes * 2):
        (root / name).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 256, (24 + 5 * number, 40, 3), np.uint8)
        Image.fromarray(pixels).save(root / name / f"{number}.png")
    return root


def saved(folder, kind="DeiT", dtype=torch.float32):
    """A small network with that processor, and the publisher's way from a file to logits."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4], depths=[1], id2label=LABELS
    )
    network = transformers.ResNetForImageClassification(config).eval()
    network.to(dtype).save_pretrained(folder)
    settings = {"image_processor_type": f"{kind}ImageProcessor", **PROCESSORS[kind]}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    processor = AutoImageProcessor.from_pretrained(folder)
    return lambda file: network.float()(**processor(Image.open(file), return_tensors="pt")).logits


@pytest.mark.parametrize("kind", PROCESSORS)
def test_the_publishers_own_preprocessing_runs_on_pixel_units(kind, tmp_path):
    published, root = (
        saved(tmp_path / "model", kind),
        folder_of(tmp_path / "set", ["bird", "dog", "fish"]),
    )
    model = sh.pretrained(tmp_path / "model")
    x = read_for(model, root).undivided.take()[0]
    assert 0 <= x.min() < x.max() <= 1
    expected = torch.cat([published(file) for file in sorted(root.glob("*/*"))])
    torch.testing.assert_close(model(x), expected)


def test_arrays_are_resized_as_pictures_are_and_tensors_are_refused(tmp_path):
    published, root = saved(tmp_path / "model"), folder_of(tmp_path / "set", ["dog"])
    np.savez(tmp_path / "one.npz", x=np.array(Image.open(root / "dog/0.png"))[None], y=[0])
    model = sh.pretrained(tmp_path / "model")
    x = read_for(model, tmp_path / "one.npz").test.take()[0]
    torch.testing.assert_close(model(x), published(root / "dog/0.png"))
    with pytest.raises(sh.InputError, match=r"takes inputs of shape \(3, 16, 16\)"):
        sh.evaluate(model, (torch.rand(2, 3, 9, 9), [0, 1]), eps=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_samples_have_the_models_numbers_names_and_paths(dtype, tmp_path, command):
    published = saved(tmp_path / "model", dtype=dtype)
    root = folder_of(tmp_path / "set", ["Tabby_Cat", "fish"])
    options = ["--model", tmp_path / "model", "--data", root, "--eps", "1/255", "--effort", "quick"]
    status, _, stderr = command("evaluate", *options, "--out", tmp_path / "out")
    assert status == 0, stderr
    samples = pd.read_json(tmp_path / "out/samples.jsonl", lines=True)
    assert samples["label"].tolist() == [3, 3, 2, 2]
    assert samples["class"].tolist() == ["tabby, tabby cat"] * 2 + ["fish"] * 2
    assert samples["prediction"].tolist() == [published(p).argmax() for p in samples["path"]]


def test_a_pretrained_timm_model_is_the_published_one(tmp_path, command, monkeypatch):
    timm = pytest.importorskip("timm")
    network = timm.create_model("test_resnet.r160_in1k").eval()
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: pretrained and network)
    pipeline = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    root = folder_of(tmp_path / "set", ["n01440764", "n02389026", "n03126707"])
    files = sorted(root.glob("*/*"))
    expected = network(torch.stack([pipeline(Image.open(each)) for each in files]))
    options = ["--model", "timm/test_resnet", "--data", root, "--eps", 0]
    assert command("evaluate", *options, "--out", tmp_path / "out")[0] == 0
    samples = pd.read_json(tmp_path / "out/samples.jsonl", lines=True)
    assert samples["label"].tolist() == [0, 0, 339, 339, 517, 517]
    assert not (tmp_path / "out/model.safetensors").exists()
    model = sh.pretrained("timm/test_resnet")
    torch.testing.assert_close(model(read_for(model, root).undivided.take()[0]), expected)


@pytest.mark.parametrize(
    ("name", "plugin"),
    [
        ("C:/models/vit", "huggingface"),
        (r"C:\models\vit.v2", "huggingface"),
        (r"C:\models\net.py:build", "factory"),
        ("timm/resnet18.a1_in1k", "timm"),
    ],
)
def test_a_windows_path_is_no_factory(name, plugin):
    assert model_table(name)["name"] == plugin
