"""Constants fitted to a log, against those that made it."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import binomtest

import selfhealing as sh
from selfhealing.plugins.dynamics.from_log import FromLog
from selfhealing.plugins.dynamics.log import ROLES, counted

OWN = {"stay_right": 0.95, "stay_wrong": 0.6, "comeback": 0.15}
SHARED = {"threshold": 0.7, "steepness": 20, "stay_low": 0.7, "stay_high": 0.97}
SHARED |= {"join_low": 0.05, "join_high": 0.2}
SMALL = """user,period,group,right,stayed
a,1,x,yes,yes
b,1,x,no,no
c,1,x,no,no
a,2,x,yes,no
d,2,x,no,yes
b,3,x,yes,
d,3,x,yes,
"""


def simulated_log(
    truth,
    users=1000,
    periods=30,
    seed=0,
    groups=("north", "south"),
    start=0.5,
    accuracies=(0.4, 0.98),
):
    """Written without the package's own simulator."""
    random, parts = np.random.default_rng(seed), []
    for group in groups:
        present = random.random(users) < start
        for period in range(periods):
            right = random.random(users) < random.uniform(*accuracies)
            if "comeback" in truth:
                stay = np.where(right, truth["stay_right"], truth["stay_wrong"])
                join = truth["comeback"]
            else:
                content = expit(truth["steepness"] * (right[present].mean() - truth["threshold"]))
                stay = np.interp(content, [0, 1], [truth["stay_low"], truth["stay_high"]])
                join = np.interp(content, [0, 1], [truth["join_low"], truth["join_high"]])
            after = random.random(users) < np.where(present, stay, join)
            ids = [f"{group}-{each}" for each in range(users)]
            columns = dict(zip(ROLES, (ids, period, group, right, after), strict=True))
            parts.append(pd.DataFrame(columns)[present])
            present = after
    return pd.concat(parts)


@pytest.mark.slow
@pytest.mark.parametrize("truth", [OWN, SHARED])
def test_known_constants_and_their_form_are_recovered(truth, tmp_path):
    simulated_log(truth).sample(frac=1, random_state=0).to_csv(tmp_path / "log.csv", index=False)
    fit = FromLog(path=tmp_path / "log.csv", resamples=40).fit()
    for name, value in truth.items():
        error = np.std([getattr(each, name) for each in fit.resamples])
        assert abs(getattr(fit.dynamics, name) - value) < 3 * error
        assert error < 0.15 * value
    assert fit.dispersion < 1.5


def test_groups_that_behave_alike_share_their_constants(tmp_path):
    simulated_log(OWN, 300, 10).to_csv(tmp_path / "log.csv", index=False)
    assert FromLog(path=tmp_path / "log.csv", resamples=20).fit().by_group == {}


@pytest.fixture
def unlike_groups(tmp_path):
    """A log of three groups that stay at different rates, and a table of such users."""
    stays = {"Loyal": (0.99, 0.9), "usual": (0.9, 0.7), "fickle": (0.5, 0.3)}
    parts = [
        simulated_log(
            {"stay_right": a, "stay_wrong": b, "comeback": 0.08},
            600,
            12,
            0,
            [name],
            0.9,
            (0.68, 0.72),
        )
        for name, (a, b) in stays.items()
    ]
    pd.concat(parts).to_csv(tmp_path / "log.csv", index=False)
    random = np.random.default_rng(0)
    x = random.normal(size=1500)
    table = pd.DataFrame({"x": x, "y": (x > 0) ^ (random.random(1500) < 0.3), "g": [*stays] * 500})
    table.to_csv(tmp_path / "table.csv", index=False)
    return pd.concat(parts)


def test_each_groups_density_is_predicted_as_its_log_shows_it(unlike_groups, command, tmp_path):
    (tmp_path / "run.toml").write_text("""
        kind = "retention"
        data = { name = "table", path = "table.csv", label = "y", group = "g" }
        dynamics = { name = "from-log", path = "log.csv", resamples = 20 }
        start = { usual = 0.3 }
        policies = "erm"
        horizon = 11
        steps = 11
        seeds = 2
        episodes = 8
        yardstick = false
    """)
    printed = command("run", tmp_path / "run.toml", "--out", tmp_path / "run", "--json")[1]
    results, log = json.loads(printed), unlike_groups
    users = log.groupby("group")["user"].nunique()
    first, last = (log[log["period"] == at].groupby("group").size() / users for at in (0, 11))
    assert last["fickle"] < 0.2 < 0.7 < last["Loyal"]
    predicted = {name: each["value"] for name, each in results["rows"][0]["densities"].items()}
    assert predicted == pytest.approx(last.to_dict(), abs=0.05)
    starts = {group["name"]: group["start"] for group in results["groups"]}
    assert starts == pytest.approx({**first, "usual": 0.3})
    assert "The group &#39;fickle&#39; has comeback" in (tmp_path / "run/report.html").read_text()


def test_the_environment_follows_each_group_and_needs_its_name(unlike_groups, tmp_path):
    dynamics = {"name": "from-log", "path": tmp_path / "log.csv", "resamples": 20}
    table = {"name": "table", "path": tmp_path / "table.csv", "label": "y", "group": "g"}
    environment = sh.RetentionEnv(table, dynamics)
    kept = []
    for seed in range(10):
        seen = environment.reset(seed=seed)[0]
        kept.append(environment.step(seen["labels"].clip(0))[0]["densities"] / seen["densities"])
    assert sorted(np.mean(kept, 0)) == pytest.approx([0.5, 0.9, 0.99], abs=0.03)
    with pytest.raises(sh.InputError, match="has no group 'majority'"):
        sh.RetentionEnv("two-blobs", dynamics)


def test_a_wrong_form_shows_in_the_dispersion(tmp_path):
    simulated_log(SHARED).to_csv(tmp_path / "log.csv", index=False)
    assert FromLog(path=tmp_path / "log.csv", form="bernoulli").fit().dispersion > 5


@pytest.mark.parametrize("periods", [(1, 2, 3), (9, 10, 11), ("2023-12", "2024-01", "2024-02")])
def test_counts_match_a_count_by_hand(periods):
    frame = pd.DataFrame([line.split(",") for line in SMALL.split()[1:]], columns=ROLES)
    frame["period"] = frame["period"].map(dict(zip("123", periods, strict=True)))
    counts = counted(frame[::-1], {role: role for role in ROLES})
    assert counts.accuracy == pytest.approx([1 / 3, 1 / 2, 1])
    assert counts.successes.tolist() == [[1, 0, 0], [0, 1, 0], [0, 1, 0]]
    assert counts.trials.tolist() == [[1, 1, 0], [2, 1, 0], [0, 2, 0]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("right", "rihgt", "did you mean 'rihgt'"),
        ("b,1,x,no", "b,1,x,maybe", "row 3: 'maybe' in the column 'right' is neither"),
        ("b,1,x,no,no", "b,1,x,no,", "row 3: '' in the column 'stayed' is neither"),
        ("b,1,x,no,no", "b,1,x,no,yes", "row 3: .* a row in the next period"),
        ("c,1", "b,1", "row 4: 'b' .* appears twice"),
        ("b,3,x", "b,3,y", "row 7: 'b' .* changes group"),
        ("c,1", "c,01/02/2024", "row 4: '01/02/2024' .* is no period"),
        ("c,1", ",1", "row 4: .* is empty"),
        (",3,", ",2,", "has 2 periods"),
        ("x,no", "x,yes", "no user has a wrong prediction"),
    ],
)
def test_a_faulty_log_is_refused_with_its_row(old, new, message, tmp_path):
    (tmp_path / "log.csv").write_text(SMALL.replace(old, new))
    with pytest.raises(sh.InputError, match=message):
        FromLog(path=tmp_path / "log.csv").fit()


def test_the_rows_show_who_stayed(tmp_path):
    log = simulated_log(OWN, 100, 6)
    log.drop(columns="stayed").to_csv(tmp_path / "log.csv", index=False)
    known = log[(log["period"] < log["period"].max()) & ~log["right"]]
    fit = FromLog(path=tmp_path / "log.csv", form="bernoulli", resamples=20).fit()
    assert fit.dynamics.stay_wrong == pytest.approx(known["stayed"].mean())
    with pytest.raises(sh.InputError, match="unknown column 'kept'"):
        FromLog(path=tmp_path / "log.csv", stayed="kept").fit()


@pytest.mark.slow
def test_a_run_reports_constants_ranking_accuracy_and_one_model(command, tmp_path):
    log = simulated_log(OWN, 200, 10)
    log.to_csv(tmp_path / "log.csv", index=False)
    (tmp_path / "run.toml").write_text("""
        kind = "retention"
        data = { name = "two-blobs", size = 200, angles = [10, 10], distance = 0 }
        dynamics = { name = "from-log", path = "log.csv" }
        policies = [{ name = "erm", penalty = 1000, iterations = 1 }, "minimax"]
        horizon = 5
        steps = 10
        seeds = 2
        episodes = 4
        yardstick = false
    """)
    status, printed, _ = command("run", tmp_path / "run.toml", "--out", tmp_path / "run", "--json")
    assert status == 0
    results = json.loads(printed)
    fit = results["fitted"]["from-log (path=log.csv)"]
    stayed, found = log["stayed"][~log["right"]], fit["constants"]["stay_wrong"]
    exact = binomtest(int(stayed.sum()), len(stayed)).proportion_ci()
    assert found["value"] == pytest.approx(stayed.mean())
    assert (found["low"], found["high"]) == pytest.approx(tuple(exact), abs=0.015)
    assert [each["ranks"] for each in fit["ranking"]] == [[2, 2], [1, 1]]
    assert fit["ranking"][1]["loss"]["high"] > fit["ranking"][1]["loss"]["low"]
    assert results["recommended"]["policy"] == "minimax"
    assert results["rows"][1]["unseen_accuracy"]["minority"]["value"] > 0.9
    models = sh.load_models(tmp_path / "run" / results["recommended"]["file"])
    assert list(models.predict(pd.DataFrame({"x": [0, 0], "y": [1, -1]}))) == ["above", "below"]
    assert "Accuracy by group" in (tmp_path / "run/report.html").read_text()
