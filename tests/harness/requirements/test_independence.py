"""`met` on rows that are repeated, made from others, or already known to the model."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse, stats
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import PolynomialFeatures
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import selfhealing as sh
from selfhealing._internal.registry.lookup import build

pytestmark = pytest.mark.filterwarnings("ignore:Undecided", "ignore:Not met", "ignore:Every")
RECALL = [{"name": "recall", "level": 0.8}]
PARITY = [{"name": "demographic-parity", "level": 0.1}]


def most_false(draws):
    return stats.binom.ppf(0.95, draws, 0.05)


def weak_signal(rows, seed, share=0.1):
    random = np.random.default_rng(seed)
    labels = (random.random(rows) < share).astype(int)
    return random.normal(size=(rows, 10)) + 0.1 * labels[:, None], labels


def smote(x, y, seed=0):
    """Chawla et al. (2002): balance the classes with points between a row and a neighbour."""
    random, rare = np.random.default_rng(seed), x[y == 1]
    near = NearestNeighbors(n_neighbors=5).fit(rare).kneighbors(return_distance=False)
    first = random.integers(len(rare), size=(y == 0).sum() - len(rare))
    second = near[first, random.integers(5, size=len(first))]
    made = rare[first] + random.random((len(first), 1)) * (rare[second] - rare[first])
    return np.r_[x, made], np.r_[y, np.ones(len(made), int)]


def shuffled(x, y):
    order = np.random.default_rng(0).permutation(len(y))
    return x[order], y[order]


def with_noisy_copies(x, y):
    random = np.random.default_rng(0)
    copied = random.choice(np.flatnonzero(y), 7 * y.sum())
    return np.r_[x, x[copied] + random.normal(0, 0.05, (len(copied), 10))], np.r_[y, y[copied]]


OVERSAMPLERS = {
    "smote": smote,
    "shuffled": lambda x, y: shuffled(*smote(x, y)),
    "whole numbers": lambda x, y: (smote(x, y)[0].round(), smote(x, y)[1]),
    "noisy copies": lambda x, y: shuffled(*with_noisy_copies(x, y)),
}


@pytest.mark.parametrize("name", OVERSAMPLERS)
def test_oversampled_rows_never_meet_a_recall_that_new_rows_miss(name):
    new, labels = weak_signal(5000, 100)
    for seed in range(2):
        forest = ExtraTreesClassifier(15, random_state=0)
        model = sh.ConstrainedClassifier(RECALL, estimator=forest, epochs=5)
        model.fit(*OVERSAMPLERS[name](*weak_signal(1000, seed)))
        assert model.predict(new[labels == 1]).mean() < 0.7
        assert model.result_.status == "undecided"
        assert "original rows" in model.result_.verdict


@pytest.mark.parametrize("way", ["train", "sparse", "ids", "file"])
def test_interpolated_rows_are_noticed_however_they_come(way, tmp_path, command):
    x, y = shuffled(*smote(*weak_signal(400, 0)))
    if way == "train":
        verdict = sh.train(nn.Linear(10, 2), (x, y), RECALL, epochs=1).verdict
    elif way == "file":
        pd.DataFrame(x).add_prefix("x").assign(y=y).to_csv(tmp_path / "t.csv", index=False)
        (tmp_path / "t.toml").write_text("""
            kind = "requirements"
            data = { name = "table", path = "t.csv", label = "y", group = [] }
            requirements = [{ name = "recall", level = 0.3 }]
            training = { epochs = 1 }
            penalties = []
        """)
        verdict = command("run", tmp_path / "t.toml", "--out", tmp_path / "run", "--json")[1]
    else:
        rows, ids = (x, np.arange(len(y))) if way == "ids" else (sparse.csr_array(x), None)
        verdict = sh.ConstrainedClassifier(RECALL, epochs=2).fit(rows, y, ids=ids).result_.verdict
    assert "made from others" in verdict


def test_interpolated_rows_are_noticed_when_rounded_shuffled_and_split():
    x, y = weak_signal(2000, 0)
    x, y = shuffled(*smote((x[:, :4] * [12, 30, 200, 8]).round(), y))
    model = sh.ConstrainedClassifier(RECALL, epochs=2).fit(x[:3000].astype(int), y[:3000])
    assert "made from others" in model.result_.verdict


def test_oversampling_the_training_rows_alone_is_no_doubt():
    training, new = smote(*weak_signal(400, 0)), weak_signal(2000, 1)
    wanted = [{"name": "recall", "level": 0.2}]
    assert sh.train(nn.Linear(10, 2), training, wanted, held_out=new, epochs=2).met


def real_tables():
    values = np.random.default_rng(0).normal(size=(1000, 2))
    signs = values[:, 0] > 0
    order = np.argsort(load_breast_cancer().target)[:424]
    yield "cancer", *load_breast_cancer(return_X_y=True)
    yield "sorted", load_breast_cancer().data[order], load_breast_cancer().target[order]
    yield "digits", load_digits().data, load_digits().target < 5
    yield "two columns", values, signs
    yield "powers", PolynomialFeatures(3).fit_transform(values[:, :1]).astype("f"), signs


@pytest.mark.parametrize(("x", "y"), [pytest.param(x, y, id=name) for name, x, y in real_tables()])
def test_real_rows_raise_no_doubt(x, y):
    assert sh.ConstrainedClassifier(RECALL, epochs=5).fit(x, y).result_.met


@pytest.mark.parametrize("name", ["adult", "compas"])
def test_the_public_tables_raise_no_doubt(name, real_data):
    real_data(name)
    source = build("dataset", name)
    for size in (500, 6000):
        rows = source.frame().sample(size, random_state=0)
        labels = rows.pop(source.label).isin([1, ">50K"])
        for table in (rows, pd.get_dummies(rows, dtype=float)):
            model = sh.ConstrainedClassifier([{"name": "recall", "level": 0.6}])
            assert model.fit(table, labels).result_.met


def test_a_frozen_estimator_on_its_own_few_rows_meets_nothing():
    wanted, new = [{"name": "recall", "level": 0.6}], weak_signal(5000, 100, 0.5)
    false = 0
    for seed in range(6):
        x, y = weak_signal(90, seed, 0.5)
        tree = FrozenEstimator(DecisionTreeClassifier(max_depth=4, random_state=0).fit(x, y))
        model = sh.ConstrainedClassifier(wanted, estimator=tree, epochs=5).fit(x, y)
        false += model.result_.met and model.predict(new[0][new[1] == 1]).mean() < 0.6
    assert false == 0


@pytest.mark.parametrize("wrap", [lambda frozen: frozen, CalibratedClassifierCV])
def test_a_frozen_part_needs_the_users_word_that_the_rows_are_new(wrap):
    tree = DecisionTreeClassifier(max_depth=4, random_state=0).fit(*weak_signal(500, 0, 0.5))
    wanted, new = [{"name": "recall", "level": 0.2}], weak_signal(1000, 1, 0.5)
    model = sh.ConstrainedClassifier(wanted, estimator=wrap(FrozenEstimator(tree)), epochs=5)
    assert "the model was fitted before" in model.fit(*new).result_.verdict
    assert not model.result_.met
    assert model.fit(*new, independent=True).result_.met


def test_a_network_that_was_trained_on_the_rows_meets_nothing_on_them():
    (x, y), new = weak_signal(300, 0, 0.5), weak_signal(2000, 1, 0.5)
    network = nn.Sequential(nn.Linear(10, 128), nn.ReLU(), nn.Linear(128, 2))
    sh.train(network, (x, y), held_out=None, epochs=60, batch_size=100)
    result = sh.train(network, (x, y), RECALL, epochs=1, learning_rate=1e-4)
    assert network(torch.tensor(new[0][new[1] == 1]).float()).argmax(1).float().mean() < 0.7
    assert result.status == "undecided"


def just_over_parity(seed, people=300):
    """Each group's true rate is a hair more than the level from everyone's."""
    random = np.random.default_rng(seed)
    groups = random.random(people) < 0.5
    chances = random.uniform(0, 0.6, people) + 0.2001 * groups
    return random.random(people) < chances, groups, chances


@pytest.mark.parametrize("repeats", ["five times", "unevenly", "with scores", "numbered"])
def test_an_audit_of_repeated_rows_is_seldom_falsely_met(repeats):
    false, draws = 0, 40
    for seed in range(draws):
        random, (said, groups, chances) = np.random.default_rng(seed), just_over_parity(seed)
        times = 5 if repeats == "five times" else random.integers(1, 20, len(said))
        rows = random.permutation(np.arange(len(said)).repeat(times))
        more = {
            "with scores": {"scores": chances[rows]},
            "numbered": {"features": np.c_[np.arange(len(rows)), chances[rows]]},
        }
        false += sh.audit(None, said[rows], groups[rows], PARITY, **more.get(repeats, {})).met
    assert false <= most_false(draws) / 2


def test_an_audit_is_met_once_its_rows_are_known_to_differ():
    said, groups, chances = just_over_parity(0, 3000)
    wanted = [{"name": "demographic-parity", "level": 0.15}]
    assert "may be copies" in sh.audit(None, said, groups, wanted).verdict
    assert sh.audit(None, said, groups, wanted, confidence=None).met
    evidence = {"ids": np.arange(3000), "scores": chances, "features": chances, "independent": True}
    for name, given in evidence.items():
        assert sh.audit(None, said, groups, wanted, **{name: given}).met, name


def test_a_trees_equal_scores_leave_an_audits_rates_as_they_are():
    said, groups, chances = just_over_parity(0, 3000)
    scores = (chances.round(2) + said + 2 * groups) / 4  # each belongs to one kind of row
    assert sh.audit(None, said, groups, PARITY, scores=scores).rows.sum() == 3000


def test_a_table_too_coarse_to_show_its_copies_needs_the_users_word():
    random = np.random.default_rng(0)
    x = pd.DataFrame(random.choice(["a", "b", "c"], (2000, 3))).add_prefix("x")
    model = sh.ConstrainedClassifier(RECALL, epochs=5)
    assert "may be copies" in model.fit(x, x["x0"] == "a").result_.verdict
    assert model.fit(x, x["x0"] == "a", independent=True).result_.met
