"""Tree ensembles, solved exactly, against every combination of their thresholds."""

from itertools import product

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn import ensemble, tree
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import selfhealing as sh
from selfhealing.harness.evaluation.trees import exact

SMALL = {"n_estimators": 6, "max_depth": 3, "random_state": 0}
ALONE = {**SMALL, "n_jobs": 1}
LIGHT = {**ALONE, "verbose": -1, "min_child_samples": 3}
CLASSIFIERS = {
    "tree": lambda: tree.DecisionTreeClassifier(max_depth=4, random_state=0),
    "forest with ties": lambda: ensemble.RandomForestClassifier(4, random_state=0),
    "extra trees": lambda: ensemble.ExtraTreesClassifier(**SMALL),
    "boosting": lambda: ensemble.GradientBoostingClassifier(**SMALL),
    "adaboost": lambda: ensemble.AdaBoostClassifier(n_estimators=8, random_state=0),
    "bagging": lambda: ensemble.BaggingClassifier(n_estimators=3, max_features=2, random_state=0),
    "histogram": lambda: ensemble.HistGradientBoostingClassifier(max_iter=5, max_depth=3),
    "xgboost": lambda: xgboost.XGBClassifier(**ALONE),
    "lightgbm": lambda: lightgbm.LGBMClassifier(**LIGHT),
}
REGRESSORS = {
    "forest": lambda: ensemble.RandomForestRegressor(**SMALL),
    "xgboost": lambda: xgboost.XGBRegressor(**ALONE),
    "lightgbm": lambda: lightgbm.LGBMRegressor(**LIGHT),
}


def table(classes=2, gaps=False):
    """Whole numbers, so that all thresholds are multiples of a half, or lie between two."""
    random = np.random.default_rng(0)
    x = random.integers(-4, 5, (260, 3)).astype(float)
    amounts = x[:, 0] + np.sin(x[:, 1]) * 2 + x[:, 2] / 2 + random.normal(size=260)
    x[(random.random(x.shape) < 0.15) & gaps] = np.nan
    y = pd.qcut(amounts, classes, labels=False) if classes else amounts
    return (x[:230], y[:230]), (x[230:], y[230:])


def neighbours(row, eps, steps=(0, 1e-6, -1e-6)):
    """A point on and beside each multiple of a half within reach."""
    shifts = np.add.outer(np.arange(-2, 2.1, 0.5), steps).ravel()
    return np.array([*product(*(np.unique(v + shifts.clip(-eps, eps)) for v in row))])


def assert_solved(result, expected):
    assert 0 < sum(expected) < len(expected)
    assert result.samples["robust"].tolist() == result.samples["certified"].tolist() == expected
    assert result.trusted


def cut_points(model, row, eps):
    """Extra trees cut anywhere, so their own thresholds are tried."""
    nodes = np.vstack([np.c_[t.tree_.feature, t.tree_.threshold] for t in model.estimators_])
    cuts = [np.r_[nodes[nodes[:, 0] == at, 1] + 1e-5, -9] for at in range(3)]
    return np.array(
        [*product(*(np.unique(c.clip(v - eps, v + eps)) for c, v in zip(cuts, row, strict=True)))]
    )


@pytest.mark.parametrize(("classes", "eps", "dtype"), [(2, 1.0, "float64"), (3, 0.5, "float32")])
@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_each_library_equals_brute_force_even_on_its_thresholds(kind, classes, eps, dtype):
    train, (x, y) = table(classes, gaps=kind not in ("boosting", "adaboost", "extra trees"))
    model, x = CLASSIFIERS[kind]().fit(*train), x.astype(dtype)
    near = (lambda r, e: cut_points(model, r, e)) if kind == "extra trees" else neighbours
    expected = [
        bool((model.predict(near(row, eps).astype(dtype)) == label).all())
        for row, label in zip(x, y, strict=True)
    ]
    result = sh.evaluate(model, (x, y), eps=eps, bounds=None)
    assert_solved(result, expected)
    assert (model.predict(result.adversarial.numpy()) == y).tolist() == expected
    assert (result.adversarial.isnan().numpy() == np.isnan(x)).all()


@pytest.mark.parametrize("kind", REGRESSORS)
def test_a_tree_regressor_has_its_exact_worst_error(kind):
    train, (x, y) = table(classes=0, gaps=True)
    model = REGRESSORS[kind]().fit(*train)
    worst = np.array(
        [np.abs(model.predict(neighbours(r, 1)) - a).max() for r, a in zip(x, y, strict=True)]
    )
    result = sh.evaluate(model, (x, y), eps=1, bounds=None, tolerance=2.5)
    assert_solved(result, (worst <= 2.5).tolist())
    assert result.mean_error["robust"].value == pytest.approx(worst.mean(), abs=1e-4)


def test_a_native_booster_is_solved_exactly_for_a_target():
    train, (x, y) = table(3)
    options = {"objective": "multi:softprob", "num_class": 3, "max_depth": 3, "nthread": 1}
    booster, target = xgboost.train(options, xgboost.DMatrix(*train), 5), (y + 1) % 3
    answers = [booster.inplace_predict(np.vstack([r, neighbours(r, 1)])).argmax(1) for r in x]
    expected = [
        bool(a[0] == own and aim not in a) for a, own, aim in zip(answers, y, target, strict=True)
    ]
    assert_solved(sh.evaluate(booster, (x, y), eps=1, bounds=None, target=target), expected)


def people():
    (x, y), _ = table(gaps=True)
    jobs = np.random.default_rng(1).choice(["cook", "nurse", "pilot", "tailor"], len(x))
    frame = pd.DataFrame(x, columns=["age", "hours", "debt"]).assign(job=pd.Categorical(jobs))
    return frame, np.where((y == 1) & (jobs != "pilot"), "yes", "no")


def encoded(last):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    parts = (numbers, ["age", "hours"]), (OneHotEncoder(), ["job"])
    return make_pipeline(make_column_transformer(*parts, remainder="passthrough"), last)


@pytest.mark.parametrize(
    "make",
    [
        lambda: encoded(ensemble.RandomForestClassifier(**SMALL)),
        lambda: lightgbm.LGBMClassifier(**LIGHT, min_data_per_group=2, cat_smooth=1),
        lambda: ensemble.HistGradientBoostingClassifier(max_iter=6, max_depth=3),
        lambda: xgboost.XGBClassifier(**ALONE, enable_categorical=True),
    ],
    ids=["pipeline", "lightgbm", "histogram", "xgboost"],
)
@pytest.mark.parametrize("eps", [{"age": 1, "hours": 0.5}, {"age": 1, "job": "any"}])
def test_limits_by_column_are_solved_on_a_frame_with_categories_and_gaps(make, eps):
    (frame, y), model = people(), make()
    y = (y == "yes").astype(int) if isinstance(model, xgboost.XGBClassifier) else y
    model.fit(frame, y)
    test, expected = frame[frame["job"] != "pilot"].head(20), []
    for at, row in test.iterrows():
        ages = np.unique((row["age"] + np.linspace(-1, 1, 9)).clip(-4, 4))
        hours = row["hours"] + eps.get("hours", 0) * np.linspace(-1, 1, 5)
        jobs = frame["job"].cat.categories if "job" in eps else [row["job"]]
        rows = pd.DataFrame(product(ages, hours, [row["debt"]], jobs), columns=frame.columns)
        expected.append(bool((model.predict(rows.astype(frame.dtypes)) == y[at]).all()))
    result = sh.evaluate(model, (test, y[test.index]), eps=eps, bounds={"age": (-4, 4)})
    assert_solved(result, expected)
    assert (model.predict(result.adversarial) == y[test.index]).tolist() == expected
    assert result.adversarial["debt"].equals(test["debt"])


@pytest.mark.slow
def test_the_curve_of_a_forest_agrees_with_each_budget_alone():
    train, test = table()
    model, budgets = ensemble.RandomForestClassifier(**SMALL).fit(*train), [0.2, 0.7, 1.7]
    curve = sh.evaluate(model, test, eps=0.2, bounds=None, curve=True).curve(budgets)
    assert curve == [sh.evaluate(model, test, eps=eps, bounds=None).robust for eps in budgets]
    assert curve[0].value > curve[1].value > curve[2].value


def test_a_sample_that_runs_out_of_time_is_named_and_not_certified(monkeypatch):
    train, test = table()
    model = ensemble.GradientBoostingClassifier(learning_rate=1, random_state=0).fit(*train)
    truth = sh.evaluate(model, test, eps=1, bounds=None)
    monkeypatch.setitem(exact.SECONDS, "quick", 0)
    result = sh.evaluate(model, test, eps=1, bounds=None, effort="quick")
    assert result.certified.value < truth.robust.value <= result.robust.value
    rows = result.samples.index[result.samples["undecided"]]
    assert f"rows {', '.join(map(str, rows))}." in result.verdict


def test_trees_behind_a_step_that_mixes_columns_get_no_certificate():
    train, test = table()
    model = make_pipeline(PCA(), tree.DecisionTreeClassifier(max_depth=2)).fit(*train)
    result = sh.evaluate(model, test, eps=0.5, bounds=None, effort="quick")
    assert result.certified is None
    assert "can't follow its PCA" in str(result)
