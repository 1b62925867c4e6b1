import copy

import pytest
import torch
from scipy import stats
from torch import nn

import selfhealing as sh
from selfhealing.api.heal_settings import Smoothing
from selfhealing.plugins.smoothing.vote import Vote

THREAT = {"norm": "linf", "eps": 0.12}


@pytest.mark.slow
def test_a_threat_fitted_controller_holds_against_attacks_on_itself(mlp, digits, tmp_path):
    model = copy.deepcopy(mlp).train()
    model.head.bias.grad = torch.ones(10)
    healed = sh.heal(model, digits.train.take(), threat=THREAT, trainer={"epochs": 20})
    torch.testing.assert_close(model.state_dict(), mlp.state_dict(), rtol=0, atol=0)
    assert model.training
    assert model.head.bias.grad.equal(torch.ones(10))
    assert model.head.weight.grad is None
    result = sh.evaluate(healed, digits.test.split(200, 0)[0], **THREAT, effort="quick")
    assert result.robust.low > result.baseline.robust.high
    assert result.clean.value > 0.93
    assert result.verdict.startswith("The defence helped")
    sh.save(healed, tmp_path / "fitted.safetensors")
    x = digits.test.take()[0]
    assert sh.load(tmp_path / "fitted.safetensors", mlp)(x).equal(healed(x))


@pytest.mark.parametrize("name", ["autoencoder", "fcn", "segnet"])
def test_autoencoders_learn_the_clean_states_at_odd_sizes_too(name, digits):
    x = digits.train.take(slice(400))[0][..., :7, :]
    model = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.Flatten(), nn.Linear(168, 10))
    embedding = {
        "name": name,
        "epochs": 15,
        "learning_rate": 0.02,
        "bottleneck": 1,
        "model_weight": 0,
    }
    healed = sh.heal(model, x, sites=["input", "0"], embedding=embedding)
    assert (healed.states(x)[0].flatten() - x.flatten()).square().mean() < 0.3 * x.var()


def test_the_model_term_keeps_accuracy_that_reconstruction_alone_loses(mlp, digits):
    x, y = digits.test.take()
    narrow = {"name": "autoencoder", "bottleneck": 0.08, "epochs": 12, "learning_rate": 0.02}
    without, with_term = (
        (
            sh.heal(mlp, digits.train, sites=["layer1"], embedding={**narrow, "model_weight": w})(
                x
            ).argmax(1)
            == y
        )
        .float()
        .mean()
        for w in (0, 1)
    )
    assert with_term > without + 0.02


def test_one_input_embedding_serves_another_model(mlp, cnn, digits, tmp_path):
    first = sh.heal(mlp, digits.train, embedding={"name": "fcn", "epochs": 1})
    sh.save(first, tmp_path / "first.safetensors")
    reusing = {"name": "fcn", "epochs": 1, "input_from": tmp_path / "first.safetensors"}
    second = sh.heal(cnn, digits.train, embedding=reusing)
    torch.testing.assert_close(
        *(each.law.projections[0].state_dict() for each in (first, second)), rtol=0, atol=0
    )
    with pytest.raises(sh.InputError, match="has no such input embedding"):
        sh.heal(cnn, digits.train, embedding={**reusing, "name": "segnet"})


def test_a_linear_classifiers_certificate_is_just_inside_its_true_distance():
    model, gap = nn.Linear(2, 1, bias=False), torch.linspace(-0.5, 0.5, 11)
    model.weight.data = torch.tensor([[1.0, 0.0]])
    x = torch.stack([gap, gap], 1)
    plain = sh.heal(model, x, embedding={"name": "pca", "rank": 2}, bounds=None)
    smoothed = plain.with_outer(Vote(Smoothing(sigma=0.25, draws=20_000)))
    classes, radii = smoothed.certify(x)
    assert classes.tolist() == [0] * 5 + [-1] + [1] * 5
    assert (radii <= gap.abs() + 1e-3).all()
    assert (radii >= gap.abs() - 0.035).all()
    shares = smoothed(x)[:, 1].numpy()
    assert shares == pytest.approx(stats.norm.cdf(gap / 0.25), abs=0.2)


@pytest.mark.slow
def test_certified_joins_the_three_numbers_and_stays_below_robust(mlp, digits, tmp_path):
    smoothing = {"sigma": 0.25, "draws": 300}
    sh.save(sh.heal(mlp, digits.train, smoothing=smoothing, trainer={"epochs": 8}), tmp_path / "s")
    result = sh.evaluate(
        sh.load(tmp_path / "s", mlp),
        digits.test.take(slice(60)),
        norm="l2",
        eps=0.3,
        effort="quick",
    )
    assert 0.4 < result.certified.value <= result.robust.value < result.clean.value
    assert (result.samples["certified"] <= result.samples["robust"]).all()
    assert result.baseline.certified is None
    assert "certified" in repr(result)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"threat": {"eps": 8}}, "did you mean 8/255"),
        ({"threat": THREAT, "embedding": "pca", "controller": "riccati"}, "nothing can learn"),
        ({"threat": THREAT, "bounds": (0, 0.5)}, "outside the bounds"),
        ({"threat": THREAT, "smoothing": {"sigma": 1}}, "give no threat"),
        ({"trainer": "erm"}, "needs a threat"),
        ({"smoothing": {"sigma": 0}}, "sigma: input should be greater than 0"),
    ],
)
def test_bad_settings_are_refused(mlp, digits, change, cause):
    with pytest.raises(sh.InputError, match=cause):
        sh.heal(mlp, digits.train, **change)
