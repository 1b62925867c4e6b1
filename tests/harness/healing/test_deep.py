"""Healing against a threat with no other option, on a deep model."""

import copy
from itertools import count

import pytest
import torch
from torch import nn

import selfhealing as sh
from selfhealing.api.control import Site
from selfhealing.harness.healing.sites import layer_sites
from selfhealing.plugins.embeddings.affine import AffineFeedback
from selfhealing.plugins.trainers import erm
from selfhealing.plugins.trainers.loop import TrainingLoop

THREAT = {"norm": "linf", "eps": 0.1}
SHORT = {"threat": THREAT, "trainer": {"epochs": 2}}


def accuracy(model, x, y):
    return float((model(x).argmax(1) == y).float().mean())


@pytest.mark.slow
def test_a_deep_model_gets_a_small_controller_that_holds(deep, digits, tmp_path):
    healed = sh.heal(deep, digits.train, threat=THREAT)
    assert [site.name for site in healed.sites] == ["stem", *(f"blocks.{n}.norm" for n in range(7))]
    ours, its = (sum(w.numel() for w in each.parameters()) for each in (healed.law, deep))
    assert 0.07 * its < ours <= 0.1 * its
    x, y = digits.test.take(slice(150))
    result = sh.evaluate(healed, (x, y), **THREAT, attacks=["pgd"])
    assert result.robust.value > result.baseline.robust.value + 0.15
    assert result.clean.value > 0.9
    assert healed.summary()["attacked"] == pytest.approx(result.robust.value, abs=0.15)
    sh.save(healed, tmp_path / "controller")
    assert sh.load(tmp_path / "controller", deep)(x).equal(healed(x))


def test_a_transformers_sites_follow_its_linear_layers():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    model = nn.Sequential(nn.Linear(4, 8), body, nn.Flatten(), nn.Linear(24, 2)).eval()
    inside = [
        f"1.layers.{n}.{name}" for n in (0, 1) for name in ("self_attn", "linear1", "linear2")
    ]
    assert [site.name for site in layer_sites(model, torch.rand(2, 3, 4))] == ["0", *inside]


@pytest.mark.parametrize(("features", "rank"), [(5, 5), (9, 2), (130, 3)])
@pytest.mark.parametrize("channels_first", [False, True])
def test_affine_feedback_is_its_formula(features, rank, channels_first):
    site = Site("site", (6,), features, feature_axis=1 if channels_first else 2)
    mean, std = torch.randn(features), torch.rand(features) / 2 + 1
    feedback = AffineFeedback(site, rank, mean, std**2)
    x = site.state(torch.randn(3, features, 6) if channels_first else torch.randn(3, 6, features))
    torch.testing.assert_close(feedback(x), x)
    state = {name: torch.randn_like(each) for name, each in feedback.named_parameters()}
    feedback.load_state_dict(state, strict=False)
    gain = (
        state["full"]
        if rank == features
        else state["diagonal"].diag() + state["up"] @ state["down"]
    )
    change = (x - mean) / std + ((x - mean) / std) @ gain.T
    expected = mean + std * ((1 + state["stretch"]) * change + state["shift"])
    for learning in (True, False):
        torch.testing.assert_close(
            feedback.requires_grad_(learning)(x), expected, atol=1e-3, rtol=0
        )


@pytest.mark.parametrize("features", [5, 130])
def test_the_batch_statistics_of_training_are_folded_in(features):
    x = 3 * torch.randn(400, 6, features) + 2
    feedback = AffineFeedback(
        Site("site", (6,), features), 3, torch.zeros(features), torch.ones(features)
    )
    with torch.no_grad():
        for weight in feedback.parameters():
            weight.normal_(std=0.1)
        trained = [feedback.train()(x) for _ in range(80)][-1]
    torch.testing.assert_close(feedback.eval().requires_grad_(False)(x), trained, atol=0.01, rtol=0)


@pytest.mark.slow
def test_a_time_budget_ends_the_schedule_on_time(mlp, digits, monkeypatch):
    rates, clock = [], [0.0]

    def update(self):
        clock[0] += 1
        rates.append(self.optimiser.param_groups[0]["lr"])

    def watched(self, run=TrainingLoop.run):
        self.optimiser.register_step_pre_hook(lambda *_: update(self))
        run(self)

    monkeypatch.setattr(TrainingLoop, "run", watched)
    monkeypatch.setattr(erm, "monotonic", lambda: clock[0])
    for trainer in ("guarded-at", "trades"):
        rates.clear()
        sh.heal(mlp, digits.train, threat=THREAT, minutes=1, trainer=trainer)
        assert len(rates) == 60
        assert rates[-1] < 0.05 * max(rates)


@pytest.mark.parametrize("name", ["threat", "autoencoder"])
def test_fitting_resumes_after_ctrl_c_to_the_same_controller(
    name, deep, digits, tmp_path, monkeypatch
):
    three = {"epochs": 3}
    options = {"threat": THREAT, "trainer": three}
    options = options if name == "threat" else {"embedding": {"name": name, **three}}
    data, steps, stop = digits.train.take(slice(192)), count(1), [0]

    def before_step(*_):
        if next(steps) == stop[0]:
            raise KeyboardInterrupt

    def watched(self, run=TrainingLoop.run):
        self.optimiser.register_step_pre_hook(before_step)
        run(self)

    monkeypatch.setattr(TrainingLoop, "run", watched)
    monkeypatch.setattr("selfhealing.plugins.trainers.loop.SNAPSHOT_SPACING", 0)
    whole = sh.heal(deep, data, **options)
    stop[0], steps = next(steps) - 1, count(1)
    if name == "threat":  # an embedding's own training leaves no controller to return
        assert sh.heal(deep, data, **options, checkpoint=tmp_path).summary()["interrupted"]
    else:
        with pytest.raises(KeyboardInterrupt):
            sh.heal(deep, data, **options, checkpoint=tmp_path)
    stop[0], steps = 0, count(1)
    resumed = sh.heal(deep, data, **options, checkpoint=tmp_path)
    assert next(steps) - 1 == 1
    assert resumed.summary() == whole.summary()
    assert resumed(data[0]).equal(whole(data[0]))
    assert not resumed(data[0]).equal(deep(data[0]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["mlp", "deep"])
def test_half_precision_models_and_autocast_are_healed(name, autocast, dtype, digits, request):
    model = request.getfixturevalue(name)
    model = model if autocast else copy.deepcopy(model).to(dtype)
    x, y = digits.train.take(slice(600 if name == "mlp" else 200))
    with torch.autocast("cpu", dtype, enabled=autocast):
        healed = sh.heal(model, (x, y), **SHORT)
        x = x if autocast else x.to(dtype)
        assert healed(x).dtype == dtype
        assert accuracy(healed, x, y) > 0.85
        assert (healed(x) - model(x)).abs().max() > 0.5
    assert {weight.dtype for weight in healed.law.parameters()} == {torch.float32}
