"""Healing a regressor and a segmenter, and refusing models that have no layers to reach."""

import pytest
import torch
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import selfhealing as sh


@pytest.fixture
def regressor():
    """Its inputs lie on a plane, and it is sensitive to what leaves that plane."""
    hidden, basis = torch.rand(2100, 2) - 0.5, torch.linalg.qr(torch.randn(12, 12))[0]
    x, y = 0.5 + hidden @ basis[:2] / 2, 10 * hidden[:, 0] + 0.2 * torch.randn(2100)
    model = nn.Sequential(nn.Linear(12, 1), nn.Flatten(0))
    model[0].weight.data = (20 * basis[0] + 30 * basis[5])[None]
    model[0].bias.data = -model[0].weight.data.sum(1) / 2
    return model, (x[100:], y[100:]), (x[:100], y[:100])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"embedding": "pca"}, {"eps": 0.01, "trainer": {"epochs": 1}, "sites": ["input"]}],
)
def test_a_healed_regressor_errs_less_under_attack(regressor, options, tmp_path):
    model, train, test = regressor
    sh.save(sh.heal(model, train, **options), tmp_path / "controller")
    result = sh.evaluate(
        sh.load(tmp_path / "controller", model), test, eps=0.01, tolerance=1, effort="quick"
    )
    assert result.clean.value > 0.95
    assert result.mean_error["robust"].high < result.baseline.mean_error["robust"].low
    assert "The defence helped" in result.verdict


def test_a_regressors_clean_errors_are_held_to_max_drop(regressor):
    model, train, _ = regressor
    with pytest.raises(sh.InputError, match="max_drop allows"):
        sh.heal(model, train, embedding={"name": "pca", "rank": 1}, max_drop=0.02, tolerance=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("squashed", [False, True])
def test_a_healed_segmenter_keeps_more_pixels_under_attack(squashed):
    y = (nn.functional.interpolate(torch.rand(620, 1, 2, 2), size=8) > 0.5).float()
    x = torch.cat([0.3 + 0.4 * y + 0.1 * torch.randn_like(y), 0.48 + 0.04 * y], 1).clamp(0, 1)
    model = nn.Sequential(nn.Conv2d(2, 4, 1), nn.ReLU(), nn.Conv2d(4, 1, 1))
    model[0].weight.data[:, :, 0, 0] = torch.tensor([[2.0, 40], [-2, -40], [0, 1], [1, 0]])
    model[0].bias.data = torch.tensor([-21.0, 21, 0, 0])
    model[2].weight.data[0, :, 0, 0], model[2].bias.data[0] = torch.tensor([2.0, -2, 0, 0]), 0
    model = model.append(nn.Sigmoid()) if squashed else model
    masks = y[:, 0].long().where(torch.rand(620, 8, 8) < 0.9, 255)
    healed = sh.heal(model, (x[20:], masks[20:]), eps=0.04, trainer={"epochs": 3}, sites=["input"])
    result = sh.evaluate(healed, (x[:20], masks[:20]), eps=0.04, effort="quick")
    assert result.clean.value > 0.9
    assert result.robust.low > result.baseline.robust.high
    assert result.mean_iou["robust"].value > result.baseline.mean_iou["robust"].value
    with pytest.raises(sh.InputError, match="trades is for classifiers"):
        sh.heal(model, (x, masks), eps=0.04, trainer="trades")


def test_a_segmenter_is_healed_without_a_threat_or_labels():
    x = torch.rand(2000, 1, 6, 6).expand(-1, 3, -1, -1)
    model = nn.Sequential(nn.Conv2d(3, 3, 1))
    model[0].bias.data = -model[0].weight.data.sum((1, 2, 3)) / 2
    with pytest.raises(sh.InputError, match='task="masks"'):
        sh.heal(model, x, embedding="pca")
    healed = sh.heal(model, x, embedding="pca", task="masks")
    shifted = x[:50] + torch.tensor([0.3, -0.3, 0]).view(3, 1, 1)
    labels = model(x[:50]).argmax(1)
    kept = [(each(shifted).argmax(1) == labels).float().mean() for each in (model, healed)]
    assert (healed(x[:50]).argmax(1) == labels).float().mean() > 0.98
    assert kept[1] > kept[0] + 0.05


def test_other_models_are_refused_by_name(regressor, tmp_path):
    model, data, _ = regressor
    torch.export.save(torch.export.export(model, (data[0][:2],)), file := tmp_path / "m.pt2")
    for other, name in (
        (DecisionTreeClassifier(), "DecisionTreeClassifier"),
        (lambda x: x, "a function"),
        (file, r"m\.pt2"),
        (sh.pretrained(file, mean=0, std=1), r"a \.pt2 file"),
    ):
        with pytest.raises(sh.InputError, match=name):
            sh.heal(other, data)
