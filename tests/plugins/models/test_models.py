import json
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from torch import nn

from selfhealing import InputError
from selfhealing.api.data import Samples, Splits
from selfhealing.harness.registry import build
from selfhealing.plugins.models.weights import load_weights


def task(*shape, classes=tuple("0123456789")):
    samples = Samples.of(torch.rand(4, *shape), torch.zeros(4))
    return Splits(samples, samples, classes)


@pytest.mark.parametrize(
    ("spec", "millions"),
    [
        ({"name": "preact-resnet", "depth": 18}, 11.17),
        ({"name": "preact-resnet", "depth": 34}, 21.28),
        ({"name": "preact-resnet", "depth": 50}, 23.51),
        ({"name": "wide-resnet", "depth": 28, "width": 10}, 36.48),
    ],
)
def test_residual_networks_have_their_published_sizes(spec, millions):
    with torch.device("meta"):
        stages = build("model", spec).stages((3, 32, 32), 10)
    count = sum(weight.numel() for stage in stages.values() for weight in stage.parameters())
    assert count / 1e6 == pytest.approx(millions, abs=0.01)


@pytest.mark.parametrize("shape", [(3, 9, 14), (7, 7)])
@pytest.mark.parametrize(
    "spec",
    [
        "mlp",
        "cnn",
        {"name": "preact-resnet", "depth": 50, "width": 2},
        {"name": "wide-resnet", "depth": 10, "width": 1},
    ],
)
def test_architectures_fit_the_data_and_normalise_it_themselves(spec, shape):
    data = task(*shape)
    model, x = build("model", spec).build(data), data.train.take()[0]
    assert model(x).shape == (4, 10)
    assert float(model.normalise(x).std()) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    "save",
    [
        safetensors.torch.save_file,
        torch.save,
        lambda state, path: torch.save({"epoch": 3, "state_dict": state}, path),
        lambda state, path: torch.save({f"module.{k}": v for k, v in state.items()}, path),
    ],
)
def test_weights_load_as_people_save_them(save, tmp_path):
    source, model = nn.Linear(3, 2), nn.Linear(3, 2)
    save(source.state_dict(), tmp_path / "weights.PTH")
    load_weights(model, tmp_path / "weights.PTH")
    assert model.weight.equal(source.weight)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (
            lambda p: p.write_text("<!DOCTYPE html>\n<html>Quota exceeded"),
            "no weights: it is a web",
        ),
        (lambda p: p.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (lambda p: p.write_bytes(b""), "no weights: it is empty"),
        (lambda p: torch.save(nn.Linear(3, 2), p), "pickles Python objects"),
        (lambda p: torch.save({"weight": Trap(p.with_name("sprung"))}, p), "pickles Python"),
        (
            lambda p: torch.save(nn.Linear(4, 2).state_dict(), p),
            r"weight is \(2, 4\), not \(2, 3\)",
        ),
        (lambda p: torch.save(nn.Linear(3, 2, bias=False).state_dict(), p), "it lacks bias"),
        (lambda p: None, "there is no weights file"),
    ],
)
def test_a_bad_weights_file_gets_one_line(write, cause, tmp_path):
    write(tmp_path / "weights.pt")
    with pytest.raises(InputError, match=cause) as refusal:
        load_weights(nn.Linear(3, 2), tmp_path / "weights.pt")
    assert "\n" not in str(refusal.value)
    assert not (tmp_path / "sprung").exists()


def test_a_hugging_face_model_takes_raw_pixels_and_is_matched_by_class_name(tmp_path):
    transformers = pytest.importorskip("transformers")
    labels = {0: "dog", 1: "tabby, tabby cat", 2: "bird"}
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4], depths=[1], id2label=labels
    )
    network = transformers.ResNetForImageClassification(config).eval()
    network.save_pretrained(tmp_path)
    settings = {
        "size": {"shortest_edge": 12},
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.2] * 3,
    }
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    plugin, data = (
        build("model", {"name": "huggingface", "id": str(tmp_path)}),
        task(3, 12, 12, classes=("Tabby_Cat", "dog")),
    )
    x = data.test.take()[0]
    expected = network((x - torch.tensor([0.4, 0.5, 0.6])[:, None, None]) / 0.2).logits
    torch.testing.assert_close(plugin.build(data).eval()(x), expected[:, [1, 0, 2]])
    assert plugin.build(data)(torch.rand(2, 1, 5, 5)).shape == (2, 3)
    with pytest.raises(InputError, match="'fish' matches 0 of the labels"):
        plugin.build(replace(data, classes=("dog", "fish")))
