"""What a verdict says of its cost, and how often it is met where there is room."""

from threading import Lock

import numpy as np
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from torch import nn

import selfhealing as sh
from benchmarks import requirements_power
from benchmarks.requirements_guarantee import TWO


def parity(level):
    return [{"name": "demographic-parity", "level": level}]


def test_the_verdict_sets_the_model_beside_the_plain_and_the_constant_one(tmp_path):
    plain, (x, y, groups) = LogisticRegression().fit(*TWO.draw(1000, 1)[:2]), TWO.draw(1000, 0)
    options = {"estimator": FrozenEstimator(plain), "confidence": None, "epochs": 5}
    model = sh.ConstrainedClassifier(parity(0.05), **options).fit(x, y, sensitive_features=groups)
    result, constant = model.result_, DummyClassifier().fit(x, y).score(x, y)
    figures = {"plain": plain.score(x, y), "constant": constant}
    assert {name: each.value for name, each in result.baselines.items()} == pytest.approx(figures)
    for figure in (model.score(x, y), *figures.values()):
        assert f"{figure:.1%}" in result.verdict
    assert not result.nearly_constant
    model.save(tmp_path / "saved")
    assert sh.load_models(tmp_path / "saved", plain).result_.baselines == result.baselines


def test_a_model_that_meets_its_level_by_giving_one_answer_is_named():
    x, y, _ = TWO.draw(3000, 0)
    with pytest.warns(UserWarning, match="nearly constant: it answers '1' for"):
        model = sh.ConstrainedClassifier([{"name": "recall", "level": 0.95}]).fit(x[:, 3:], y)
    assert (model.result_.met, model.result_.nearly_constant) == (True, True)
    assert "nearly constant" in sh.audit(y, model.predict(x[:, 3:]), y, parity(0.1)).verdict


def test_train_has_a_plain_model_unless_the_model_cannot_be_copied():
    model = nn.Linear(5, 2)
    assert "plain" in sh.train(model, TWO.draw(400, 0), parity(0.2), epochs=2).baselines
    model.lock = Lock()
    assert [*sh.train(model, TWO.draw(400, 0), parity(0.2), epochs=2).baselines] == ["constant"]


def test_a_regressor_that_is_flattened_is_named():
    random = np.random.default_rng(0)
    groups = random.random(2000) < 0.5
    x = (4 * groups + random.normal(size=2000))[:, None]
    model = sh.ConstrainedRegressor([{"name": "mean-disparity", "level": 0.2}], confidence=None)
    with pytest.warns(UserWarning, match="nearly constant"):
        result = model.fit(x, x[:, 0], sensitive_features=groups).result_
    assert result.baselines["constant"].value == pytest.approx(x.var())
    assert result.baselines["plain"].value < 0.01 * x.var()


def test_parity_on_compas_by_selecting_few_is_named(real_data):
    real_data("compas")
    rows, labels = requirements_power.population("COMPAS")
    plain = LogisticRegression()
    numbers = rows[["age", "priors_count", "juv_fel_count", "group"]]
    model = sh.ConstrainedClassifier(parity(0.03), groups="group", estimator=plain)
    with pytest.warns(UserWarning, match="nearly constant"):
        model.fit(numbers, labels)
    assert model.predict(numbers).mean() < 0.15
    assert model.result_.baselines["plain"].value > model.result_.accuracy["held_out"].value + 0.05


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["network", "torch"])
def test_a_requirement_with_room_to_spare_is_mostly_met(kind):
    case = "Gaussian", 2000, "demographic-parity", 0.06, kind
    met, false, _ = np.array([requirements_power.trial(*case, seed) for seed in range(10)]).sum(0)
    assert met >= 8
    assert false <= 1


def test_a_network_that_overfits_its_recall_is_moved_far_enough():
    random = np.random.default_rng(0)
    x = random.normal(size=(6000, 30))
    y = x[:, 0] + random.normal(size=6000) > 0.7
    model = sh.ConstrainedClassifier([{"name": "recall", "level": 0.8}], hidden=(32,))
    assert model.fit(x[:2000], y[:2000]).result_.met
    assert 0.8 < model.predict(x[2000:][y[2000:]]).mean() < 0.95
