"""Limits per value, targets, L0, patches, unions and several inputs, against closed forms."""

from itertools import product

import pytest
import torch
from torch import nn

import selfhealing as sh

SHAPE = (2, 5, 5)


def problem(classes=3, shape=SHAPE, lead=0.0):
    """200 samples that a linear model gets right, with each one's leads and their slopes."""
    x = torch.rand(200, *shape)
    model = nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), classes)).requires_grad_(False)
    weight = model[1].weight
    model[1].bias.data = -weight.sum(1) / 2
    model[1].bias.data[0] += lead
    scores = model(x)
    y = scores.argmax(1)
    slopes = (weight - weight[y][:, None]).view(200, classes, *shape)
    leads = (scores.amax(1, keepdim=True) - scores).scatter(1, y[:, None], torch.inf)
    return model, (x, y), leads, slopes


def gains(x, slopes, low=0.0, high=1.0, eps=1.0):
    """What the best change of each value alone takes from each lead."""
    ends = [(x + sign * eps).clamp(torch.as_tensor(low), torch.as_tensor(high)) for sign in (1, -1)]
    return torch.maximum(*(slopes * (end - x)[:, None] for end in ends))


def pixels(x, slopes, count):
    return gains(x, slopes).sum(2).flatten(2).topk(count, dim=2).values.sum(2)


def patches(x, slopes, size):
    each = gains(x, slopes).sum(2)
    places = product(range(6 - size), repeat=2)
    return torch.stack([each[..., r : r + size, c : c + size].sum((2, 3)) for r, c in places]).amax(
        0
    )


def assert_matches(result, expected):
    assert 5 < expected.sum() < 195
    assert (torch.tensor(result.samples["robust"].to_numpy()) != expected).sum() <= 1
    assert result.trusted


def test_limits_per_value_and_bounds_per_channel_give_the_closed_form():
    model, (x, y), leads, slopes = problem()
    eps = 0.08 * torch.rand(5, 5) * (torch.rand(5, 5) < 0.6)
    low, high = torch.tensor([0.0, -1]).view(2, 1, 1), torch.tensor([2.0, 1]).view(2, 1, 1)
    result = sh.evaluate(model, (x, y), eps=eps.numpy(), bounds=(low, high))
    assert_matches(result, (leads > gains(x, slopes, low, high, eps).sum((2, 3, 4))).all(1))
    assert result.adversarial[..., eps == 0].equal(x[..., eps == 0])


@pytest.mark.parametrize(("norm", "dual", "scale"), [("l2", 2, 0.3), ("l1", torch.inf, 0.8)])
def test_budgets_per_channel_make_an_ellipsoid(norm, dual, scale):
    model, data, leads, slopes = problem()
    eps = scale * torch.tensor([1.0, 0.3]).view(2, 1, 1)
    reach = torch.linalg.vector_norm((slopes * eps).flatten(2), dual, dim=2)
    assert_matches(
        sh.evaluate(model, data, norm=norm, eps=eps, bounds=None), (leads > reach).all(1)
    )


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_l0_changes_whole_pixels(count):
    model, (x, y), leads, slopes = problem(lead=0.3 * count)
    result = sh.evaluate(model, (x, y), norm="l0", eps=count)
    assert_matches(result, (leads > pixels(x, slopes, count)).all(1))
    assert (result.adversarial != x).any(1).sum((1, 2)).max() == count


@pytest.mark.slow
def test_l0_on_vectors_changes_single_values():
    model, (x, y), leads, slopes = problem(shape=(30,), lead=0.5)
    reach = gains(x, slopes).topk(2, dim=2).values.sum(2)
    assert_matches(sh.evaluate(model, (x, y), norm="l0", eps=2), (leads > reach).all(1))


@pytest.mark.slow
def test_a_patch_goes_to_the_best_place():
    model, (x, y), leads, slopes = problem(lead=0.7)
    result = sh.evaluate(model, (x, y), threat={"name": "patch", "size": 2})
    assert_matches(result, (leads > patches(x, slopes, 2)).all(1))


@pytest.mark.slow
def test_a_union_is_survived_only_by_those_that_survive_each():
    model, (x, y), leads, slopes = problem()
    each = [
        (leads > r).all(1)
        for r in (pixels(x, slopes, 1), gains(x, slopes, eps=0.05).sum((2, 3, 4)))
    ]
    result = sh.evaluate(model, (x, y), threat=[{"norm": "l0", "eps": 1}, {"eps": 0.05}])
    assert_matches(result, each[0] & each[1])
    assert (model(result.adversarial).argmax(1) == y).tolist() == result.samples["robust"].tolist()
    assert set(result.samples["worst_threat"]) == {"l0 1", "linf 0.05"}


@pytest.mark.parametrize("threat", [{"eps": 0.03}, {"norm": "l0", "eps": 1}])
def test_with_two_classes_a_target_is_the_other_class(threat):
    model, (x, y), leads, slopes = problem(classes=2)
    reach = pixels(x, slopes, 1) if "norm" in threat else gains(x, slopes, eps=0.03).sum((2, 3, 4))
    assert_matches(sh.evaluate(model, (x, y), threat=threat, target=1 - y), (leads > reach).all(1))


def test_one_target_for_all_leaves_out_its_own_class():
    model, (x, y), _, _ = problem(classes=4)
    result = sh.evaluate(model, (x, y), eps=0.05, target=3)
    driven = model(result.adversarial).argmax(1) == 3
    assert result.robust.n == (y != 3).sum()
    assert 0 < result.robust.value == pytest.approx(float((~driven)[y != 3].float().mean()))
    assert result.robust.value > sh.evaluate(model, (x, y), eps=0.05).robust.value
    assert f"{(y == 3).sum()} samples are left out" in str(result)


class Rounds(nn.Module):
    def forward(self, x):
        return (x * 1000).round() / 1000


@pytest.mark.parametrize("threat", [{"norm": "l0", "eps": 1}, {"eps": 0.05, "target": 0}])
def test_other_threats_adapt_to_a_masked_model_too(threat):
    model, data, _, _ = problem()
    plain, masked = (
        sh.evaluate(m, data, threat=threat, effort="quick")
        for m in (model, nn.Sequential(Rounds(), model))
    )
    assert masked.robust.value == pytest.approx(plain.robust.value, abs=0.011)


@pytest.mark.parametrize("attacked", [1, "image"])
@pytest.mark.parametrize("threat", [{"eps": 0.04}, {"norm": "l0", "eps": 1}])
def test_one_of_several_inputs_is_attacked(attacked, threat):
    linear, (x, y), leads, slopes = problem()
    hints = torch.arange(200) % 2

    class Hinted(nn.Module):
        def forward(self, hint, image):
            return linear(image) + 0.1 * nn.functional.one_hot(hint[:, 0], 3) * hint[:, 1:]

    side = torch.stack([y, hints], 1)
    inputs = (side, x) if attacked == 1 else {"image": x, "hint": side}
    result = sh.evaluate(Hinted(), (inputs, y), threat=threat, input=attacked)
    reach = pixels(x, slopes, 1) if "norm" in threat else gains(x, slopes, eps=0.04).sum((2, 3, 4))
    assert_matches(result, (leads + 0.1 * hints[:, None] > reach).all(1))
    assert result.adversarial.shape == x.shape
    with pytest.raises(sh.InputError, match="name the input to attack"):
        sh.evaluate(Hinted(), (inputs, y), threat=threat)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"eps": [0.1, 0.1, 0.1]}, r"shape \(3,\), which doesn't broadcast over .* \(2, 5, 5\)$"),
        ({"eps": [0.1, 0.1]}, r"give shape \(2, 1, 1\)"),
        ({"eps": 0.1, "bounds": (0, [1, 1, 1])}, "bounds has shape"),
        ({"eps": [[0.1], [0.1, 0.2]]}, "rows of one length"),
        ({"eps": 0.1, "target": "own"}, "the target of sample 0 equals its label"),
        ({"eps": 0.1, "target": 7}, "targets run from 7 to 7"),
        ({"eps": 0.1, "target": [0, 1]}, "200 samples but 2 targets"),
        ({"threat": {"name": "patch", "size": 6}}, "larger than the 5×5 image"),
        ({"threat": {"name": "pach", "size": 2}}, "did you mean 'patch'"),
        ({"norm": "l0", "eps": 0.5}, "whole number"),
        ({"norm": "l0", "eps": 2, "bounds": None}, "give bounds"),
        ({"threat": []}, "can't be empty"),
        ({"eps": 0.1, "threat": "blur"}, "give either eps or a threat"),
    ],
)
def test_a_threat_that_does_not_apply_gets_one_line(options, cause):
    model, (x, y), _, _ = problem()
    with pytest.raises(sh.InputError, match=cause) as refusal:
        sh.evaluate(model, (x, y), **{k: y if v == "own" else v for k, v in options.items()})
    assert "\n" not in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    "threat",
    [
        {"norm": "l0", "eps": 2},
        {"name": "patch", "size": 2},
        [{"eps": [[0.0] * 4 + [0.3] * 4]}, {"norm": "l0", "eps": 1}, "blur"],
    ],
)
def test_heal_fits_against_each_threat(mlp, digits, threat, tmp_path):
    healed = sh.heal(mlp, digits.train.take(), threat=threat, trainer={"epochs": 8})
    sh.save(healed, tmp_path / "controller")
    healed = sh.load(tmp_path / "controller", mlp)
    result = sh.evaluate(healed, digits.test.take(slice(100)), threat=threat, effort="quick")
    assert result.robust.value > result.baseline.robust.value + 0.05
