"""Regression and segmentation, against closed forms and scikit-learn's metrics."""

import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import jaccard_score
from torch import nn

import selfhealing as sh


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2), ("l1", torch.inf)])
@pytest.mark.parametrize("outputs", [1, 3])
def test_a_linear_regressor_has_its_closed_form(norm, dual, outputs):
    model, x = nn.Linear(8, outputs).requires_grad_(False), torch.randn(100, 8)
    y = model(x) + 0.2 * torch.randn(100, outputs)
    clean = (model(x) - y).abs()
    worst = (clean + 0.1 * model.weight.norm(dual, dim=1)).amax(1)
    result = sh.evaluate(model, (x, y.squeeze(1)), norm=norm, eps=0.1, bounds=None, tolerance=0.3)
    assert result.samples["clean"].tolist() == (clean.amax(1) <= 0.3).tolist()
    assert result.samples["robust"].tolist() == (worst <= 0.3).tolist()
    assert result.mean_error["clean"].value == pytest.approx(float(clean.amax(1).mean()))
    assert result.mean_error["robust"].value == pytest.approx(float(worst.mean()), rel=1e-4)
    assert result.summary()["mean_error"]["robust"]["n"] == 100
    assert not result.diagnostics


def test_a_linear_estimator_that_regresses_has_its_closed_form():
    x = torch.randn(80, 5).double().numpy()
    y = 100 * x[:, 0] - 30 * x[:, 1] + 20 * torch.randn(80).numpy()
    model = Ridge().fit(x, y)
    worst = abs(model.predict(x) - y) + 0.1 * abs(model.coef_).sum()
    result = sh.evaluate(model, (x, y), eps=0.1, bounds=None, tolerance=30, effort="quick")
    assert result.samples["robust"].tolist() == (worst <= 30).tolist()
    assert result.mean_error["robust"].value == pytest.approx(worst.mean())
    for regressor, labels in ((model, y), (nn.Linear(5, 1), y), (nn.Linear(5, 1), y.round())):
        with pytest.raises(sh.InputError, match="give tolerance"):
            sh.evaluate(regressor, (x, labels), eps=0.1, bounds=None)


def test_the_worst_error_of_a_network_is_that_of_a_grid_search():
    model, x = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1)), torch.rand(30, 2)
    model[0].weight.data *= 6
    y, steps = torch.randn(30) / 4, torch.linspace(-0.2, 0.2, 41)
    points = (x[:, None] + torch.cartesian_prod(steps, steps)).clamp(0, 1)
    worst = (model(points)[..., 0] - y[:, None]).abs().amax(1).detach()
    result = sh.evaluate(model, (x, y), eps=0.2, tolerance=0.1)
    assert result.mean_error["robust"].value == pytest.approx(float(worst.mean()), rel=2e-3)


@pytest.mark.parametrize(("classes", "ignored"), [(4, 255), (2, 7), (1, 255)])
def test_a_segmenter_of_single_pixels_has_its_closed_form(classes, ignored):
    model, x = nn.Conv2d(3, classes, 1).requires_grad_(False), torch.randn(12, 3, 8, 8)
    scores, weight = model(x), model.weight[:, :, 0, 0]
    if classes == 1:
        scores, weight = torch.cat([0 * scores, scores], 1), torch.cat([0 * weight, weight])
        model = nn.Sequential(model, nn.Sigmoid())
    y = scores.argmax(1).where(torch.rand(12, 8, 8) < 0.9, 1)
    reach = 0.15 * (weight - weight[y][..., None, :]).abs().sum(-1).movedim(3, 1)
    safe = (scores + reach <= scores.gather(1, y[:, None])).all(1)
    known = torch.rand(12, 8, 8) < torch.linspace(0, 1, 12)[:, None, None]
    options = {"eps": 0.15, "bounds": None, "ignore_index": None if ignored == 255 else ignored}
    result = sh.evaluate(model, (x, y.where(known, ignored)), **options)
    assert result.clean.value == pytest.approx(float((scores.argmax(1) == y)[known].float().mean()))
    assert result.robust.value == pytest.approx(float(safe[known].float().mean()), abs=0.008)
    for stage, inputs in (("clean", x), ("robust", result.adversarial)):
        output = model(inputs)
        predicted = output.argmax(1) if classes > 1 else (output[:, 0] > 0.5).long()
        iou = result.mean_iou[stage]
        assert iou.value == pytest.approx(
            jaccard_score(y[known], predicted[known], average="macro")
        )
        assert iou.low < iou.value < iou.high
    assert result.robust.n == 12
    assert result.trusted
    assert "mean IoU" in str(result)


@pytest.mark.parametrize(
    ("labels", "options", "cause"),
    [
        (255 * torch.eye(4).repeat(2, 1, 1), {}, "only 0 and 255"),
        (9 * torch.ones(2, 4, 4), {}, "apart from ignore_index"),
        (torch.ones(2), {}, "unless the labels are masks"),
        (torch.ones(2), {"ignore_index": 0}, "ignore_index is for masks"),
        (torch.ones(2, 4, 4), {"target": 0}, "a target needs one class"),
        (torch.ones(2, 4, 4), {"rho": 0.1}, "rho needs"),
        (torch.ones(2), {"tolerance": 1}, "48 outputs, and a label 1"),
    ],
)
def test_labels_that_do_not_suit_a_segmenter_are_refused(labels, options, cause):
    with pytest.raises(sh.InputError, match=cause):
        sh.evaluate(nn.Conv2d(1, 3, 1), (torch.rand(2, 1, 4, 4), labels), eps=0.1, **options)
