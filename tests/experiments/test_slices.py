"""Every built-in experiment runs from the command, on stand-in data and at a tiny size.

A slice keeps the file's own defences, threats, trainers, requirements and policies. It changes only
sizes and counts, and a model that would have to be downloaded.
"""

import json

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file

from selfhealing._internal.registry.lookup import installed
from selfhealing.harness.evaluation.suite import default_suite
from selfhealing.harness.runs.source import locate, read_settings
from selfhealing.plugins.attacks import cascade

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # so little training meets no aim

NLI = ("entailment", "neutral", "contradiction")
FILES = {name: read_settings(locate(name)) for name in installed().entries["experiment"]}
ON_TEXTS = [name for name in FILES if name.startswith(("sst2", "nli", "table-4"))]


def of_kind(kind):
    return [name for name in FILES if FILES[name]["kind"] == kind and name not in ON_TEXTS]


def listed(value):
    return value if isinstance(value, list) else [value]


@pytest.fixture
def run(command, tmp_path):
    def run_slice(name, settings):
        options = [f"--set={setting}" for setting in settings]
        status, printed, errors = command("run", name, "--out", tmp_path, "--json", *options)
        assert status == 0, errors
        assert ("of one CPU core" in errors) == ("minutes" in FILES[name])
        rows = json.loads(printed)["rows"]
        page = (tmp_path / "report.html").read_text(encoding="utf-8")
        assert "<table" in page
        if name.startswith("table-3"):
            assert ", ".join(rows[1]["published"]) in page
            assert ("average precision" in page) == (FILES[name]["data"] == "voc")
        return rows

    return run_slice


SHORT_ATTACK = ["attacks=[{name='pgd', steps=2}]", "effort=standard", "curve=false"]
SMALL_CNN = ["model={name='cnn', width=4, hidden=32}"]
LEARNT = [*SMALL_CNN, "trainer={name='erm', epochs=15, batch_size=32, learning_rate=0.01}"]
ON_NOISE = [*SMALL_CNN, "trainer={name='erm', epochs=1}", "samples=3", *SHORT_ATTACK]
SHORT_PMP = [
    f"defences.0.{key}=1"
    for key in ("embedding.epochs", "embedding.width", "controller.outer", "controller.inner")
]
ROBUSTNESS = {
    "adult-limits": ["trainer.epochs=30", "defences.0.trainer={epochs=1}", "effort=quick"],
    "digits": ["trainer.epochs=5", "defences.0.trainer.epochs=1", "effort=quick", "curve=false"],
    "fashion-certified": [*LEARNT, *SHORT_ATTACK, "defences.0.smoothing.draws=32", "samples=12"],
    "fashion-corruptions": [*LEARNT, "defences.0.trainer.samples=200", "threats.0.severities=[5]"],
    "fashion-fitted": [*LEARNT, *SHORT_ATTACK, "defences.0.trainer.epochs=1"],
    "fashion-mnist": [*LEARNT, *SHORT_ATTACK],
    "fashion-pmp": [
        *SMALL_CNN,
        *SHORT_ATTACK,
        "defences.0.embedding.width=2",
        "defences.0.controller.iterations=1",
        "sweep.trainer=[{name='trades', eps=0.1, steps=1, epochs=12, batch_size=64, "
        "learning_rate=0.01}]",
    ],
    "fashion-ranks": [*LEARNT, *SHORT_ATTACK, "sweep={'defences.0.embedding.rank'=[5, 50]}"],
    "figure-3-6": [*ON_NOISE, "sweep={'defences.0.embedding.rank'=[3]}"],
    "photographs": [*LEARNT, "data=fashion-mnist", "defences.0.minutes=0.02"],
    "table-3-1": [*ON_NOISE, *SHORT_PMP, "defences.0.embedding.stages=1"],
    "table-3-1-trades": [*ON_NOISE, *SHORT_PMP, "defences.0.embedding.stages=1"],
    "table-3-2": [*ON_NOISE, *SHORT_PMP, "defences.0.embedding.stages=1"],
    "table-3-3": [*ON_NOISE, *SHORT_PMP],
    "table-3-4": [*ON_NOISE, *SHORT_PMP, "data.size=16"],
}


def first_setting(file):
    """Cut a table's sweep down to one setting, which keeps the paper's figures for its first."""
    if "published" not in file:
        return []
    figures = next(iter(file["published"].values()))
    return ["sweep={}", f"published={{''={json.dumps(figures)}}}"]


def assert_rows_follow_the_file(rows, file):
    """Each defence meets each threat, and the paper's figures stand beside the right rows."""
    assert len({row["defence"] for row in rows}) == 1 + len(file["defences"])
    threats = {json.dumps(row["threat"]) for row in rows if "union" not in row["threat"]}
    assert len(threats) >= len(file["threats"])
    for row in rows:
        if row["oblivious"] is not None and file["data"] != "voc":  # which has average precision
            assert row["robust"]["value"] <= row["oblivious"]["value"]
    if "published" in file:
        _, *attacked = next(iter(file["published"].values()))
        quoted = [row["published"][1] for row in rows if "published" in row]
        assert quoted == [figure for figure in " / ".join(attacked).split(" / ") if figure != "-"]


@pytest.fixture
def short_suite(monkeypatch):
    """Cut the suite down to a few steps. Its strength has tests of its own."""
    monkeypatch.setattr(default_suite.Suite, "_contenders", lambda _: ())
    monkeypatch.setitem(cascade.SCHEDULES, "quick", cascade.Schedule(2, 1, 1, ()))


@pytest.mark.usefixtures("short_suite")
@pytest.mark.parametrize("name", of_kind("robustness"))
def test_a_robustness_experiment_attacks_each_defence_under_each_threat(name, run):
    file = FILES[name]
    rows = run(name, ["samples=30", *ROBUSTNESS[name], *first_setting(file)])
    assert_rows_follow_the_file(rows, file)
    if not name.startswith(("table", "figure")):  # their stand-ins are noise
        plain = [row for row in rows if row["defence"] == "none"]
        chance = 0.5 if file["data"] == "adult" else 0.1
        assert plain[0]["clean"]["value"] > chance + 0.25
        assert min(row["robust"]["value"] for row in plain) < plain[0]["clean"]["value"]


@pytest.mark.parametrize("name", ON_TEXTS)
def test_an_experiment_on_texts_attacks_each_defence_under_each_threat(
    name, run, saved, tiny, tokenizer, tmp_path_factory
):
    file, model = FILES[name], saved
    settings = ["samples=4", *first_setting(file)]
    if not name.startswith("sst2"):
        model = tmp_path_factory.mktemp("model")
        network = tiny("opt").base_model if "trainer" in file else tiny("roberta", NLI)
        network.save_pretrained(model)
        tokenizer.save_pretrained(model)
    if "trainer" in file:
        settings.append("trainer.epochs=1")
    for number, threat in enumerate(file["threats"]):
        if isinstance(threat, str) and threat != "edits":  # TextAttack's recipes download data
            edits = f"{{label='{threat}', attacks=[{{name='edits', queries=2}}]}}"
            settings.append(f"threats.{number}={edits}")
    assert_rows_follow_the_file(run(name, [f"model='{model}'", *settings]), file)


ON_PICTURES = ["training.epochs=1", "train_samples=128", "samples=8"]
ON_A_TABLE = ["training.epochs=2", "training.overtime=0"]
REQUIREMENTS = {
    "adult": (ON_A_TABLE, "hardest"),
    "adversarial": ([*ON_PICTURES, *SMALL_CNN, "effort=quick", "training.checked=8"], "attack"),
    "compas": (ON_A_TABLE, "requirements"),
    "dale": (
        [*ON_PICTURES, *SMALL_CNN, "effort=quick", "train_samples=12", "samples=2"],
        "attack",
    ),
    "federated": (
        [*ON_PICTURES, "train_samples=400", "samples=100", "clients.count=3"],
        "requirements",
    ),
    "invariance": ([*ON_PICTURES, "training.checked=32"], "data"),
    "navigation": (["navigation.iterations=4", "navigation.test_episodes=9"], "exact"),
    "probabilistic": ([*ON_PICTURES, "effort=quick"], "attack"),
    "resilient": (ON_A_TABLE, "requirements"),
    "smoothness": ([*ON_PICTURES, "labelled=50", "requirements.0.level=0.01"], "hardest"),
}


@pytest.mark.usefixtures("short_suite")
@pytest.mark.parametrize("name", of_kind("requirements"))
def test_a_requirements_experiment_trains_and_judges_each_model(name, run, tmp_path):
    file, (settings, column) = FILES[name], REQUIREMENTS[name.removeprefix("requirements-")]
    rows = run(name, settings)
    has_penalties = "requirements" in file or "navigation" in file
    models = len(file.get("trainers", ["primal-dual"])) + len(file.get("levels", []))
    models += len(file.get("penalties", [0])) if has_penalties else 0
    assert len(rows) == models * len(file.get("planted", ["nothing"]))
    assert rows[0][column]
    if "navigation" not in file:
        weights = [load_file(tmp_path / row["model"]) for row in rows]
        assert all(tensor.isfinite().all() for model in weights for tensor in model.values())


@pytest.mark.parametrize("name", of_kind("retention"))
def test_a_retention_experiment_plays_each_policy_under_each_dynamics(name, run, tmp_path):
    file = FILES[name]
    settings = ["horizon=3", "steps=12", "seeds=2", "episodes=2", "users=40", "yardstick=false"]
    if name == "retention-influx":
        settings.append("dynamics.1.influx.0.step=2")
    rows = run(name, settings)
    assert len(rows) == len(listed(file["dynamics"])) * len(file["policies"])
    episodes = pd.read_json(tmp_path / "samples.jsonl", lines=True).groupby(["dynamics", "policy"])
    for row in rows:
        densities = pd.DataFrame([*episodes.get_group((row["dynamics"], row["policy"])).densities])
        # The loss is the mean of -log density, and an empty group counts as half a user.
        expected = -np.log(densities.clip(lower=0.5 / 40)).to_numpy().mean()
        assert row["loss"]["value"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", of_kind("faults"))
def test_an_experiment_on_faults_heals_each_fault_at_each_strength(name, run):
    rows = run(name, [*LEARNT, "samples=100", "fit_samples=128", "draws=1"])
    assert {row["settings"]["name"] for row in rows} == {f["name"] for f in FILES[name]["faults"]}
    assert np.mean([row["healed"]["value"] - row["faulty"]["value"] for row in rows]) > 0.05
