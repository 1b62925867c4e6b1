"""`sh.verify`, against the theorem's closed form and on models that break one assumption each."""

import numpy as np
import pytest
import torch
from torch import nn

import selfhealing as sh
from selfhealing.theory.own_model.result import ASSUMPTIONS, Verification

SITES = ["input", "0", "1"]


def rotation(scale=1.0):
    layer = nn.Linear(6, 6, bias=False)
    nn.init.orthogonal_(layer.weight, scale)
    return layer


def on_a_plane(count=200):
    return torch.randn(count, 2) @ torch.eye(6)[:2]


def healed_on(model, x, controller="greedy", sites=SITES):
    parts = {"embedding": {"name": "pca", "rank": 2}, "controller": {"name": controller, "c": 1}}
    return sh.heal(model, (x, torch.zeros(len(x)).long()), sites=sites, **parts)


@pytest.mark.parametrize(
    ("controller", "left"),
    [("greedy", [1 / 2, 1 / 4, 1 / 8]), ("riccati", [5 / 13, 2 / 13, 1 / 13])],
)
def test_the_prediction_is_the_theorems_where_its_assumptions_hold(controller, left):
    x, model = on_a_plane(), nn.Sequential(rotation(), rotation(), rotation())
    z = torch.tensor([0.3, 0, 0, 0.4, 0, 0])
    found = sh.verify(healed_on(model, x, controller), x, lambda batch: batch + z)
    expected = np.hypot(0.4 * np.array(left), 0.3)
    for column in ("predicted", "measured", "predicted_with_layers"):
        assert found.sites[column].tolist() == pytest.approx(expected, rel=1e-4)
    assert found.sites["off_embedding"].tolist() == pytest.approx([0.64] * 3, rel=1e-4)
    assert set(found.sites["status"]) == {"confirmed"}


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Identity(), nn.Identity()

    def forward(self, x):
        self.first(x.clone())
        return self.second(x)


@pytest.mark.parametrize(
    ("broken", "layers"),
    [
        ("orthogonality", lambda: [rotation(), rotation(2), rotation()]),
        ("linearity", lambda: [rotation(), nn.Tanh(), rotation()]),
    ],
)
def test_nothing_is_refuted_where_an_assumption_fails(broken, layers):
    x = on_a_plane()
    found = sh.verify(healed_on(nn.Sequential(*layers()), x), x, x + 0.3 * torch.randn_like(x))
    assert found.sites["status"].tolist() == ["confirmed", "confirmed", "not applicable"]
    assert ASSUMPTIONS[broken] in found.verdict
    if broken == "orthogonality":
        last = found.sites.iloc[-1]
        assert last["measured"] == pytest.approx(2 * last["predicted"], rel=1e-4)
        assert last["measured"] == pytest.approx(last["predicted_with_layers"], rel=1e-4)
        assert last[["linearity", "invariance", "chain"]].max() < 1e-4


def test_a_path_around_a_site_is_named():
    x = on_a_plane()
    healed = healed_on(Skipping(), x, sites=["first", "second"])
    found = sh.verify(healed, x, x + torch.randn_like(x))
    assert found.sites["status"].tolist() == ["confirmed", "not applicable"]
    assert found.sites["chain"].iloc[1] == pytest.approx(1)


def test_a_wrong_measurement_would_be_refuted(monkeypatch):
    x, of = on_a_plane(), Verification.of
    healed = healed_on(nn.Sequential(rotation(), rotation(), rotation()), x)
    monkeypatch.setattr(
        Verification, "of", lambda means, *rest: of(means.assign(measured=9.0), *rest)
    )
    assert "is refuted at 'input'" in sh.verify(healed, x, x + torch.randn_like(x)).verdict


def test_feedback_is_read_with_a_fitted_subspace(tmp_path):
    x, model = torch.randn(400, 6), nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
    healed = sh.heal(model, x, task="classes", minutes=0.05)
    before = torch.get_rng_state()
    found = sh.verify(healed, x, moved := x + 1)
    assert torch.equal(before, torch.get_rng_state())
    pairs = zip(healed.states(moved[:64]), healed.states(x[:64], controlled=False), strict=True)
    direct = [float((after - clean).square().sum().div(64).sqrt()) for after, clean in pairs]
    assert found.sites["measured"].tolist() == pytest.approx(direct, rel=1e-4)
    assert found.stand_in
    assert "refuted" not in set(found.sites["status"])
    found.report(tmp_path / "page.html")
    assert "<img" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"perturbed": torch.zeros(3, 6)}, "shape of the data's first 64"),
        ({"perturbed": lambda batch: batch}, "changes nothing"),
        ({"perturbed": lambda batch: batch, "noise": 1}, "not both"),
        ({"noise": 0}, "above 0"),
        ({"samples": 1}, "from 2"),
    ],
)
def test_wrong_arguments_are_refused(options, message):
    x = on_a_plane()
    healed = healed_on(nn.Sequential(rotation(), rotation(), rotation()), x)
    with pytest.raises(sh.InputError, match=message):
        sh.verify(healed, x, **options)
