"""The guarded trainer's recoveries, from failures that are brought about on purpose."""

import copy

import pytest
import torch

import selfhealing as sh
from selfhealing.plugins.trainers.guarded import GuardedTraining
from selfhealing.plugins.trainers.loop import TrainingLoop


def accuracies(model, digits):
    result = sh.evaluate(model, digits.test.take(slice(200)), eps=0.1, attacks=["pgd"])
    return result.clean.value, result.robust.value


@pytest.mark.parametrize("value", [0.0, torch.nan])
@pytest.mark.parametrize("last", [False, True], ids=["midway", "at the last step"])
def test_it_recovers_from_wrecked_weights(value, last, mlp, digits, monkeypatch):
    model = copy.deepcopy(mlp)

    def watched(self, run=TrainingLoop.run):
        def wreck(*_):
            if self.taken == (self.steps - 1 if last else self.steps // 2):
                for weight in model.parameters():
                    weight.data.fill_(value)

        self.optimiser.register_step_post_hook(wreck)
        run(self)

    monkeypatch.setattr(TrainingLoop, "run", watched)
    report = GuardedTraining(eps=0.1, epochs=8).train(model, digits)
    assert report["recoveries"] == (not last)
    clean, robust = accuracies(model, digits)
    assert clean > 0.9
    assert robust > accuracies(mlp, digits)[1] + 0.1


class Outwitted(GuardedTraining):
    """Its single step gains nothing, as on a model that has overfitted to that step."""

    def step_length(self):
        return 0.0 if self.steps == 1 else super().step_length()


@pytest.mark.slow
def test_it_lengthens_an_attack_that_a_longer_one_beats(mlp, digits):
    models = copy.deepcopy(mlp), copy.deepcopy(mlp)
    assert GuardedTraining(eps=0.1, epochs=8).train(models[0], digits)["attack_steps"] == 1
    assert Outwitted(eps=0.1, epochs=8).train(models[1], digits)["attack_steps"] == 2
    assert accuracies(models[1], digits)[1] > accuracies(models[0], digits)[1] - 0.05


def test_it_says_so_when_nothing_beats_the_start(mlp, digits):
    model = copy.deepcopy(mlp)
    with pytest.warns(UserWarning, match="never did better than its start"):
        GuardedTraining(eps=0.01, epochs=1, learning_rate=1e4).train(model, digits)
    torch.testing.assert_close(model.state_dict(), mlp.state_dict(), rtol=0, atol=0)
