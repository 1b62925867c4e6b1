import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.datasets import load_iris
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import precision_score, recall_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import check_estimator

import selfhealing as sh

pytestmark = pytest.mark.filterwarnings("ignore:Undecided")
PARITY = {"name": "demographic-parity", "level": 0.08}


def loans(rows, seed):
    random = np.random.default_rng(seed)
    region, job = random.choice(["EU", "NA"], rows), random.choice(["clerk", "nurse", None], rows)
    income = random.normal(40_000 + 6000 * (region == "NA"), 9000)
    years = random.integers(0, 30, rows)
    merit = (
        (income - 43_000) / 9000 + (years - 15) / 8 + (job == "nurse") + random.normal(size=rows)
    )
    frame = pd.DataFrame({"income": income, "job": job, "region": region})
    frame["since"] = pd.Timestamp("2025-01-01") - pd.to_timedelta(365 * years, "D")
    frame.loc[random.random(rows) < 0.05, "income"] = np.nan
    return frame, pd.Series(np.where(merit > 0.3, "approved", "denied")), merit


X, Y, MERIT = loans(4000, 0)
NEW, NEW_Y, _ = loans(20_000, 1)


@pytest.fixture(scope="module")
def fair():
    return sh.ConstrainedClassifier([{**PARITY, "positive": "approved"}], groups="region").fit(X, Y)


@pytest.mark.parametrize("kind", [sh.ConstrainedClassifier, sh.ConstrainedRegressor])
def test_it_passes_scikit_learns_checks(kind):
    found = check_estimator(kind(), on_fail=None, on_skip=None)
    assert {e["check_name"]: e["exception"] for e in found if e["status"] == "failed"} == {}
    assert sum(each["status"] == "passed" for each in found) > 50


def test_without_requirements_it_is_logistic_or_linear_regression():
    x, y = load_iris(return_X_y=True)
    ours, theirs = sh.ConstrainedRegressor(), LinearRegression()
    assert ours.fit(x, y).predict(x) == pytest.approx(theirs.fit(x, y).predict(x), abs=0.01)
    ours, theirs = sh.ConstrainedClassifier(epochs=300), LogisticRegression(C=1e6)
    chances = [each.fit(x[:, :2], y == 2).predict_proba(x[:, :2]) for each in (ours, theirs)]
    assert chances[0] == pytest.approx(chances[1], abs=0.01)


def test_it_predicts_fairly_on_raw_rows_without_their_group(fair):
    rows = NEW.drop(columns="region").iloc[:, ::-1].assign(note="ignored")
    rows.loc[0, "job"] = "never seen"
    approved = fair.predict(rows) == "approved"
    assert fair.result_.met
    assert abs(approved[NEW["region"] == "NA"].mean() - approved.mean()) < 0.08
    assert fair.score(NEW, NEW_Y) > 0.75
    with pytest.raises(sh.InputError, match="unknown column 'income'"):
        fair.predict(rows.drop(columns="income"))


def test_it_saves_with_its_encoding_and_its_verdict(fair, tmp_path):
    fair.save(path := tmp_path / "loans.safetensors")
    for loaded in (sh.ConstrainedClassifier.load(path), sh.load_models(path)):
        assert (loaded.predict_proba(NEW) == fair.predict_proba(NEW)).all()
        assert (loaded.predict(NEW) == fair.predict(NEW)).all()
        assert repr(loaded.result_) == repr(fair.result_)
    assert (loaded.fit(X, Y).predict(NEW) == fair.predict(NEW)).all()
    with pytest.raises(sh.InputError, match="holds no ConstrainedRegressor"):
        sh.ConstrainedRegressor.load(path)


def test_it_works_in_a_pipeline_and_a_grid_search():
    steps = make_pipeline(FunctionTransformer(), sh.ConstrainedClassifier(groups="region"))
    levels = [[{**PARITY, "level": level}] for level in (0.02, 0.3)]
    search = GridSearchCV(steps, {"constrainedclassifier__requirements": levels}, cv=2).fit(X, Y)
    assert search.best_index_ == 1


def test_the_favourable_class_is_asked_for_and_named():
    wanted = {"name": "equal-opportunity", "level": 0.1}
    with pytest.raises(sh.InputError, match="the favourable class: 'approved' or 'denied'"):
        sh.ConstrainedClassifier([wanted], groups="region").fit(X, Y)
    model = sh.ConstrainedClassifier([{**wanted, "positive": "approved"}], groups="region")
    result = model.set_params(confidence=None).fit(X, Y).result_
    found = (model.predict(X) == "approved")[Y == "approved"]
    gap = found[X["region"][Y == "approved"] == "EU"].mean() - found.mean()
    assert result["true positive rate of EU, above"].train.value == pytest.approx(gap)
    assert "The positive class is 'approved'." in result.verdict


@pytest.mark.parametrize(
    ("name", "score"), [("precision", precision_score), ("recall", recall_score)]
)
def test_a_floor_on_precision_or_recall_holds_on_new_rows(name, score):
    wanted = [{"name": name, "level": 0.9, "positive": "approved"}]
    free, bound = (sh.ConstrainedClassifier(each).fit(X, Y) for each in ([], wanted))
    values = [score(NEW_Y, each.predict(NEW), pos_label="approved") for each in (free, bound)]
    assert values[0] < 0.9 < values[1] < 0.96
    reported = bound.result_[f"1 − {name}"].held_out
    assert 1 - reported.value == pytest.approx(values[1], abs=0.03)


def test_churn_keeps_most_of_the_previous_models_decisions():
    def previous(rows):
        return np.where(rows["income"] > 43_000, "approved", "denied")

    free, bound = (
        sh.ConstrainedClassifier(wanted).fit(X, Y, previous=previous(X))
        for wanted in ([], [{"name": "churn", "level": 0.12}])
    )
    changed = [(each.predict(NEW) != previous(NEW)).mean() for each in (free, bound)]
    assert bound.result_.met
    assert changed[0] > 0.12 > changed[1] > 0.05


def test_four_fifths_holds_on_new_rows():
    model = sh.ConstrainedClassifier(["four-fifths"], groups="region").fit(X, MERIT > 1)
    rates = pd.Series(model.predict(NEW)).groupby(NEW["region"]).mean()
    assert model.result_.met
    assert rates.min() / rates.max() > 0.8
    assert model.score(X, MERIT > 1) > (MERIT <= 1).mean() + 0.05


@pytest.mark.parametrize("unit", [1, 1e5])
def test_a_regressors_levels_are_in_the_targets_units(unit):
    def gap(requirements):
        model = sh.ConstrainedRegressor(requirements, groups="region").fit(X, unit * MERIT)
        said = model.predict(NEW) / unit
        assert model.result_.met
        assert model.score(X, unit * MERIT) > 0.45
        return said[NEW["region"] == "NA"].mean() - said.mean()

    assert gap([]) > 0.15 > abs(gap([{"name": "mean-disparity", "level": 0.15 * unit}]))


def test_a_bound_on_each_groups_loss_helps_the_smaller_group():
    random = np.random.default_rng(0)
    x, small = random.normal(size=(4000, 1)), random.random(4000) < 0.25
    y = 100 * x[:, 0] * np.where(small, -1, 1)
    model = sh.ConstrainedRegressor([{"name": "group-loss", "level": 16_000, "cap": 300_000}])
    errors = (model.fit(x, y, sensitive_features=small).predict(x) - y) ** 2
    assert model.result_.met
    assert errors[~small].mean() < errors[small].mean() < 16_000  # least squares gives 22,500


@pytest.mark.parametrize("width", [10, 50_000])
def test_sparse_features_stay_sparse_and_may_hold_the_group(width, tmp_path):
    rows, words = np.arange(1000), np.arange(1000) % 8
    counts = sparse.csr_array((np.full(1000, 7.0), (rows, words)), (1000, width - 1))
    x = sparse.hstack([counts, sparse.csr_array((rows // 8 % 2)[:, None])])
    model = sh.ConstrainedClassifier([{**PARITY, "level": 0.2}], groups=-1)
    model.fit(x, words < 3, independent=True)
    model.save(tmp_path / "model.safetensors")
    assert model.result_.met
    assert (sh.load_models(tmp_path / "model.safetensors").predict(x) == (words < 3)).all()
    assert (model.predict(x.tocsr()[:8].toarray()) == (words[:8] < 3)).all()


def test_balanced_class_weights_are_scikit_learns():
    x, y = MERIT[:200, None] + np.random.default_rng(1).normal(size=(200, 1)), MERIT[:200] > 2
    ours = sh.ConstrainedClassifier(class_weight="balanced", epochs=300).fit(x, y)
    theirs = LogisticRegression(C=1e6, class_weight="balanced").fit(x, y)
    assert ours.predict_proba(x) == pytest.approx(theirs.predict_proba(x), abs=0.01)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"groups": "regoin"}, {}, "did you mean 'region'"),
        ({"groups": "job"}, {}, "the group is empty in 1,3.. rows, first in"),
        ({"groups": X["region"]}, {}, "`groups` names columns"),
        ({"groups": "region"}, {"sensitive_features": X["region"]}, "not both"),
        ({}, {"sensitive_features": X["region"][1:]}, "4000 rows but 3999 groups"),
        ({"group_is_feature": True}, {"sensitive_features": X["region"]}, "needs `groups`"),
        ({}, {"sensitive_features": X["region"][::-1]}, "differ in order"),
        ({}, {}, "needs two or more groups"),
        ({"groups": "region", "confidence": 95}, {}, "confidence"),
        ({"groups": "region"}, {"sample_weight": -MERIT}, "numbers of 0 or more"),
        ({"requirements": [{"name": "churn", "level": 0.1}]}, {}, "churn needs `previous`"),
    ],
)
def test_wrong_input_is_refused_in_one_line(options, arguments, message):
    with pytest.raises(sh.InputError, match=message) as refused:
        sh.ConstrainedClassifier(**{"requirements": [PARITY], **options}).fit(X, Y, **arguments)
    assert "\n" not in str(refused.value)


def test_a_runs_model_predicts_on_raw_rows(command, tmp_path):
    table = X.drop(columns="since").assign(outcome=Y, old=MERIT > 0)[:500]
    table.to_csv(tmp_path / "loans.csv", index=False)
    (tmp_path / "loans.toml").write_text(
        'kind = "requirements"\nmodel = { name = "mlp", hidden = [4] }\npenalties = []\n'
        'training = { epochs = 3 }\nrequirements = [{ name = "demographic-parity", level = 0.9 }]\n'
        '[data]\nname = "table"\npath = "loans.csv"\nlabel = "outcome"\ngroup = ["region", "old"]\n'
    )
    status, out, err = command("run", tmp_path / "loans.toml", "--out", tmp_path / "run", "--json")
    assert status == 0, err
    (row,) = json.loads(out)["rows"]
    assert "rate of NA & True, above" in [each["name"] for each in row["requirements"]]
    right = sum(each["value"] * each["n"] for each in row["accuracy"].values())
    for path in (tmp_path / "run", tmp_path / "run" / row["model"]):
        assert (sh.load_models(path).predict(table) == table["outcome"]).sum() == round(right)


def test_polars_frames_and_lists_of_rows_are_read_as_pandas_is():
    frame, y = X[:400].drop(columns="since"), Y[:400]
    model = sh.ConstrainedClassifier([PARITY], groups=2, epochs=2)
    expected = model.fit(frame, y).predict_proba(frame)
    for rows in (pl.from_pandas(frame), frame.to_numpy().tolist(), frame.to_dict("records")):
        assert model.fit(rows, pl.from_pandas(y)).predict_proba(rows) == pytest.approx(expected)


def test_saving_replaces_only_a_saved_estimator(fair, tmp_path):
    (path := tmp_path / "loans.csv").write_text("mine")
    with pytest.raises(sh.InputError, match="holds something else"):
        fair.save(path)
    assert path.read_text() == "mine"
    for _ in range(2):
        fair.save(tmp_path / "model")
    with pytest.raises(sh.InputError, match="leave out `model`"):
        sh.load_models(tmp_path / "model", model=fair.model_.network)


def test_format_1_estimators_predict_what_they_did():
    folder = Path(__file__).parents[2] / "stored/format-1/estimator"
    known = pd.read_csv(folder / "predictions.csv")
    classifier = sh.ConstrainedClassifier.load(folder / "classifier.safetensors")
    regressor = sh.load_models(folder / "regressor.safetensors")
    assert (classifier.predict(known) == known["decision"]).all()
    assert classifier.predict_proba(known)[:, 0] == pytest.approx(known["chance"].to_numpy())
    assert regressor.predict(known) == pytest.approx(known["amount"].to_numpy())
    assert classifier.result_.met and regressor.result_.met
