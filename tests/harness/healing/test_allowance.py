"""Healing against a threat, or at a fixed size, states its cost and keeps to `max_drop`."""

import pytest

import selfhealing as sh

pytestmark = pytest.mark.filterwarnings("ignore:with the settings that were given")


def accuracy(model, samples):
    x, y = samples.take()
    return float((model(x).argmax(1) == y).float().mean())


@pytest.mark.parametrize(("max_drop", "allowed"), [(None, 0.15), (0.03, 0.03)])
def test_training_that_harms_is_taken_back(mlp, digits, max_drop, allowed):
    rough = {"eps": 0.5, "trainer": {"name": "pgd-at", "epochs": 2, "learning_rate": 0.02}}
    unbound = sh.heal(mlp, digits.train, **rough, max_drop=0.99)
    assert accuracy(mlp, digits.test) - accuracy(unbound, digits.test) > 0.25
    with pytest.warns(UserWarning, match="of its training is kept"):
        healed = sh.heal(mlp, digits.train, **rough, max_drop=max_drop)
    lost = accuracy(mlp, digits.test) - accuracy(healed, digits.test)
    assert lost <= allowed
    assert healed.summary()["drop"] == pytest.approx(lost, abs=0.06)
    assert 0 < healed.summary()["trained"] < 1
    assert "clean accuracy lost" in repr(healed)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fixed",
    [
        {"embedding": {"name": "pca", "rank": 2}},
        {"smoothing": {"sigma": 2}, "trainer": {"epochs": 1}},
    ],
)
def test_a_size_that_the_user_fixed_has_its_cost_stated_and_max_drop_binds(mlp, digits, fixed):
    with pytest.warns(UserWarning, match="healing costs"):
        healed = sh.heal(mlp, digits.train, **fixed)
    lost = accuracy(mlp, digits.test) - accuracy(healed, digits.test)
    assert healed.summary()["drop"] == pytest.approx(lost, abs=0.12)
    with pytest.raises(sh.InputError, match=r"max_drop allows 5\.0%"):
        sh.heal(mlp, digits.train, **fixed, max_drop=0.05)
