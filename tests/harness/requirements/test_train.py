import copy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import selfhealing as sh
from selfhealing._internal.registry.lookup import build
from selfhealing.api.requirements import Task
from selfhealing.harness.requirements.clients import Clients
from selfhealing.harness.requirements.verdicts.intervals import SumOfMeans
from selfhealing.harness.requirements.verdicts.means import Mean
from selfhealing.plugins.trainers.loop import TrainingLoop

RANDOM = np.random.default_rng(0)
GROUP = RANDOM.integers(2, size=600)
X = np.column_stack([RANDOM.normal(size=(600, 2)) + GROUP[:, None], GROUP]).astype("float32")
Y = (X[:, 0] + X[:, 1] + RANDOM.normal(size=600) > 1).astype(int)
NAMES = np.array(["north", "south"])[GROUP]
PARITY = {"name": "rate-disparity", "level": 0.05}


def norm(model, x, y):
    return sum(each.square().sum() for each in model.parameters())


def network():
    torch.manual_seed(1)
    return nn.Sequential(
        nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 2)
    )


def test_the_reported_rates_are_the_models_own():
    model, state = network(), torch.get_rng_state()
    model[3].eval()
    parts = [(X[rows], Y[rows], NAMES[rows]) for rows in (slice(400), slice(400, None))]
    result = sh.train(model, parts[0], [PARITY], held_out=parts[1], confidence=None)
    assert torch.equal(torch.get_rng_state(), state)
    assert [model.training, model[3].training] == [True, False]
    standing = result["rate of south, above"]
    for (x, _, names), reported in zip(parts, (standing.train, standing.held_out), strict=True):
        said = model.eval()(torch.tensor(x)).argmax(1).numpy()
        assert reported.value == pytest.approx(said[names == "south"].mean() - said.mean())
        assert reported.low < reported.value < reported.high
    assert result.met
    assert standing.train.value <= 0.05
    assert result.accuracy["train"].value > 0.7
    assert "Every requirement is met" in repr(result)


def test_the_best_feasible_epoch_is_returned_and_not_the_last():
    wanted = [{"function": norm, "level": 0.5}]
    model = nn.Linear(3, 1)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    options = {
        "dual_rate": 0,
        "overtime": 0,
        "epochs": 10,
        "learning_rate": 0.02,
        "confidence": None,
    }
    result = sh.train(model, (X, Y), wanted, **options)
    feasible = result.history[result.history["slack"] <= 0]
    assert result.epoch == feasible.loc[feasible["loss"].idxmin(), "epoch"] < 10
    assert result.met
    assert norm(model, None, None) <= 0.5


def test_an_impossible_requirement_is_called_so():
    result = sh.train(nn.Linear(3, 2), (X, Y), [{"function": norm, "level": -1}], epochs=8)
    assert result["norm"].status == "looks infeasible"
    assert result.verdict.startswith("Looks infeasible: norm")


def test_a_requirement_that_fails_only_on_held_out_data_is_named():
    wanted = [{"function": lambda m, x, y: x[:, 0] + 0 * m(x)[:, 0], "level": 1, "title": "mean"}]
    result = sh.train(
        nn.Linear(3, 2), (X, Y), wanted, held_out=(X + 5, Y), epochs=1, confidence=None
    )
    assert result.met
    assert "Not met on held-out data, beyond the interval: mean" in result.verdict


@pytest.mark.parametrize("options", [{"trainer": "penalty", "weight": 0}, {"dual_rate": 0}])
@pytest.mark.parametrize("per_sample", [False, True])
def test_a_weight_of_zero_leaves_losses_and_gradients_finite(options, per_sample):
    def kinked(model, x, y):  # its gradient is infinite, and 0·∞ is NaN
        score = model(x)[:, 0]
        return (score - score.detach()).sqrt()

    wanted = [{"function": kinked, "level": 1, "per_sample": per_sample}]
    result = sh.train(network(), (X, Y), wanted, epochs=2, **options)
    assert result["kinked"].multiplier == 0
    assert all(each.isfinite().all() for each in result.model.parameters())
    assert result.loss["train"].value < 0.6


def test_an_infinite_gradient_under_a_positive_multiplier_is_named():
    def distance(model, x, y):  # 0, with an infinite gradient, for most samples
        score = model(x)[:, 0]
        return (score.square() * (x[:, 0] > 1)).sqrt()

    wanted = [{"function": distance, "level": 0.1, "per_sample": True}]
    with pytest.raises(sh.InputError, match="gradient of distance"):
        sh.train(nn.Linear(3, 2), (X, Y), wanted, epochs=2)


class Interrupted(Exception):
    pass


@pytest.fixture
def killed(monkeypatch):
    """Trains until the first checkpoint is written."""
    save = TrainingLoop._save

    def stop(loop, checkpoint):
        save(loop, checkpoint)
        raise Interrupted

    def train(*arguments, **options):
        with monkeypatch.context() as patch, pytest.raises(Interrupted):
            patch.setattr(TrainingLoop, "_save", stop)
            sh.train(*arguments, **options)

    return train


@pytest.mark.parametrize("optimiser", ["adam", "lbfgs"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, optimiser, killed):
    wanted = [PARITY, {"name": "counterfactual", "column": [2], "level": 0.05}]
    options = {"epochs": 4, "overtime": 0, "optimiser": optimiser, "batch_size": 200}
    if optimiser == "lbfgs":
        options |= {"optimiser_options": {"max_iter": 2}, "learning_rate": 0.1}
    whole = sh.train(network(), (X, Y, NAMES), wanted, **options)
    killed(network(), (X, Y, NAMES), wanted, checkpoint=tmp_path, **options)
    fresh = network()
    nn.init.zeros_(fresh[0].weight)
    resumed = sh.train(fresh, (X, Y, NAMES), wanted, checkpoint=tmp_path, **options)
    torch.testing.assert_close(fresh.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    pd.testing.assert_frame_equal(resumed.history, whole.history)
    assert not list(tmp_path.iterdir())


class Negated(nn.Linear):
    def forward(self, inputs):
        return -super().forward(inputs)


@pytest.mark.parametrize(
    ("kind", "x", "function"),
    [(Negated, X, norm), (nn.Linear, X + 1, norm), (nn.Linear, X, lambda m, x, y: m(x)[:, 0])],
)
def test_other_work_is_trained_afresh(tmp_path, killed, kind, x, function):
    options, model = {"epochs": 2, "overtime": 0}, kind(3, 2)
    killed(nn.Linear(3, 2), (X, Y), [norm], checkpoint=tmp_path, **options)
    plain = sh.train(copy.deepcopy(model), (x, Y), [function], **options).model
    sh.train(model, (x, Y), [function], checkpoint=tmp_path, **options)
    assert model.weight.equal(plain.weight)


def test_every_form_of_data_gives_the_same_model():
    tensors = [torch.tensor(each) for each in (X, Y, GROUP)]
    forms = [
        (X, Y, GROUP),
        tensors,
        TensorDataset(*tensors),
        DataLoader(TensorDataset(*tensors), batch_size=7),
        (pd.DataFrame(X), pd.Series(Y), pd.Series(NAMES)),
    ]
    losses = [
        sh.train(network(), form, [PARITY], epochs=1, overtime=0).loss["train"].value
        for form in forms
    ]
    assert losses == pytest.approx([losses[0]] * len(forms))


def test_an_optimiser_instance_keeps_its_rate():
    model = network()
    optimiser = torch.optim.RMSprop(model.parameters(), lr=0.01)
    result = sh.train(model, (X, Y), [], optimiser=optimiser, epochs=2)
    assert optimiser.param_groups[0]["lr"] == 0.01
    assert len(optimiser.state) == len(list(model.parameters()))
    assert result.accuracy["held_out"].n == 120


def test_a_federated_round_of_one_local_step_is_a_pooled_step():
    first = nn.Linear(3, 2)
    options = {
        "trainer": "penalty",
        "weight": 0,
        "optimiser": "sgd",
        "batch_size": 600,
        "epochs": 3,
    }
    wanted = [{"name": "loss-disparity", "level": 0}]
    pooled, federated = (
        sh.train(copy.deepcopy(first), (X, Y, NAMES), wanted, local_steps=steps, **options).model
        for steps in (None, 1)
    )
    assert not torch.allclose(pooled.weight, first.weight)
    torch.testing.assert_close(federated.weight, pooled.weight)


def test_clients_are_of_one_size_and_differ_in_their_classes(digits):
    task = Clients(count=4, rare=("8",), keep=0.2).divided(Task.of(digits), seed=0)
    counts = pd.crosstab(task.train.groups.numpy(), task.train.labels.numpy())
    assert counts.sum(axis=1).max() < 1.3 * counts.sum(axis=1).min()
    assert counts[8].sum() < 0.35 * counts[0].sum()
    assert (counts.max() / counts.sum()).mean() > 0.5


def test_the_interval_of_a_disparity_covers():
    random, truth, covered = np.random.default_rng(0), 0.8 * (0.5 - 0.3), []
    for _ in range(300):
        own, others = (
            torch.tensor(random.random(n) < p).double() for n, p in ((20, 0.5), (80, 0.3))
        )
        found = SumOfMeans.of_contrast(Mean.of(own), Mean.of(others), -1).interval()
        covered.append(found.low <= -truth <= found.high)
    assert 0.91 < np.mean(covered) < 0.99


@pytest.mark.parametrize(
    ("data", "wanted", "options", "message"),
    [
        ((X, Y), [PARITY], {}, "needs two or more groups"),
        ((X, Y, [None, *NAMES[1:]]), [PARITY], {}, "empty in 1 rows, first in 0"),
        ((X, Y, NAMES[1:]), [PARITY], {}, "600 inputs but 599 groups"),
        ((X, Y, NAMES), [{**PARITY, "groups": ["nort"]}], {}, "did you mean 'north'"),
        ((X, Y, NAMES), [PARITY], {"held_out": (X, Y)}, "groups with both"),
        ((X, Y), ["rate-disparty"], {}, "did you mean 'rate-disparity'"),
        ((X, Y), [norm], {"epoch": 3}, "did you mean 'epochs'"),
        ((X, Y), [norm], {"optimiser": "adamm"}, "did you mean 'adam'"),
        ((X, Y), [norm], {"trainer": "pgd-at"}, "eps: this key is required"),
        ((X, Y), [norm], {"held_out": 1.5}, "a share from 0"),
        ((X, Y), [norm], {"local_steps": 2}, "needs clients"),
        ((X, Y), [norm], {"checkpoint": __file__}, "takes a folder"),
        ((X, Y), [norm], {"trainer": {"name": "penalty", "epochs": 2}, "epochs": 3}, "given twice"),
        ((X, Y), [norm], {"trainer": {"name": "penalty", "requirements": [PARITY]}}, "given twice"),
        ((X, Y), [norm], {"exceptions": 0.2}, "needs a per-sample requirement"),
        ((X, Y), [norm], {"within": NAMES}, "needs a requirement that compares groups"),
        ((X, Y), [norm], {"ids": GROUP, "held_out": None}, "say how to divide"),
        ((X, Y), [norm], {"held_out": (X, Y)}, "every held-out row is a copy"),
        ((pd.DataFrame(X), pd.Series(Y)[::-1]), [norm], {}, "differ in order"),
        ((X, Y + 1), [norm], {}, "labels run from 1 to 2"),
        ((X[:, :2], Y), [norm], {}, "fails on inputs of shape"),
        ((X, Y), [lambda model: 0], {}, r"must take \(model, x, y\)"),
        ((X, Y), [lambda m, x, y: 0.0], {}, "must return a tensor"),
        ((X, Y), [lambda m, x, y: m(x)], {}, "a value for each sample"),
        ((X, Y), [lambda m, x, y: m(x).argmax(1).float()], {}, "has no gradient"),
        ((X, Y), [lambda m, x, y: m(x)[:, 0] * torch.nan], {}, "gave NaN"),
        ((X, Y), [{"name": "counterfactual", "column": [0], "level": 1}], {}, "of categories"),
        ((X, Y), [{"name": "dale", "eps": 0.1, "level": 1}], {"bounds": (0, 1)}, "outside the"),
    ],
)
def test_wrong_input_is_refused_in_one_line(data, wanted, options, message):
    with pytest.raises(sh.InputError, match=message) as refused:
        sh.train(nn.Linear(3, 2), data, wanted, **options)
    assert "\n" not in str(refused.value)


def test_compas_meets_its_disparity(real_data):
    real_data("compas")
    table = build("dataset", {"name": "compas", "group": "race"}).table()
    wanted = [{**PARITY, "groups": table.groups[:4]}]
    result = sh.train(nn.Linear(len(table.columns), 1), table, wanted, confidence=None)
    assert result.met
    assert not any(each.fails_held_out for each in result.requirements)
    assert result.accuracy["train"].value > 0.59
