import pytest
import safetensors.torch
import torch
from torch import nn

from selfhealing import InputError
from selfhealing._internal.registry.lookup import build
from selfhealing.api.data import Samples, Splits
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
        lambda state, path: torch.save({f"model._orig_mod.{k}": v for k, v in state.items()}, path),
        lambda state, path: torch.save({f"net.module.{k}": v for k, v in state.items()}, path),
    ],
)
def test_weights_load_as_people_save_them(save, tmp_path):
    source, model = nn.Linear(3, 2), nn.Linear(3, 2)
    save(source.state_dict(), tmp_path / "weights.PTH")
    load_weights(model, tmp_path / "weights.PTH")
    assert model.weight.equal(source.weight)


def test_an_architecture_takes_mean_and_std_in_place_of_fitted_ones():
    spec = {"name": "cnn", "mean": [0.1, 0.2, "51/255"], "std": 0.5}
    found = build("model", spec).build(task(3, 8, 8)).normalise(torch.ones(1, 3, 8, 8))
    assert found[0, :, 0, 0].tolist() == pytest.approx([1.8, 1.6, 1.6])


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
