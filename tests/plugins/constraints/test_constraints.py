import numpy as np
import pytest
import torch
from scipy import ndimage, special, stats
from sklearn.datasets import make_moons
from torch import nn

import selfhealing as sh
from selfhealing._internal.registry.lookup import build
from selfhealing.api.data import Samples
from selfhealing.api.measurement import measured
from selfhealing.api.requirements import Part, Task
from selfhealing.plugins.constraints.adversarial import DALE
from selfhealing.plugins.constraints.invariance import metropolis_hastings
from selfhealing.plugins.constraints.transformations import Transformed


def reading(spec, model, x, y, groups=None):
    task = Task(Part(Samples.of(x, y), groups), classes=("no", "yes"), groups=("a", "b", "c"))
    requirement = build("constraint", {"level": 0, **spec}).requirement(task)
    return measured(model, task, task.train, [requirement]).readings[0]


@pytest.fixture
def case():
    x = torch.randn(90, 4)
    return nn.Linear(4, 2).requires_grad_(False), x, (x[:, 0] > 0).long(), torch.arange(90) % 3


def test_equal_odds_compares_within_each_label(case):
    model, x, y, groups = case
    found = reading({"name": "rate-disparity", "criterion": "odds", "side": "above"}, *case)
    said = model(x).argmax(1).double()
    gaps = [
        said[(groups == g) & (y == c)].mean() - said[y == c].mean()
        for g in range(3)
        for c in (1, 0)
    ]
    assert found.values.tolist() == pytest.approx(np.array(gaps))
    assert found.requirement.names[1] == "false positive rate of a, above"


def test_loss_disparity_is_a_groups_loss_less_everyones(case):
    model, x, y, groups = case
    losses = nn.functional.cross_entropy(model(x), y, reduction="none")
    gaps = [losses[groups == g].mean() - losses.mean() for g in range(3)]
    assert reading({"name": "loss-disparity"}, *case).values.tolist() == pytest.approx(
        np.array(gaps), abs=1e-6
    )


def test_counterfactual_takes_the_worst_other_category(case):
    model, x, y, groups = case
    x[:, 1:] = torch.eye(3)[groups]
    others = [torch.cat([x[:, :1], each.expand(90, 3)], 1) for each in torch.eye(3)]
    own = model(x).softmax(1)
    expected = np.max([stats.entropy(own, model(each).softmax(1), axis=1) for each in others], 0)
    found = reading({"name": "counterfactual", "column": [1, 2, 3]}, model, x, y)
    assert found.samples[:, 0].numpy() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", ["adversarial-loss", "dale"])
@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2)])
def test_the_adversarial_loss_of_a_linear_model_is_found(case, name, norm, dual):
    model, x, y, _ = case
    lead = (model(x) @ torch.tensor([-1.0, 1.0])) * (2 * y - 1)
    worst = lead - 0.5 * (model.weight[1] - model.weight[0]).norm(dual)
    found = reading({"name": name, "norm": norm, "eps": 0.5, "steps": 20}, model, x, y)
    exact = nn.functional.softplus(-worst).mean().item()
    assert exact - 0.02 < found.values.item() <= exact + 1e-6


def test_only_the_gradient_drift_samples_in_proportion_to_the_loss():
    start = torch.full((4000, 1), 0.5)
    chain = {"eps": 0.5, "level": 1, "temperature": 1, "steps": 400, "step_size": 0.1}
    means = {
        drift: DALE(**chain, drift=drift).perturbed(start, None, lambda x: (5 * x).exp()).mean()
        for drift in ("gradient", "sign")
    }
    target = 1 / (1 - np.exp(-5)) - 1 / 5
    assert means["gradient"].item() == pytest.approx(target, abs=0.04)
    assert means["sign"] < target - 0.1


def test_metropolis_hastings_samples_in_proportion_to_the_density():
    drawn = metropolis_hastings(lambda: torch.rand(5000), lambda x: x**2, steps=30)
    assert stats.kstest(drawn, stats.beta(3, 1).cdf).pvalue > 0.01


@pytest.mark.parametrize(
    ("by", "amounts", "expected"),
    [
        ("rotation", [90, 0], np.rot90),
        ("translation", [0.25, -0.125], lambda image: ndimage.shift(image, (-1, 2), order=0)),
        ("scale", [np.log(2), 0], lambda x: ndimage.affine_transform(x, [0.5, 0.5], 1.75, order=1)),
        ("flip", [1, 0], np.fliplr),
        ("brightness", [0.1, 0], lambda image: image + 0.1),
    ],
)
def test_transformations_match_scipys(by, amounts, expected):
    image = torch.rand(1, 1, 8, 8)
    found = Transformed(by=by).at(image, torch.tensor([amounts]).float(), (0, 1))
    assert found[0, 0].numpy() == pytest.approx(expected(image[0, 0].numpy()), abs=1e-5)


@pytest.mark.parametrize("planted", ["rotation", "translation"])
def test_the_planted_invariance_has_the_smallest_multiplier(digits, planted):
    x, y = digits.train.take()
    x = Transformed(by=planted).apply(x, (0, 1))
    wanted = {"name": "invariance", "transformations": ["rotation", "translation"], "level": 0.5}
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    options = {"trainer": "resilient", "cost": 0.2, "epochs": 12, "learning_rate": 0.02}
    result = sh.train(model, (x, y), [wanted], **options)
    assert min(result.requirements, key=lambda each: each.multiplier).name.endswith(planted)


def test_smoothness_is_the_steepest_slope_to_a_neighbour(case):
    model, x, y, _ = case
    outputs = torch.tensor(special.softmax(model(x).numpy(), 1))
    distances, near = torch.cdist(x.double(), x.double()).topk(4, largest=False)
    expected = ((outputs[near[:, 1:]] - outputs[:, None]).norm(dim=2) / distances[:, 1:]).amax(1)
    spec = {"name": "smoothness", "neighbours": 3}
    found = reading(spec, model, x.repeat(2, 1), y.repeat(2))  # copies are no neighbours
    assert found.samples[:90, 0].tolist() == pytest.approx(expected.tolist(), abs=1e-5)


def test_smoothness_spreads_a_few_labels_along_two_moons():
    x, y = make_moons(300, noise=0.04, random_state=0)
    known = [np.flatnonzero(y == c)[x[y == c, 0].argsort()[[30, 75, 120]]] for c in (0, 1)]
    known = np.concatenate(known)

    def accuracy(requirements):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
        )
        options = {
            "unlabelled": x,
            "held_out": (x, y),
            "epochs": 120,
            "batch_size": 306,
            "overtime": 0,
        }
        return (
            sh.train(model, (x[known], y[known]), requirements, **options)
            .accuracy["held_out"]
            .value
        )

    assert accuracy([{"name": "smoothness", "level": 0.5}]) > accuracy([]) + 0.05


def test_churn_reaches_a_level_near_zero_where_the_previous_model_can_be_copied():
    random = np.random.default_rng(0)
    x = random.normal(size=(600, 6)) + 2 * (random.random((600, 1)) < 0.3)
    y, previous = x[:, 0] + random.normal(size=600) > 0.5, x[:, :3].sum(1) > 0.5
    model = sh.ConstrainedClassifier([{"name": "churn", "level": 0.01}], confidence=None)
    assert (model.fit(x, y, previous=previous).predict(x) != previous).mean() <= 0.01
