"""Folded normalisations, against the model itself."""

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.profiler import profile

from selfhealing.harness.healing.folded_norms import with_folded_norms


def norm(**options):
    layer = nn.BatchNorm2d(4, **options)
    for values in (*layer.parameters(), layer.running_mean, layer.running_var):
        nn.init.uniform_(values, 0.5, 2)
    return layer


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1, bias=False)
        self.made = weight_norm(nn.Conv2d(4, 4, 1))
        self.one, self.other, self.wiring = norm(), norm(affine=False), wiring

    def forward(self, x):
        return self.wiring(self, x)


@pytest.mark.parametrize(
    ("wiring", "left"),
    [
        (lambda m, x: m.other(m.second(m.one(m.first(x)).relu_())), 0),
        (lambda m, x: m.other(m.second(m.one(y := m.first(x)) + y)), 1),  # a path around the norm
        (lambda m, x: m.one(m.first(x)) + m.first(2 * x) + m.other(m.second(x)), 1),  # shared
        (lambda m, x: m.one(m.first(x).relu_()) + m.other(m.second(x)), 1),
        (lambda m, x: m.one(m.made(x)) + m.other(m.second(x)), 1),  # a new weight in each pass
    ],
)
def test_scores_and_gradients_stay_the_same(wiring, left):
    model, x = Wired(wiring).eval(), torch.randn(3, 4, 5, 5, requires_grad=True)
    folded = with_folded_norms(model, (4, 5, 5))
    with profile() as run:
        found = folded(x)
    assert sum(event.name == "aten::batch_norm" for event in run.events()) == left
    expected = model(x)
    assert torch.allclose(found, expected, atol=1e-5)
    gradients = [torch.autograd.grad(y.square().sum(), x)[0] for y in (found, expected)]
    assert torch.allclose(*gradients, atol=1e-4)


def test_a_batchs_own_statistics_are_not_folded():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, track_running_stats=False)).eval()
    assert with_folded_norms(model, (4, 5, 5)) is None


def test_a_path_that_the_first_pass_did_not_take_is_run_unfolded():
    def gated(m, x):
        y = m.first(x)
        return m.one(2 * y if x.mean() > 1 else y)

    model, x = Wired(gated).eval(), torch.randn(3, 4, 5, 5) + 3
    assert torch.equal(with_folded_norms(model, (4, 5, 5))(x), model(x))
