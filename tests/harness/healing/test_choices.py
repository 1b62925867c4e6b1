"""What `heal` chooses from clean data alone, and what it says when that comes to nothing."""

import copy
import warnings

import pytest
import torch
from torch import nn

import selfhealing as sh


@pytest.mark.parametrize("count", [50, 200])
def test_too_few_samples_cost_nothing_and_it_says_so(count, mlp, digits):
    x = digits.test.take()[0]
    for seed in range(3):
        with pytest.warns(UserWarning, match="too few samples.*about 1,140 distinct samples"):
            healed = sh.heal(mlp, digits.train.split(count, seed)[0], embedding="pca", seed=seed)
        torch.testing.assert_close(healed(x), mlp(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("sites", [None, ["input"]])
def test_a_controller_that_does_nothing_says_so(sites):
    x = torch.rand(2000, 4)  # every direction matters to this model
    model = nn.Sequential(nn.Linear(4, 6))
    model[0].bias.data = -model[0].weight.data.sum(1) / 2
    with pytest.warns(UserWarning, match="the controller does nothing"):
        healed = sh.heal(model, x, sites=sites, embedding="pca", task="classes")
    torch.testing.assert_close(healed(x), model(x))


def test_only_the_site_that_helps_is_kept():
    """Clean inputs lie in a plane, and the model leans hard on directions across it."""
    plane = torch.linalg.qr(torch.randn(20, 20)).Q
    x = torch.randn(3000, 2) @ plane[:2]
    model = nn.Sequential(nn.Linear(20, 2, bias=False), nn.Linear(2, 2), nn.Linear(2, 3))
    model[0].weight.data = plane[:2] + 5 * plane[2:4]
    model[1].bias.data.zero_(), model[2].bias.data.zero_()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        healed = sh.heal(model, x, embedding="pca", task="classes")
    assert healed.describe() == ["input: rank 2 of 20"]
    named = sh.heal(model, x, sites=["input", "0", "1"], embedding="pca", task="classes")
    assert len(named.sites) == 3


@pytest.mark.slow
def test_a_compiled_model_is_healed_at_its_inner_sites(mlp, digits, tmp_path):
    x, model = digits.test.take(slice(20))[0], copy.deepcopy(mlp)
    healed = sh.heal(mlp, digits.train, sites=["layer1"], embedding={"name": "pca", "rank": 3})
    sh.save(healed, tmp_path / "controller")
    model.compile(backend="eager")
    with torch.no_grad():
        plain = model(x)
        assert not plain.allclose(healed(x), atol=0.1)
        torch.testing.assert_close(sh.load(tmp_path / "controller", model)(x), healed(x))
        assert model(x).equal(plain)


def test_a_site_that_is_skipped_is_an_error(mlp, digits):
    model = copy.deepcopy(mlp)
    healed = sh.heal(model, digits.train, sites=["layer1"], embedding={"name": "pca", "rank": 3})
    model.forward = mlp.forward
    with pytest.raises(sh.InputError, match="the site 'layer1' didn't act"):
        healed(digits.test.take(slice(2))[0])
