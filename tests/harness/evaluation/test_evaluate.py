"""`evaluate` takes inputs in any units, refuses bad ones, and leaves the model as it was."""

import copy
import random

import numpy as np
import pytest
import torch
from stand_ins import Apply, Proposing
from torch import nn

import selfhealing as sh


@pytest.fixture
def data(digits):
    return digits.test.take(slice(100))


def test_normalised_images_are_refused_before_the_model_runs(data):
    model = Apply(lambda x: pytest.fail("the model ran"))
    with pytest.raises(sh.InputError, match=r"from -2.1 to 2.6.*bounds=.*normalisation into the"):
        sh.evaluate(model, (data[0] * 4.7 - 2.1, data[1]), eps=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "eps"), [("linf", 24), ("l2", 128), ("l1", 400)])
def test_pixels_up_to_255_give_the_same_accuracy(mlp, data, norm, eps):
    pixels = (data[0] * 255).round().to(torch.uint8)
    unit = sh.evaluate(mlp, (pixels / 255, data[1]), norm=norm, eps=eps / 255)
    scaled = nn.Sequential(Apply(lambda x: x / 255), mlp)
    wide = sh.evaluate(scaled, (pixels, data[1]), norm=norm, eps=eps, bounds=(0, 255))
    assert 0.1 < unit.robust.value == wide.robust.value < 0.9


def test_a_rounding_error_below_zero_is_accepted(mlp, data):
    x = data[0].where(data[0] > 0, -3e-8)
    assert sh.evaluate(mlp, (x, data[1]), eps=0.1).robust == sh.evaluate(mlp, data, eps=0.1).robust


def test_a_model_left_in_training_mode_is_evaluated_in_eval_mode(mlp, data):
    model = nn.Sequential(nn.BatchNorm2d(1), nn.Dropout(0.5), copy.deepcopy(mlp)).train()
    before = copy.deepcopy(model.state_dict())
    result = sh.evaluate(model, data, eps=0.1)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    assert not result.diagnostics
    assert result.samples.equals(sh.evaluate(model.eval(), data, eps=0.1).samples)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "error"),
    [
        (lambda model, data: sh.evaluate(sh.heal(model, data), data, eps=0.1), None),
        (lambda m, data: sh.evaluate(m, data, eps=0.1, attacks=[Proposing(None)]), sh.AttackError),
        (lambda model, data: sh.heal(model, data, sites=["nowhere"]), sh.InputError),
    ],
)
def test_modes_gradients_and_random_state_are_as_before(mlp, data, work, error):
    model = copy.deepcopy(mlp).train()
    model.layer1.eval()
    model.layer1[1].train()
    model.layer2.requires_grad_(False)
    model.head.bias.grad = torch.ones(10)

    def state():
        weights = [(p.requires_grad, p.grad is None or p.grad.tolist()) for p in model.parameters()]
        generators = (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            random.getstate(),
        )
        return [module.training for module in model.modules()], weights, generators

    before = state()
    if error is None:
        work(model, data)
    else:
        with pytest.raises(error):
            work(model, data)
    assert state() == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"eps": -0.1}, "eps: a budget must be 0 or more"),
        ({"eps": 8}, "did you mean 8/255"),
        ({"eps": float("nan")}, "finite"),
        ({"eps": None, "curve": True}, "curve needs a threat"),
        ({"norm": "l3"}, "unknown norm 'l3': choose from linf, l2, l1, l0"),
        ({"bounds": (1, 0)}, "low below high"),
        ({"bounds": (0, 255)}, r"use bounds=\(0, 1\)"),
        ({"attacks": []}, "no attack"),
        ({"attacks": ["pdg"]}, "did you mean 'pgd'"),
        ({"data": (torch.rand(4, 1, 8, 8), torch.tensor([0, 1, 2, 10]))}, "classes are 0 to 9"),
        ({"data": (torch.rand(2, 64), torch.tensor([0.5, 1]))}, "whole numbers"),
        ({"data": torch.rand(4, 64)}, "needs labels"),
    ],
)
def test_bad_input_gets_one_line(mlp, data, change, cause):
    with pytest.raises(sh.InputError, match=cause) as refusal:
        sh.evaluate(mlp, **{"data": data, "eps": 0.1, **change})
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("head", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_a_softmax_head_changes_nothing(mlp, data, head):
    result = sh.evaluate(nn.Sequential(mlp, head), data, eps=0.1)
    assert result.samples["robust"].equals(sh.evaluate(mlp, data, eps=0.1).samples["robust"])
    assert not result.diagnostics


@pytest.mark.slow
def test_corruptions_are_threats_too(mlp, data):
    blurred = sh.evaluate(mlp, data, threat={"name": "blur", "sigma": 1.2})
    right = (mlp(blurred.adversarial).argmax(1) == data[1]) & (mlp(data[0]).argmax(1) == data[1])
    assert blurred.samples["robust"].tolist() == right.tolist()
    assert blurred.robust.value < blurred.clean.value
    torch.testing.assert_close(blurred.adversarial.sum((2, 3)), data[0].sum((2, 3)))
    noisy = sh.evaluate(sh.heal(mlp, data), data, threat="gaussian-noise", bounds=None)
    assert float((noisy.adversarial - data[0]).std()) == pytest.approx(0.1, rel=0.05)
    assert noisy.adversarial.equal(noisy.baseline.adversarial)
