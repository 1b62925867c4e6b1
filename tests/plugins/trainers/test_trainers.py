from dataclasses import replace

import pytest
import torch

import selfhealing as sh
from selfhealing._internal.registry.lookup import build
from selfhealing.harness.training.cache import prepared_model
from selfhealing.plugins.trainers.erm import ERM, _shifted_and_mirrored


def trained(trainer, data, seed=0):
    model = build("model", {"name": "mlp", "hidden": [48]})
    return prepared_model(model, build("trainer", trainer), data, seed, torch.device("cpu"))


@pytest.mark.parametrize("name", ["pgd-at", "trades"])
def test_adversarial_training_beats_plain_training_under_attack(name, digits):
    common = {"epochs": 25, "learning_rate": 0.01}
    plain, robust = (
        sh.evaluate(trained({**options, **common}, digits), digits.test, eps=0.12, effort="quick")
        for options in ({"name": "erm"}, {"name": name, "eps": 0.12, "steps": 3})
    )
    assert robust.robust.low > plain.robust.high
    assert robust.clean.value > 0.9
    assert not robust.diagnostics


def test_weights_are_cached_by_content(digits, monkeypatch):
    calls, train = [], ERM.train
    monkeypatch.setattr(ERM, "train", lambda *given: calls.append(train(*given)))
    options = {"name": "erm", "epochs": 1, "weight_decay": 0.123}
    first, again = trained(options, digits), trained(options, digits)
    assert len(calls) == 1
    assert first.head.weight.equal(again.head.weight)
    trained(options, digits, seed=1)
    trained({**options, "optimiser": "sgd"}, digits)
    trained(options, replace(digits, train=digits.train.split(1296, 0)[0]))
    assert len(calls) == 4


def test_augmenting_moves_or_mirrors_each_image_whole():
    images = torch.zeros(200, 3, 16, 16)
    images[:, :, 5, 4] = torch.tensor([1.0, 2.0, 3.0])
    moved = _shifted_and_mirrored(images)
    assert moved.sum((2, 3)).equal(images.sum((2, 3)))
    _, rows, columns = moved[:, 0].nonzero().T
    assert set(rows.tolist()) == set(range(3, 8))
    assert set(columns.tolist()) == {*range(2, 7), *range(9, 14)}
