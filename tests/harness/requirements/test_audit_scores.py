"""An audit's scores, weights and strata, beside fairlearn and scikit-learn."""

import json

import numpy as np
import pandas as pd
import pytest
from fairlearn import metrics as fair
from sklearn import metrics
from sklearn.calibration import calibration_curve

import selfhealing as sh

RANDOM = np.random.default_rng(0)
T = pd.DataFrame(
    {"sex": RANDOM.choice(["f", "m"], 3000), "job": RANDOM.choice(["a", "b", "c"], 3000)}
)
T["score"] = (
    0.1 + 0.6 * RANDOM.random(3000) + 0.2 * ((T["sex"] == "m") == (T["job"] == "a"))
).round(3)
T["label"], T["prediction"] = 1 * (RANDOM.random(3000) < T["score"]), 1 * (T["score"] >= 0.5)
T["weight"] = RANDOM.lognormal(size=3000)
ARGUMENTS = (T["label"], T["prediction"], T["sex"])
PARITY = [{"name": "demographic-parity", "level": 0.12}]
OF_DECISIONS = {
    "selection rate": fair.selection_rate,
    "error rate": metrics.zero_one_loss,
    "true positive rate": fair.true_positive_rate,
    "false positive rate": fair.false_positive_rate,
    "precision": metrics.precision_score,
}
OF_SCORES = {"AUC": metrics.roc_auc_score, "Brier score": metrics.brier_score_loss}


@pytest.mark.parametrize("within", [None, T["job"]])
@pytest.mark.parametrize("weights", [None, T["weight"]])
def test_its_figures_are_metric_frames(within, weights):
    ours = sh.audit(*ARGUMENTS, scores=T["score"], sample_weight=weights, within=within)
    for wanted, said in ((OF_DECISIONS, "prediction"), (OF_SCORES, "score")):
        theirs = fair.MetricFrame(
            metrics=wanted,
            y_true=T["label"],
            y_pred=T[said],
            sensitive_features=T["sex"],
            control_features=within,
            sample_params={name: {"sample_weight": weights} for name in wanted},
        )
        assert list(ours.by_group.index) == list(theirs.by_group.index)
        for read in (
            lambda x: x.by_group,
            lambda x: x.overall,
            lambda x: x.difference(),
            lambda x: x.ratio(),
        ):
            assert read(ours)[list(wanted)].to_numpy() == pytest.approx(read(theirs).to_numpy())


def test_its_curves_are_scikit_learns():
    scores = T["score"] + 1e-6  # off the bins' edges, which the two count differently
    found, own = sh.audit(*ARGUMENTS, scores=np.c_[1 - scores, scores]), T["sex"] == "f"
    shares, means = calibration_curve(T["label"][own], scores[own], n_bins=10)
    bins = found.calibration.query("group == 'f'")
    assert bins[["value", "score"]].to_numpy() == pytest.approx(np.c_[shares, means])
    error = np.average(np.abs(shares - means), weights=bins["n"])
    assert found.by_group.loc["f", "calibration error"] == pytest.approx(error)
    point = found.thresholds.query("group == 'f'").iloc[40]
    for name, metric in OF_DECISIONS.items():
        said = 1 * (scores[own] >= point["threshold"])
        assert point[name] == pytest.approx(metric(T["label"][own], said))


def test_weighted_intervals_cover_where_weights_go_with_the_outcome():
    covered, false = [], 0
    for seed in range(100):
        random = np.random.default_rng(seed)
        said, groups = random.random(600) < 0.1, random.random(600) < 0.5
        weights = np.where(said & groups, 9, 1)  # so the true rates are 0.5 and 0.1
        wanted = [{**PARITY[0], "level": 0.999 * (1 / 2.8) * 0.4, "side": "above"}]
        found = sh.audit(None, said, groups, wanted, sample_weight=weights)
        own = found.intervals.query("group == 'True'").iloc[0]
        covered.append(own["low"] <= 0.5 <= own["high"])
        false += found.met
    assert np.mean(covered) >= 0.92
    assert false <= 8


def test_the_scale_of_weights_adds_no_evidence_and_a_weight_of_zero_drops_its_row():
    plain = repr(sh.audit(*(each[:200] for each in ARGUMENTS), PARITY))
    assert repr(sh.audit(*ARGUMENTS, PARITY, sample_weight=1e3 * (T.index < 200))) == plain


def test_the_command_finds_what_parity_overall_hides(command, tmp_path):
    T.to_csv(file := tmp_path / "said.csv", index=False)
    plain = ("audit", file, "--group", "sex", "--require", "demographic-parity=0.12")
    assert command(*plain, "--independent")[0] == 0
    more = ("--within", "job", "--scores", "score", "--sample-weight", "weight")
    status, out, _ = command(*plain, *more, "--json", "--out", tmp_path / "a.html")
    given = {"within": T["job"], "scores": T["score"], "sample_weight": T["weight"]}
    expected = sh.audit(*ARGUMENTS, PARITY, **given)
    assert (status, json.loads(out)["verdict"]) == (1, expected.verdict)
    assert expected["rate of m in a, above"].held_out.value > 0.12
    assert (tmp_path / "a.html").read_text("utf-8").count("<img") == 5
