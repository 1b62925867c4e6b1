"""Controllers that a released version saved still give the scores that they did."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import selfhealing as sh

FORMAT_1 = Path(__file__).parents[2] / "stored/format-1"


@pytest.mark.parametrize("name", ["pca+riccati", "tucker+pid", "residual+learned"])
def test_a_format_1_controller_gives_the_scores_that_it_did(name):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, 10))
    model.load_state_dict(safetensors.torch.load_file(FORMAT_1 / "weights.safetensors"))
    known = safetensors.torch.load_file(FORMAT_1 / "scores.safetensors")
    healed = sh.load(FORMAT_1 / f"robustness/controllers/{name}.safetensors", model)
    torch.testing.assert_close(healed(known["inputs"]), known[name], atol=1e-4, rtol=1e-4)


def test_a_format_1_controller_of_a_hub_model_gives_the_scores_that_it_did(tmp_path):
    folder = FORMAT_1 / "hub"
    model, known = sh.pretrained(folder), safetensors.torch.load_file(folder / "scores.safetensors")
    healed = sh.load(folder / "controller.safetensors", model)
    torch.testing.assert_close(healed(known["inputs"]), known["scores"], atol=1e-5, rtol=1e-4)
    sh.save(healed, tmp_path / "again")
    assert sh.load(tmp_path / "again", model)(known["inputs"]).equal(healed(known["inputs"]))
    model.classifier[1].bias.data[0] += 1e-4
    with pytest.raises(sh.InputError, match="the weights differ"):
        sh.load(folder / "controller.safetensors", model)


@pytest.mark.parametrize("name", ["threat", "smoothed"])
def test_a_format_1_controller_that_was_trained_gives_the_scores_that_it_did(name):
    folder, widths = FORMAT_1 / "fitted", [1, *[4] * 7]
    layers = [
        m for n in widths for m in (nn.Conv2d(n, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
    ]
    model = nn.Sequential(*layers, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(64, 10))
    model.load_state_dict(safetensors.torch.load_file(folder / "weights.safetensors"))
    known = safetensors.torch.load_file(folder / "scores.safetensors")
    healed = sh.load(folder / f"{name}.safetensors", model)
    torch.testing.assert_close(
        healed.controlled(known["inputs"]), known[name], atol=1e-4, rtol=1e-4
    )
    assert hasattr(healed, "certify") == (name == "smoothed")
    assert healed.summary()["method"] == {"threat": "threat", "smoothed": "smoothing"}[name]


@pytest.mark.parametrize(("number", "left_alone"), [(1, False), (2, True)])
def test_a_stored_feedback_controller_answers_as_it_did(number, left_alone, tmp_path):
    """Half of the inputs are clean, and only format 2 has a dead band for those."""
    folder = Path(__file__).parents[2] / f"stored/format-{number}/feedback"
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))
    model.load_state_dict(safetensors.torch.load_file(folder / "weights.safetensors"))
    known = safetensors.torch.load_file(folder / "scores.safetensors")
    sh.save(first := sh.load(folder / "controller.safetensors", model), tmp_path / "again")
    x = known["inputs"]
    for healed in (first, sh.load(tmp_path / "again", model)):
        torch.testing.assert_close(healed(x), known["scores"], atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(healed.detect(x), known["p_values"], atol=0.01, rtol=0)
        assert healed(x).eq(model(x)).all(1).any() == left_alone


def test_a_stored_reference_and_a_controller_from_a_reference_still_undo_a_known_fault():
    folder = Path(__file__).parents[2] / "stored/format-2"
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10)).eval()
    model.load_state_dict(safetensors.torch.load_file(folder / "feedback/weights.safetensors"))
    x = safetensors.torch.load_file(folder / "feedback/scores.safetensors")["inputs"]
    healthy = model(x)
    model[0].bias.data -= 1
    loaded = sh.load(folder / "reference/controller.safetensors", model)
    refitted = sh.heal(model, "digits", reference=folder / "reference/reference.safetensors")
    for healed in (loaded, refitted):
        assert (healed(x) - healthy).norm() < 0.05 * (model(x) - healthy).norm()
