"""One reading of a model's output, in `heal`, `evaluate` and `train`."""

import copy
from collections import namedtuple

import pytest
import torch
from sklearn.metrics import average_precision_score
from torch import nn

import selfhealing as sh
from selfhealing.api.labels import IGNORED
from selfhealing.api.scores import task_loss

QUICK = {"eps": 0.1, "attacks": [{"name": "pgd", "steps": 5}]}


class Returning(nn.Module):
    def __init__(self, model, form):
        super().__init__()
        self.body, self.head, self.form = model[:-1], model[-1], form

    def forward(self, x):
        return self.form(features := self.body(x), self.head(features))


@pytest.fixture
def data(digits):
    return digits.test.take(slice(40))


def right(model, data):
    return (model(data[0]).argmax(1) == data[1]).tolist()


@pytest.mark.parametrize(
    "form",
    [
        lambda features, logits: (logits, features),
        lambda features, logits: (logits.sum(), logits.argmax(1), None, logits),
        lambda features, logits: {"features": features, "scores": logits},
        namedtuple("Output", "features logits"),
    ],
)
def test_the_scores_are_found_in_each_form_of_output(mlp, data, form):
    assert sh.evaluate(Returning(mlp, form), data, eps=0).samples["clean"].tolist() == right(
        mlp, data
    )


@pytest.mark.parametrize(
    "call", [lambda m, d: sh.evaluate(m, d, eps=0), sh.heal, lambda m, d: sh.train(m, d, epochs=1)]
)
def test_features_before_logits_are_refused_until_named(mlp, digits, call):
    model, data = Returning(copy.deepcopy(mlp), lambda *both: both), digits.train.take(slice(300))
    with pytest.raises(sh.InputError, match=r"sh.pretrained\(model, scores=1\)"):
        call(model, data)
    call(named := sh.pretrained(model, scores=1), data)
    assert sh.evaluate(named, data, eps=0).clean.value > 0.8


class Logistic(nn.Module):
    def forward(self, z):
        return 1 / (1 + (-z).exp())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("head", [nn.Sigmoid(), Logistic()])
def test_a_single_probability_is_read_as_one(head, scripted):
    x, linear = torch.rand(60, 5), nn.Linear(5, 1)
    linear.load_state_dict({"weight": torch.eye(1, 5) * 4, "bias": torch.tensor([-2.0])})
    model = nn.Sequential(linear, head)
    result = sh.evaluate(
        torch.jit.script(model) if scripted else model, (x, x[:, 0] > 0.5), eps=0.1
    )
    assert result.clean.value == 1
    assert result.samples["robust"].tolist() == ((x[:, 0] - 0.5).abs() > 0.1).tolist()


def test_a_logit_behind_a_hidden_sigmoid_stays_a_logit():
    model = nn.Sequential(nn.Linear(1, 3), nn.Sigmoid(), nn.Linear(3, 1))
    with torch.no_grad():
        model[0].weight.fill_(1), model[0].bias.zero_()
        model[2].weight.fill_(1), model[2].bias.fill_(-1.5)
    x = torch.linspace(0.05, 0.5, 8)[:, None]  # the logits are all between 0 and 0.5
    assert sh.evaluate(model, (x, torch.ones(8)), eps=0).clean.value == 1


def test_a_module_gets_mean_and_std_and_keeps_its_names(mlp, data):
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 10))
    model, x = sh.pretrained(network, mean=0.3, std=[0.5]), data[0]
    torch.testing.assert_close(model(x), network((x - 0.3) / 0.5))
    assert model.state_dict().keys() == network.state_dict().keys()
    healed = sh.heal(model, data, sites=["input", "2"], embedding={"name": "pca", "rank": 4})
    assert [site.name for site in healed.sites] == ["input", "2"]
    normalised = sh.pretrained(nn.BatchNorm1d(2), mean=1, std=2).double().eval()
    assert normalised(torch.ones(1, 2).double()).tolist() == [[0, 0]]


@pytest.mark.parametrize("shapes", [None, [{0: torch.export.Dim("batch")}]])
def test_an_exported_module_runs(mlp, data, shapes):
    exported = torch.export.export(mlp, (data[0][:3],), dynamic_shapes=shapes).module()
    found, expected = (sh.evaluate(each, data, **QUICK) for each in (exported, mlp))
    assert (found.clean, found.robust) == (expected.clean, expected.robust)
    healed = sh.heal(exported, data, embedding={"name": "pca", "rank": 20})
    assert healed(data[0]).shape == (40, 10)


def test_accuracy_near_chance_lists_the_usual_causes(mlp, data):
    assert not sh.evaluate(mlp, data, eps=0).diagnostics
    (finding,) = sh.evaluate(mlp, (data[0], (data[1] + 1) % 10), eps=0).diagnostics
    assert (finding.code, "`mean` and `std`" in finding.message) == ("near-chance", True)


def test_ignored_labels_count_in_neither_precision_nor_loss():
    x, labels = torch.rand(50, 3), torch.randint(2, (50, 3))
    labels[x > 0.8] = IGNORED
    known = labels != IGNORED
    expected = [average_precision_score(labels[k, n], x[k, n]) for n, k in enumerate(known.T)]
    found = sh.evaluate(nn.Identity(), (x, labels), eps=0).clean.value
    assert found == pytest.approx(sum(expected) / 3)
    losses = nn.functional.binary_cross_entropy_with_logits(x[known], labels[known].float())
    assert float(task_loss(x, labels)) == pytest.approx(float(losses * known.sum() / 50))


@pytest.mark.parametrize(
    ("head", "options"),
    [
        ((nn.Linear(5, 1), nn.Sigmoid()), {}),
        ((nn.Linear(5, 2), nn.Softmax(1)), {}),
        ((nn.Linear(5, 1), nn.Sigmoid()), {"loss": lambda p, y: -(p[:, 0] - 1 + y).abs().log()}),
    ],
)
def test_train_reads_probabilities_as_evaluate_does(head, options):
    x = torch.randn(400, 5)
    y, groups, model = (x[:, 0] > 0).long(), (x[:, 1] + x[:, 0] > 0).long(), nn.Sequential(*head)
    wanted = [{"name": "demographic-parity", "level": 0.9}, lambda m, x, y: -m(x).min()]
    options = {**options, "held_out": None, "confidence": None, "learning_rate": 0.1, "epochs": 8}
    result = sh.train(model, (x, y, groups), wanted, **options)
    decided = (model(x)[:, -1] > 0.5).float()
    accuracy = (decided == y).float().mean()
    gaps = [abs(float(decided[groups == n].mean() - decided.mean())) for n in (0, 1)]
    assert max(each.train.value for each in result.requirements[:-1]) in [
        pytest.approx(gap, abs=1e-5) for gap in gaps
    ]
    assert (accuracy > 0.9, result.met, result.model) == (True, True, model)


def test_churn_reads_the_previous_models_probability():
    x, previous = torch.randn(200, 1), nn.Sigmoid()
    wanted = [{"name": "churn", "level": 0.1, "previous": previous}]
    options = {"held_out": None, "confidence": None, "learning_rate": 0.1, "epochs": 8}
    result = sh.train(nn.Linear(1, 2), (x, (x[:, 0] > 0).long()), wanted, **options)
    assert (result.met, result.accuracy["train"].value > 0.9) == (True, True)
