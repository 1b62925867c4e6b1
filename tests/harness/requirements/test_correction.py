"""Requirements on a user's own estimator."""

import copy

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.estimator_checks import check_estimator

import selfhealing as sh
from benchmarks.requirements_guarantee import TWO, UNEQUAL, trial

pytestmark = pytest.mark.filterwarnings("ignore:Undecided")
PARITY = [{"name": "demographic-parity", "level": 0.06}]


def people(rows, seed):
    x, y, sex = TWO.draw(rows, seed)
    frame = pd.DataFrame(x).add_prefix("x").assign(sex=np.array(["f", "m"])[sex])
    job = pd.Categorical(np.where(frame.pop("x4") > 0, "clerk", "nurse"))
    return frame.assign(job=job), np.array(["no", "yes"])[y]


(X, Y), (NEW, NEW_Y) = people(3000, 0), people(20_000, 1)
BLIND, NUMBERS = X.drop(columns="sex"), ["x0", "x1", "x2", "x3"]


def booster():
    return HistGradientBoostingClassifier(max_iter=20, max_depth=3)


def encoding(last):
    return make_pipeline(
        make_column_transformer((OneHotEncoder(), ["job"]), remainder="passthrough"), last
    )


def gap(said, rows=NEW):
    said = pd.Series(said == "yes" if said.dtype.kind in "UO" else said, rows.index)
    return (said.groupby(rows["sex"]).mean() - said.mean()).abs().max()


@pytest.fixture(scope="module")
def fair():
    return sh.ConstrainedClassifier(PARITY, groups="sex", estimator=booster()).fit(X, Y)


def test_a_booster_meets_parity_on_rows_that_lack_the_group(fair):
    said = fair.predict(NEW.drop(columns="sex").iloc[:, ::-1])
    assert fair.result_.met
    assert gap(said) < 0.06 < 0.1 < gap(booster().fit(BLIND, Y).predict(NEW[BLIND.columns]))
    assert (said == NEW_Y).mean() > 0.73
    assert not hasattr(fair.estimator, "classes_")


@pytest.mark.parametrize(
    "make",
    [
        lambda: pytest.importorskip("xgboost").XGBClassifier(
            n_estimators=10, enable_categorical=True, n_jobs=1
        ),
        lambda: pytest.importorskip("lightgbm").LGBMClassifier(
            n_estimators=20, verbose=-1, n_jobs=1
        ),
        lambda: encoding(RidgeClassifier(class_weight={"yes": 1.1})),
        lambda: encoding(DecisionTreeClassifier()),  # which is never wrong on its training rows
    ],
)
def test_other_estimators_are_corrected_on_scores_that_are_not_overfitted(make):
    model = sh.ConstrainedClassifier(PARITY, groups="sex", estimator=make()).fit(X, Y)
    assert model.result_.met
    assert gap(model.predict(NEW)) < 0.07  # the level, and these rows' own error
    assert model.result_.accuracy["train"].value < model.score(NEW, NEW_Y) + 0.05


def test_no_copy_of_the_estimator_sees_a_row_that_it_scores():
    scored = []

    class Spy(LogisticRegression):
        def fit(self, x, y):
            self.seen_ = set(x["x0"])
            return super().fit(x, y)

        def predict_proba(self, x):
            scored.append(len(self.seen_ & set(x["x0"])))
            return super().predict_proba(x)

    rows = np.tile(np.arange(500), 3)
    model = sh.ConstrainedClassifier(PARITY, estimator=Spy(), epochs=2)
    model.fit(X[NUMBERS].iloc[rows], Y[rows], sensitive_features=X["sex"].iloc[rows])
    assert scored[:4] == [0] * 4  # the later calls only see which columns it reads


def test_with_the_group_as_a_feature_each_group_gets_a_threshold():
    old, labels = people(2000, 2)
    base = LogisticRegression().fit(old[NUMBERS], labels)
    options = {"groups": "sex", "group_is_feature": True, "estimator": FrozenEstimator(base)}
    said = sh.ConstrainedClassifier(PARITY, **options).fit(X, Y, independent=True).predict(NEW)
    scores = pd.Series(base.decision_function(NEW[NUMBERS])).groupby([NEW["sex"], said])
    assert scores.max()["f", "no"] < scores.min()["f", "yes"] < scores.max()["m", "no"]
    assert scores.max()["m", "no"] < scores.min()["m", "yes"]
    assert gap(said) < 0.07


@pytest.mark.parametrize(
    "base",
    [
        HistGradientBoostingClassifier(),
        encoding(LogisticRegression()),
        encoding(RandomForestClassifier(20)),
        encoding(DecisionTreeClassifier()),
    ],
)
def test_a_frozen_estimator_stays_as_it_is_and_its_training_rows_are_refused(base):
    old, labels = people(3000, 2)
    before = base.fit(old[BLIND.columns], labels).predict_proba(BLIND)
    model = sh.ConstrainedClassifier(
        PARITY, groups="sex", estimator=FrozenEstimator(base), epochs=5
    )
    assert "neither fitted nor tuned on any of them" in model.fit(X, Y).result_.verdict
    assert (base.predict_proba(BLIND) == before).all()
    with pytest.raises(sh.InputError, match="only its training rows"):
        model.fit(old[::-1], labels[::-1], independent=True)


def test_the_file_holds_the_correction_and_knows_its_estimator(fair, tmp_path):
    fair.save(path := tmp_path / "correction.safetensors")
    loaded = sh.load_models(path, model=copy.deepcopy(fair.estimator_))
    assert (loaded.predict_proba(NEW) == fair.predict_proba(NEW)).all()
    assert repr(loaded.result_) == repr(fair.result_)
    with pytest.raises(sh.InputError, match="give its estimator as `model`"):
        sh.load_models(path)
    for other in (booster().fit(BLIND, Y == "yes"), booster().fit(X[NUMBERS], Y), booster()):
        with pytest.raises(sh.InputError, match="isn't the estimator"):
            sh.load_models(path, model=other)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, "texts"])
def test_arrays_sparse_matrices_and_texts_reach_the_estimator_as_they_came(form, tmp_path):
    x, y, groups = (each[:800] for each in TWO.draw(800, 0))
    options, given = {"groups": 5, "estimator": LogisticRegression()}, {}
    if form == "texts":
        rows = [" ".join(f"w{at}{int(v > 0)}" for at, v in enumerate(row)) for row in x]
        options = {"estimator": make_pipeline(CountVectorizer(), LogisticRegression())}
        given = {"sensitive_features": groups}
    else:
        rows = form(np.c_[x, groups])
    model = sh.ConstrainedClassifier(PARITY, confidence=None, **options).fit(rows, y, **given)
    model.save(path := tmp_path / "correction")
    said = sh.load_models(path, model=model.estimator_).predict(rows)
    assert (said == model.predict(rows)).all()
    assert abs(said[groups == 1].mean() - said.mean()) < 0.09


def test_a_regressor_is_corrected_in_the_targets_units():
    amounts = 1000 * (X["x0"] + X["x2"].abs())
    wanted = [{"name": "mean-disparity", "level": 200}]
    model = sh.ConstrainedRegressor(
        wanted, groups="sex", estimator=encoding(DecisionTreeRegressor())
    )
    assert gap(model.fit(X, amounts).predict(NEW)) < 200  # without it, 400
    assert model.result_.met
    assert model.score(X, amounts) > 0.6


def test_three_classes_are_each_shared_out():
    labels = np.digitize(X["x0"] + X["x2"], [-0.3, 1])
    model = sh.ConstrainedClassifier(
        [{**PARITY[0], "level": 0.09}], groups="sex", estimator=booster()
    )
    said = model.fit(X, labels).predict(NEW)
    assert model.result_.met
    assert max(gap(said == each) for each in range(3)) < 0.1
    assert model.score(X, labels) > 0.65


@pytest.mark.parametrize("estimator", [None, booster()])
def test_parity_within_each_job_binds_where_parity_overall_does_not(estimator):
    def flipped(frame):  # women are ahead among nurses, and men among clerks
        women = (frame["sex"] == "f") == (frame["job"] == "clerk")
        return frame.assign(sex=np.where(women, "f", "m"))

    rows, new = flipped(X), flipped(NEW)
    worst = []
    for within in (None, "job"):
        wanted = [{"name": "demographic-parity", "level": 0.08, "within": within}]
        said = (
            sh.ConstrainedClassifier(wanted, groups="sex", estimator=estimator)
            .fit(rows, Y)
            .predict(new)
        )
        worst.append(max(gap(said[own.index], own) for _, own in new.groupby("job", observed=True)))
    assert worst[1] < 0.09 < 0.11 < worst[0]


def test_unequal_groups_are_mostly_decided_and_rightly():
    claimed, false = np.array([trial(UNEQUAL, 4000, 0.05, 0.95, s)[:2] for s in range(4)]).sum(0)
    assert (claimed, false) == (4, 0)


@pytest.mark.parametrize(
    "model",
    [
        sh.ConstrainedClassifier(estimator=LogisticRegression(tol=1e-10)),
        sh.ConstrainedRegressor(estimator=DecisionTreeRegressor(random_state=0)),
    ],
)
def test_it_passes_scikit_learns_checks(model):
    found = check_estimator(model, on_fail=None, on_skip=None)
    assert {e["check_name"]: e["exception"] for e in found if e["status"] == "failed"} == {}
    assert sum(each["status"] == "passed" for each in found) > 50


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimator": LinearRegression()}, "must be a scikit-learn classifier"),
        ({"estimator": LogisticRegression}, "must be a scikit-learn classifier"),
        ({"estimator": encoding(KNeighborsClassifier()), "class_weight": "balanced"}, "no weights"),
        ({"estimator": LogisticRegression()}, "can't be fitted"),
        ({"requirements": [{"name": "smoothness", "level": 1}]}, "a correction has only scores"),
        ({"requirements": [], "epochs": 3}, "nothing is trained"),
        (
            {
                "estimator": FrozenEstimator(
                    booster().fit(X.astype({"sex": "category"})[:99], Y[:99])
                )
            },
            "the column 'sex': if it needs the group",
        ),
    ],
)
def test_wrong_input_is_refused_in_one_line(options, message):
    given = {"requirements": PARITY, "groups": "sex", "estimator": booster(), **options}
    with pytest.raises(sh.InputError, match=message) as refused:
        sh.ConstrainedClassifier(**given).fit(X, Y)
    assert "\n" not in str(refused.value)
