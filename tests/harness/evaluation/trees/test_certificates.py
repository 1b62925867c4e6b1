"""A certificate for trees is given only where the solver's model is the estimator's own."""

from itertools import product

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp
from sklearn import ensemble, tree
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_friedman1
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Binarizer, MaxAbsScaler, OneHotEncoder, StandardScaler

import selfhealing as sh
from selfhealing._internal.models.categories import known_categories
from selfhealing.harness.evaluation.trees import exact, programs
from selfhealing.harness.tensors.modality import Tensors

BOOSTED = {"n_estimators": 6, "max_depth": 3, "n_jobs": 1}
LIGHT = {**BOOSTED, "verbose": -1, "min_child_samples": 3, "min_data_per_group": 2}


def survivors(model, variants, labels):
    return np.all([model.predict(each) == labels for each in variants], 0).tolist()


def assert_proven(result, expected):
    assert 0 < sum(expected) < len(expected)
    assert result.samples["robust"].tolist() == result.samples["certified"].tolist() == expected


def often_zero(blank=0.0):
    """The class says whether `gain` is exactly `blank`, or else is very large."""
    random = np.random.default_rng(0)
    gain = blank + random.integers(-8, 9, 300) / 4 * (random.random(300) < 0.7)
    frame = pd.DataFrame({"town": random.integers(20, size=300).astype(str), "gain": gain})
    return frame, ((gain == blank) | (gain > blank + 1)).astype(int)


def sparsely(*steps, numbers="passthrough"):
    columns = make_column_transformer((OneHotEncoder(), ["town"]), (numbers, ["gain"]))
    return make_pipeline(columns, *steps, xgboost.XGBClassifier(**BOOSTED))


def gains_within(test, eps):
    return [test.assign(gain=test["gain"] + step) for step in np.arange(-eps, eps + 0.01, 1 / 8)]


@pytest.mark.parametrize(
    ("make", "blank"),
    [
        (sparsely, 0),
        (lambda: sparsely(MaxAbsScaler(), numbers=StandardScaler(with_mean=False)), 0),
        (lambda: make_pipeline(sparsely()[0], lightgbm.LGBMClassifier(**LIGHT)), 0),
        (lambda: xgboost.XGBClassifier(**BOOSTED, missing=-1), -1),
        (lambda: lightgbm.LGBMClassifier(**LIGHT, zero_as_missing=True), 0),
    ],
    ids=["sparse", "scaled", "sparse lightgbm", "xgboost's missing", "lightgbm's zero"],
)
def test_a_value_may_reach_and_leave_the_number_that_counts_as_missing(make, blank):
    (frame, y), model = often_zero(blank), make()
    frame = frame if hasattr(model, "steps") else frame[["gain"]]
    test = frame[:40]
    model.fit(frame, y)
    result = sh.evaluate(model, (test, y[:40]), eps={"gain": 0.5})
    assert_proven(result, survivors(model, gains_within(test, 0.5), y[:40]))


def test_zero_is_reached_on_a_bound_whatever_the_rounding():
    frame, _ = often_zero()
    frame["gain"] = np.random.default_rng(0).uniform(0, 1.4, 300) * (frame["gain"] != 0)
    model = sparsely().fit(frame, y := (frame["gain"] == 0).astype(int))
    result = sh.evaluate(model, (frame, y), eps={"gain": 0.7}, bounds={"gain": (0, 2)})
    assert_proven(result, (frame["gain"] > 0.7).tolist())


def test_a_search_tries_zero_too():
    frame, y = often_zero()
    model, test = sparsely().fit(frame, y), frame[:40]
    result = sh.evaluate(model.predict_proba, (test, y[:40]), eps={"gain": 0.53}, effort="quick")
    edges = [test.assign(gain=test["gain"] + step) for step in (-0.53, 0.53)]
    expected = survivors(model, gains_within(test, 0.5) + edges, y[:40])
    assert result.samples["robust"].tolist() == expected


def test_a_sparse_matrix_whose_stored_zeros_matter_is_refused():
    frame, y = often_zero()
    matrix = sparse.csr_array(frame[["gain"]].to_numpy())
    model = xgboost.XGBClassifier(**BOOSTED).fit(matrix, y)
    assert sparse.issparse(sh.evaluate(model, (matrix, y), eps=0.1, bounds=None).adversarial)
    matrix.data[:] = 0
    with pytest.raises(sh.InputError, match="eliminate_zeros"):
        sh.evaluate(model, (matrix, y), eps=0.1, bounds=None)
    with pytest.raises(sh.InputError, match="evaluate fewer rows"):
        sh.evaluate(model, (sparse.csr_array((300, 10**6)), y), eps=0.1, bounds=None)


def by_position():
    encoder = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder())
    columns = make_column_transformer((encoder, [1]), remainder="passthrough")
    return make_pipeline(columns, tree.DecisionTreeClassifier(max_depth=3))


def passed_through():
    columns = make_column_transformer((StandardScaler(), ["age"]), remainder="passthrough")
    return make_pipeline(columns.set_output(transform="pandas"), lightgbm.LGBMClassifier(**LIGHT))


JOBS, CODES = ["cook", "nurse", "pilot", "tailor"], [0, 1, 2, 3]
HISTOGRAM = ensemble.HistGradientBoostingClassifier
NATIVE = {"enable_categorical": True, **BOOSTED}
KNOWING = {
    "lightgbm": (lambda: lightgbm.LGBMClassifier(**LIGHT), JOBS, "category"),
    "xgboost": (lambda: xgboost.XGBClassifier(**NATIVE), JOBS, "category"),
    "xgboost on numbers": (lambda: xgboost.XGBClassifier(**NATIVE), [5, 7, 20, 30], "category"),
    "histogram": (lambda: HISTOGRAM(max_iter=9), JOBS, "category"),
    "histogram on codes": (lambda: HISTOGRAM(max_iter=9, categorical_features=[1]), CODES, int),
    "lightgbm on codes": (lambda: lightgbm.LGBMClassifier(**LIGHT), CODES, int),
    "an encoder by position": (by_position, JOBS, object),
    "behind a step": (passed_through, JOBS, "category"),
}


def jobs_table(jobs):
    """The second job, which the test rows lack, nearly always gives class 1."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"age": random.normal(size=300), "job": random.choice(jobs, 300)})
    y = (frame["age"] + 3 * (frame["job"] == jobs[1]) > 0.3).astype(int)
    return frame, y, frame[frame["job"] != jobs[1]].head(30)


@pytest.mark.parametrize("kind", KNOWING)
def test_every_category_that_the_model_knows_is_tried(kind):
    make, jobs, dtype = KNOWING[kind]
    frame, y, test = jobs_table(jobs)
    frame, test = (each.astype({"job": dtype}) for each in (frame, test))
    told = {"categorical_feature": ["job"]} if kind == "lightgbm on codes" else {}
    model, labels = make().fit(frame, y, **told), y[test.index]
    variants = [test.assign(job=job).astype(frame.dtypes) for job in jobs]
    expected = survivors(model, variants, labels)
    assert sum(expected) < sum(survivors(model, variants[::2], labels))
    assert_proven(sh.evaluate(model, (test, labels), eps={"job": "any"}), expected)


def test_categories_are_found_inside_a_wrapper_and_bins_are_none():
    frame, y, test = jobs_table(JOBS)
    wrapped = CalibratedClassifierCV(by_position(), cv=2).fit(frame, y)
    assert known_categories(wrapped, test) == {"job": JOBS}
    binned = make_pipeline(Binarizer(), OneHotEncoder(), tree.DecisionTreeClassifier())
    assert known_categories(binned.fit(frame[["age"]], y), test[["age"]]) == {}


def test_categories_that_are_known_by_their_codes_alone_must_all_be_in_the_dtype():
    frame, y, test = jobs_table(["café", "école", "hôtel", "bar"])
    model = xgboost.XGBClassifier(**NATIVE).fit(frame.astype({"job": "category"}), y)
    with pytest.raises(sh.InputError, match="dtype that it had in training"):
        sh.evaluate(model, (test.astype({"job": "category"}), y[test.index]), eps={"job": "any"})


def noisy_plane():
    random = np.random.default_rng(0)
    x = random.integers(-8, 9, (300, 2)) / 4
    return x, (x[:, 0] + random.normal(size=300) > 0).astype(int)


def around(x, eps=0.5):
    return [x + step for step in product(np.arange(-eps, eps + 0.01, 1 / 8), repeat=2)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: xgboost.XGBClassifier(**BOOSTED, objective="binary:logitraw"),
        lambda: xgboost.XGBClassifier(**BOOSTED, objective="binary:hinge"),
        lambda: lightgbm.LGBMClassifier(**LIGHT, objective="regression"),
    ],
    ids=["logitraw", "hinge", "regression"],
)
def test_the_solver_cuts_the_score_where_predict_does(make):
    x, y = noisy_plane()
    model = make().fit(x, y)
    result = sh.evaluate(model, (x[:60], y[:60]), eps=0.5, bounds=None)
    assert_proven(result, survivors(model, around(x[:60]), y[:60]))


def test_an_objective_with_an_unknown_rule_gets_no_certificate():
    x, y = noisy_plane()
    model = xgboost.XGBClassifier(**BOOSTED, objective="count:poisson").fit(x, y)
    result = sh.evaluate(model, (x[:8], y[:8]), eps=0.5, bounds=None, effort="quick")
    assert result.certified is None
    assert "how its objective turns a score into a class" in str(result)


@pytest.mark.parametrize("side", [0, 1])
def test_nothing_is_certified_if_the_model_differs_on_one_side_of_a_threshold(side, monkeypatch):
    """Only the last shard reaches the threshold, and only one float beside it is answered oddly."""
    x = np.arange(20.0, dtype="f")[:, None]
    model = ensemble.RandomForestClassifier(3, bootstrap=False).fit(x, x[:, 0] > 17)
    model.estimators_[0].tree_.threshold[0] = 15.5
    odd, predict = [np.float32(15.5), np.nextafter(np.float32(15.5), 99)][side], model.predict
    test = x[[0, 1, 2, 15]], np.zeros(4, bool)
    assert sh.evaluate(model, test, eps=0.7, bounds=None).certified.value == 1
    model.predict = lambda rows: predict(rows) | (rows[:, 0] == odd)
    monkeypatch.setattr(Tensors, "shard_size", lambda *_: 2)
    result = sh.evaluate(model, test, eps=0.7, bounds=None, effort="quick")
    assert result.certified is None
    assert "answers otherwise than its trees" in str(result)
    assert "solver" not in result.checked


@pytest.mark.parametrize("fault", ["model error", "infeasible"])
def test_an_error_of_the_solver_or_of_its_presolve_is_no_proof(monkeypatch, fault):
    rule = LinearConstraint([[1e16 if fault == "model error" else 0.5]], 1, np.inf)
    failed = milp([1], integrality=[1], bounds=Bounds(0, 1), constraints=rule)
    assert fault in failed.message.lower()

    def faulty(*given, options, **named):
        sound = fault == "infeasible" and not options.get("presolve", True)
        return milp(*given, options=options, **named) if sound else failed

    x, y = noisy_plane()
    model, test = xgboost.XGBClassifier(**BOOSTED).fit(x, y), (x[:30], y[:30])
    monkeypatch.setattr(programs, "milp", faulty)
    table = sh.evaluate(model, test, eps=0.5, bounds=None, effort="quick").samples
    expected = np.array(survivors(model, around(test[0]), test[1]))
    assert not (table["certified"] & ~expected).any()
    assert (table["broken_by"] == "solver").any() == (fault == "infeasible")
    assert table["robust"].tolist() == expected.tolist()


def test_a_worst_error_that_the_solver_leaves_open_is_searched_and_named(monkeypatch):
    x, y = make_friedman1(204, 5, noise=1, random_state=0)
    model = ensemble.RandomForestRegressor(10, random_state=0).fit(x[4:], y[4:])
    corners = [(x[:4] + step).clip(0, 1) for step in product([-0.25, 0.25], repeat=5)]
    reached = np.max([np.abs(model.predict(each) - y[:4]) for each in corners], 0)
    solve, timed_out = programs.Program.solve, milp([1], options={"time_limit": 0})
    timed_out.update(x=None, status=1, success=False)

    def only_any_example(self, weights, least, gap, seconds):
        return solve(self, weights, least, gap, seconds) if gap > 1 else timed_out

    monkeypatch.setattr(exact.Program, "solve", only_any_example)
    result = sh.evaluate(model, (x[:4], y[:4]), eps=0.25, tolerance=1, effort="quick")
    assert (result.samples["robust_error"] >= reached - 1e-9).all()
    assert result.samples["undecided"].all()
    assert "left 4 samples undecided" in str(result)
    assert result.checked.startswith("A solver decided 0 of 4")
