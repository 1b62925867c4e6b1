"""Methods and tasks are plugins, which the harness knows only by their contracts."""

import json
from pathlib import Path
from typing import ClassVar

import pytest
import torch
from sklearn.ensemble import RandomForestClassifier
from torch import nn

import selfhealing as sh
from selfhealing._internal.registry.lookup import build, installed
from selfhealing.api import Method, Plugin, PredictionTask
from selfhealing.api.tasks import Classes, Classifying
from selfhealing.harness.healing import heal as healing
from selfhealing.healers import Healer
from selfhealing.testing import assert_conforms, problems

PLUGIN = Path(__file__).with_name("outside_method_and_task.py")


@pytest.fixture
def outside(monkeypatch):
    for kind, entries in installed().entries.items():
        monkeypatch.setitem(installed().entries, kind, dict(entries))
    monkeypatch.setattr(installed(), "sources", {})
    installed().add_file(PLUGIN)


@pytest.fixture
def fragile():
    """Its amount is 1 + x₀. It also weighs x₁ − x₂ heavily, which is 0 on clean data."""
    model = nn.Sequential(nn.Linear(3, 1))
    model[0].weight.data, model[0].bias.data = torch.tensor([[1.0, 5, -5]]), torch.ones(1)
    x = 0.2 + 0.6 * torch.rand(800, 2)
    return model, x[:, [0, 1, 1]], 1 + x[:, 0]


class TopTwo(PredictionTask):
    def lead(self, scores, labels):
        others = scores.scatter(1, labels[:, None], -torch.inf)
        return others.topk(2, dim=1).values[:, 1] - scores.gather(1, labels[:, None])[:, 0]


@pytest.mark.usefixtures("outside")
def test_an_outside_method_and_task_heal_save_and_evaluate(fragile, tmp_path):
    model, x, y = fragile
    fitted = sh.heal(model, (x[:600], y[:600]), method="denoising", task="within-factor")
    assert fitted.summary()["method"] == "denoising"
    assert fitted.summary()["drop_bound"] <= 0.05
    sh.save(fitted, tmp_path / "controller")
    healed = sh.load(tmp_path / "controller", model)
    result = sh.evaluate(healed, (x[600:], y[600:]), eps=0.048, task="within-factor")
    # The attacker lowers the plain model's amount by 11 eps, and a third of it is too much.
    assert result.baseline.samples["robust"].tolist() == (y[600:] / 3 >= 11 * 0.048).tolist()
    assert 0.2 < result.baseline.robust.value < 0.6
    assert (result.clean.value, result.robust.value) == (1, 1)
    assert "share within the factor" in result.verdict


@pytest.mark.usefixtures("outside")
def test_an_outside_method_and_task_conform():
    assert_conforms("method", "denoising", steps=5)
    assert_conforms("task", "within-factor")


@pytest.mark.usefixtures("outside")
def test_an_experiment_names_an_outside_method_and_a_task(tmp_path, command):
    installed().entries["task"]["top-two"] = type(installed().find("task", "classes"))(
        "task", "test", sh.Ref("top-two", TopTwo)
    )
    figures = {}
    for task in ("classes", "top-two"):
        (tmp_path / "exp.toml").write_text(
            f"data = 'digits'\nmodel = 'mlp'\nsamples = 60\ntask = '{task}'\n"
            "threats = [{eps = 0.08}]\ndefences = [{method = {name = 'denoising', steps = 2}}]"
        )
        status, shown, error = command(
            "run", tmp_path / "exp.toml", "--out", tmp_path / task, "--json"
        )
        assert status == 0, error
        figures[task] = {
            row["defence"]: row["robust"]["value"] for row in json.loads(shown)["rows"]
        }
    assert figures["top-two"].keys() == {"none", "denoising"}
    assert figures["top-two"]["none"] > figures["classes"]["none"]


class TopTwoOfClasses(Classifying):
    lead = TopTwo.lead


def test_a_task_of_class_scores_is_healed_by_feedback(mlp, digits):
    healed = sh.heal(mlp, digits.train, task=TopTwoOfClasses(), trainer={"samples": 6000})
    faded = sh.evaluate(healed, digits.test, task=TopTwoOfClasses(), threat=lambda x: 0.4 + 0.2 * x)
    assert faded.robust.value > faded.baseline.robust.value + 0.1
    with pytest.raises(sh.InputError, match="subclasses Classifying"):
        type("Stricter", (Classes,), {"lead": TopTwo.lead})


@pytest.mark.parametrize("task", [TopTwo(), TopTwoOfClasses()])
def test_an_outside_task_is_evaluated_as_brute_force_has_it(task):
    model, x, eps = nn.Linear(2, 4), torch.rand(200, 2), 0.15
    model.weight.data, model.bias.data = 4 * torch.randn(4, 2), torch.zeros(4)
    model.bias.data = -model(torch.full([2], 0.5)).detach()
    y = model(x).argmax(1)
    grid = torch.cartesian_prod(*[torch.linspace(-eps, eps, 41)] * 2)
    top = model((x[:, None] + grid).clamp(0, 1)).topk(2, dim=2).indices
    survives = (top == y[:, None, None]).any(2).all(1)
    result = sh.evaluate(model, (x, y), eps=eps, task=task)
    assert result.robust.value == pytest.approx(float(survives.float().mean()), abs=0.01)
    assert result.robust.value > sh.evaluate(model, (x, y), eps=eps).robust.value + 0.1


def test_what_knows_only_classes_never_judges_an_outside_task():
    x = torch.rand(60, 2)
    y = (3 * x[:, 0]).long()
    forest = RandomForestClassifier(3, random_state=0).fit(x.numpy(), y.numpy())
    assert sh.evaluate(forest, (x.numpy(), y.numpy()), eps=0.1, task=TopTwo()).certified is None
    for options in ({"target": 0}, {"attacks": ["fmn"]}):
        with pytest.raises(sh.InputError, match="task classes"):
            sh.evaluate(nn.Linear(2, 3), (x, y), eps=0.1, task=TopTwo(), **options)


@pytest.mark.parametrize(
    ("arguments", "method"),
    [
        ({"eps": 0.05, "trainer": {"epochs": 2}}, "threat"),
        ({"smoothing": {"sigma": 0.2}, "trainer": {"epochs": 2}}, "smoothing"),
        ({"embedding": "pca"}, "subspace"),
        ({"embedding": {"name": "pca", "rank": 30}}, "subspace"),
    ],
)
def test_a_method_estimates_the_passes_that_it_then_takes(
    arguments, method, mlp, digits, monkeypatch
):
    estimates, passes = [], []

    def announce(fitting, sites):
        estimates.append(fitting.settings.method.cost(fitting, sites))

    monkeypatch.setattr(healing, "announce", announce)

    def count(_module, inputs):
        passes.append(len(inputs[0]) * (3 if torch.is_grad_enabled() else 1))

    with next(mlp.children()).register_forward_pre_hook(count):
        healed = sh.heal(mlp, digits.train, max_drop=0.3, **arguments)
    assert healed.summary()["method"] == method
    assert sum(passes) / 2 < estimates[0] < 2 * sum(passes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "subspace", "eps": 0.1}, "threat doesn't apply to the method subspace"),
        ({"method": "threat"}, "needs eps or a threat"),
        ({"method": "text-threat"}, "doesn't apply to tensors"),
        ({"method": "feedbak"}, "did you mean 'feedback'"),
        ({"task": "classes", "tolerance": 0.1}, "tolerance is for the task amounts"),
        ({"ignore_index": 3}, "ignore_index is for masks"),
        ({"task": TopTwo(), "smoothing": {"sigma": 0.1}}, "smoothing is for classifiers"),
    ],
)
def test_arguments_that_contradict_the_method_or_the_task_are_refused(
    arguments, message, mlp, digits
):
    with pytest.raises(sh.InputError, match=message):
        sh.heal(mlp, digits.train, **arguments)


def test_a_healer_with_a_step_of_fitting_is_refused_and_not_ignored():
    with pytest.raises(sh.InputError, match="Method"):
        type("Learning", (Healer,), {"learn": lambda *_: None})


class Silent(Method):
    def completed(self, given):
        return {"embedding": {"name": "pca", "rank": 5}, "controller": "greedy", **given}

    def fit(self, fitting, sites):
        return fitting.close_loop(sites, fitting.data.batches())


class Meddling(Silent):
    def fit(self, fitting, sites):
        next(fitting.model.parameters()).data += 0.1
        return super().fit(fitting, sites)


class Forgetful(Silent):
    def fit(self, fitting, sites):
        healed = super().fit(fitting, sites)
        healed.law.gains = (0.1,) * len(sites)
        return healed


class Backwards(TopTwo):
    def loss(self, scores, goal):
        return -super().loss(scores, goal)


class Lenient(TopTwo):
    def correct(self, scores, labels):
        return self.lead(scores, labels) <= 1


@pytest.mark.parametrize(
    ("kind", "plugin", "fault"),
    [
        ("method", Silent(), "what it costs"),
        ("method", Meddling(), "changes the model's weights"),
        ("method", Forgetful(), "after saving and loading"),
        ("task", Backwards(), "Raising `loss`"),
        ("task", Lenient(), "`correct` must hold"),
    ],
)
def test_the_conformance_kit_names_a_fault(kind, plugin, fault):
    assert fault in " ".join(problems(kind, plugin))


def test_the_distance_between_class_scores_is_their_divergence():
    first, second = torch.randn(2, 5, 4)
    expected = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=scores) for scores in (second, first))
    )
    torch.testing.assert_close(build("task", "classes").distance(first, second), expected)
    pixels = [scores.T[None, :, :, None] for scores in (first, second)]
    torch.testing.assert_close(build("task", "masks").distance(*pixels)[0], expected.mean())


def test_a_trainer_gets_a_regressors_amounts_whole_under_a_corruption(fragile):
    model, x, y = fragile
    seen = []

    class Watching(Plugin):
        fits_any_task: ClassVar[bool] = True

        def train(self, model, data):
            seen.extend(data.train.take()[1][:, 0].tolist())

    sh.heal(model, (x, y), threat=lambda batch: 0.9 * batch, tolerance=0.1, trainer=Watching())
    assert len(seen) > 600
    assert set(seen) <= set(y.tolist())
