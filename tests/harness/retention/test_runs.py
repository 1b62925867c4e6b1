"""Retention experiments from the command line."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import selfhealing as sh
from selfhealing.datasets.tables.blobs import TwoBlobs
from selfhealing.harness.core.identity import digest
from selfhealing.harness.core.storage import Record
from selfhealing.harness.retention.advice import best_seed
from selfhealing.harness.retention.metrics import estimate, ranked, verdict
from selfhealing.harness.retention.study import trials
from selfhealing.harness.retention.trial import Trial
from selfhealing.harness.runs.runner import read_experiment
from selfhealing.harness.runs.source import locate

EXPERIMENT = """
kind = "retention"
data = { name = "table", path = "people.csv", label = "plan", group = "region" }
horizon = 4
steps = 32
seeds = 2
episodes = 4
yardstick = false
"""
ODD = "<b>$x^$</b>"
QUOTED = {
    name + end: rows
    for name in ("blobs", "adult", "compas")
    for end, rows in (("", 7), ("-individual", 14))
}


@pytest.fixture
def people(tmp_path):
    """Three classes and three groups, one of which has a single class."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"usage": random.uniform(0, 30, 240), "device": ["pc", "tv"] * 120})
    frame["plan"] = np.array(["free", "plus", "pro"])[(frame["usage"] // 10).astype(int)]
    frame["region"] = ["north"] * 140 + ["south"] * 100
    frame.loc[frame.index[frame["plan"] == "pro"][:15], "region"] = ODD
    frame.to_csv(tmp_path / "people.csv", index=False)
    (tmp_path / "people.toml").write_text(EXPERIMENT)
    return frame


@pytest.fixture
def run(command, people, tmp_path):
    def run(*overrides):
        settings = [part for each in overrides for part in ("--set", each)]
        out = ("--out", tmp_path / "run", "--json")
        status, printed, errors = command("run", tmp_path / "people.toml", *out, *settings)
        return json.loads(printed) if status == 0 else (status, errors)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("hidden", ["[]", "[4]"])
def test_every_policy_runs_on_a_users_table(run, people, tmp_path, hidden):
    results = run(f"hidden={hidden}", "yardstick=true")
    assert [row["steps"] for row in results["rows"]] == [32] * 7 + [0]
    episodes = pd.read_json(tmp_path / "run/samples.jsonl", lines=True)
    for row in results["rows"]:
        ends = pd.DataFrame(episodes[episodes["policy"] == row["policy"]]["densities"].tolist())
        assert row["densities"]["south"]["value"] == pytest.approx(ends["south"].mean(), abs=1e-6)
        assert row["disparity"]["value"] == pytest.approx(np.ptp(ends, axis=1).mean(), abs=1e-6)
        if not row["emptied"]:
            assert row["loss"]["value"] == pytest.approx(-np.log(ends).to_numpy().mean(), abs=1e-6)
    page = (tmp_path / "run/report.html").read_text()
    assert ODD not in page
    assert "has the label &#39;pro&#39;" in page
    models = sh.load_models(tmp_path / "run" / results["rows"][0]["models"][0])
    raw = people[["device", "usage"]].rename(columns=str.upper)
    assert len(models) == 4
    assert (models.predict(raw) == people["plan"]).mean() > 0.85
    with pytest.raises(sh.InputError, match="unknown column 'usage'"):
        models.predict(people[["device"]])
    with pytest.raises(sh.InputError, match="no step 4"):
        models.predict(raw, step=4)


@pytest.mark.slow
def test_groups_that_empty_give_a_finite_loss_and_a_note(run, tmp_path):
    results = run("dynamics={name='bernoulli', stay_right=0, stay_wrong=0, comeback=0}")
    expected = np.mean([np.log(2 * group["users"]) for group in results["groups"]])
    assert [row["loss"]["value"] for row in results["rows"]] == pytest.approx([expected] * 7)
    assert "ended some episodes empty" in (tmp_path / "run/report.html").read_text()


@pytest.mark.slow
def test_running_again_resumes_and_changed_data_recomputes(run, people, tmp_path, monkeypatch):
    first, calls, fit = run("policies=erm"), [], Trial.__call__
    monkeypatch.setattr(Trial, "__call__", lambda self: calls.append(self) or fit(self))
    assert run("policies=erm") == first
    assert calls == []
    people.assign(usage=people["usage"] ** 2).to_csv(tmp_path / "people.csv", index=False)
    run("policies=erm")
    assert len(calls) == 2


def test_a_trial_can_be_sent_to_another_process(people, tmp_path):
    experiment = read_experiment(tmp_path / "people.toml", ["policies=ppo"])
    (_, trial), (_, other) = trials(experiment, experiment.data.table())
    here = trial()
    torch.manual_seed(99)
    there = pickle.loads(pickle.dumps(trial))
    assert digest(there.inputs, there().tensors) == digest(trial.inputs, here.tensors)
    assert digest(other().tensors) != digest(here.tensors)


@pytest.mark.slow
def test_two_features_get_their_boundaries_drawn(run, tmp_path):
    paper = "published.bernoulli.optimal-control={density=0.1234, disparity=0.2, loss=0.3}"
    run("data={name='two-blobs', size=60}", "policies=optimal-control", paper)
    page = (tmp_path / "run/report.html").read_text()
    assert page.count("<img") == 4
    assert "Decision boundaries" in page
    assert ">0.1234<" in page


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.group=regoin", "unknown column 'regoin': did you mean 'region'"),
        ("data=digits", "is no TableSource"),
        ("start.suoth=0.5", "did you mean 'south'"),
        ("start.south=0", "above 0 and at most 1"),
        ("steps=3", "must cover one episode"),
        ("steps=2000000000", "lower users or steps"),
        ("policies=['erm', 'erm']", "listed twice"),
        ("dynamics={name='bernoulli', comeback=10}", "less than or equal to 1"),
        ("dynamics={name='bernoulli', influx=[{step=9, group='south'}]}", "past the horizon"),
    ],
)
def test_wrong_input_gets_one_line(run, override, message):
    status, errors = run(override)
    assert (status, len(errors.strip().splitlines())) == (2, 1)
    assert message in errors


@pytest.mark.parametrize("name", [*QUOTED, "influx", "sweep", "turns"])
def test_built_in_experiments_are_valid_and_quote_rows_that_exist(name):
    experiment = read_experiment(locate(f"retention-{name}"))
    table = replace(
        TwoBlobs(size=4).table(), groups=tuple(experiment.start) or ("majority", "minority")
    )
    cells = {cell for cell, _ in trials(experiment, table)}
    quoted = {(system, policy) for system, rows in experiment.published.items() for policy in rows}
    assert quoted <= cells
    assert len(quoted) == QUOTED.get(name, 0)
    assert experiment.seeds >= 5


@pytest.mark.parametrize(("users", "sizes"), [(1000, (40, 10)), (15, (15, 10))])
def test_met_held_out_and_unseen_users_are_apart(users, sizes):
    settings = ["data.size=100", f"users={users}", "policies=erm"]
    experiment = read_experiment(locate("retention-blobs"), settings)
    trial = trials(experiment, experiment.data.table())[0][1]
    parts = [each.users.features for each in (trial.population, trial.held_out, trial.unseen)]
    assert len(torch.cat(parts).unique(dim=0)) == sum(map(len, parts))
    assert [trial.population.sizes.tolist(), trial.held_out.sizes.tolist()] == [
        [n, n] for n in sizes
    ]


def test_the_seed_is_chosen_on_the_held_out_users_alone():
    def fit(met, held_out, unseen):
        ends = {"held_out": torch.full((3, 2), held_out), "unseen": torch.full((3, 2), unseen)}
        return Record({"densities": torch.full((4, 3, 2), met), **ends})

    assert best_seed([fit(0.9, 0.5, 0.9), fit(0.6, 0.7, 0.6)], torch.tensor([50, 50])) == 1


def test_the_recommendation_is_the_verdicts_choice(run, tmp_path):
    weak = "policies={name='erm', penalty=1000, iterations=1}"
    results = run(weak, "yardstick=true")
    chosen, fixed = results["recommended"], results["rows"][1]
    assert chosen["policy"] == "best fixed"
    assert "the best fixed classifier has the lowest" in results["verdicts"][0]
    files = chosen["file"], fixed["models"][chosen["seed"]]
    assert torch.equal(*(sh.load_models(tmp_path / "run" / file).weights for file in files))


def test_intervals_are_students():
    values = [0.2, 0.25, 0.22, 0.3, 0.21]
    found = estimate(torch.tensor(values))
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert (found["low"], found["high"]) == pytest.approx(tuple(expected))


def rows_with(**losses):
    return [
        {
            "dynamics": "d",
            "policy": name.replace("_", " "),
            "unseen_loss": {"value": np.mean(each)},
            "unseen_seed_losses": each,
            "loss": {"value": number},
        }
        for number, (name, each) in enumerate(losses.items())
    ]


@pytest.mark.parametrize("other", [[0.31, 0.52, 0.73], [0.2, 0.9, 0.55]])
def test_a_verdict_is_the_paired_t_tests(other):
    rows = rows_with(b=other, a=(ours := [0.2, 0.4, 0.6]))
    assert "a has the lowest terminal loss on unseen users" in verdict(rows)
    assert "On the users that it met, b has" in verdict(rows)
    assert ("is significantly" in verdict(rows)) == (stats.ttest_rel(other, ours).pvalue < 0.05)


def test_a_tie_goes_to_the_fixed_classifier():
    assert ranked(rows_with(a=[0.0, 0.0], best_fixed=[0.0, 0.0]))[0]["policy"] == "best fixed"
