"""The curve of accuracy against a requirement's level."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge

import selfhealing as sh

PARITY = {"name": "demographic-parity", "level": 0.05}


def people(count=3000):
    random = np.random.default_rng(0)
    x = pd.DataFrame({"sex": random.choice(["f", "m"], count), "noise": random.normal(size=count)})
    x["income"] = random.normal((x["sex"] == "m") * 1.0)
    x["height"] = random.normal((x["sex"] == "m") * 3.0)
    return x, (x["income"] + random.normal(0, 0.5, count) > 0.5).rename("approved")


class Counted(LogisticRegression):
    fits = 0

    def fit(self, X, y):
        Counted.fits += 1
        return super().fit(X, y)


def test_the_levels_share_the_risk_and_one_fit_of_the_estimator(tmp_path):
    (x, y), Counted.fits = people(), 0
    model = sh.ConstrainedClassifier([PARITY], groups="sex", estimator=Counted())
    curve = sh.price_curve(model, x, y, [0.3, 0.06])
    assert Counted.fits == 4
    assert not hasattr(model, "result_")
    assert curve.points["status"].tolist() == ["met", "met"]
    assert curve.points["value"][0.06] < curve.points["value"][0.3] - 0.01
    assert curve.points["value"][0.3] == pytest.approx(curve.baselines["plain"].value, abs=0.01)
    assert "True' in the column 'approved'" in repr(curve)

    alone = model.set_params(requirements=[{**PARITY, "level": 0.06}], confidence=0.975).fit(x, y)
    assert curve.models[0.06].result_.verdict == alone.result_.verdict
    curve.models[0.06].save(tmp_path / "model.safetensors")
    loaded = sh.load_models(tmp_path / "model.safetensors", model=curve.models[0.06].estimator_)
    assert (loaded.predict(x) == alone.predict(x)).all()
    curve.report(tmp_path / "curve.html")
    assert "<img" in (tmp_path / "curve.html").read_text()


def test_a_regressors_curve_is_of_its_squared_error():
    x, _ = people()
    disparity = {"name": "mean-disparity", "level": 1}
    model = sh.ConstrainedRegressor([disparity], estimator=Ridge())
    curve = sh.price_curve(
        model, x[["income", "height"]], x["income"], [0.2, 1], sensitive_features=x["sex"]
    )
    assert curve.measure == "squared error"
    assert curve.points["value"][1] < 0.01 < curve.points["value"][0.2]


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {"levels": []}, "a list of numbers"),
        ({}, {"levels": [0.1], "sample_weights": 1}, "did you mean 'sample_weight'"),
        ({"confidence": None}, {"levels": [0.1]}, "give a confidence"),
        ({"requirements": [PARITY, PARITY]}, {"levels": [0.1]}, "has 2 requirements"),
    ],
)
def test_wrong_arguments_are_refused(settings, arguments, message):
    model = sh.ConstrainedClassifier([PARITY], groups="sex").set_params(**settings)
    with pytest.raises(sh.InputError, match=message):
        sh.price_curve(model, *people(), **arguments)
