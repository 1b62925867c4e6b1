"""Comparing runs, the gate, and tables for a paper, against pandas and SciPy."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from scipy import stats

from selfhealing.harness.core.paths import short_paths
from selfhealing.harness.core.stats import Interval, holm, unpaired
from selfhealing.harness.runs.folder import StoredRun
from selfhealing.harness.runs.gate import Gate

STORED = Path(__file__).parents[2] / "stored/format-1"
PLAIN = "--set", "defences=[]"


@pytest.fixture
def gated(project, command, monkeypatch):
    """Runs without a page. Gives the exit status, the gate's outcome and all that was printed."""
    monkeypatch.setattr("selfhealing.harness.runs.report.details", lambda _: [])

    def started(out, *arguments):
        folder = project / out
        status, *said = command("run", project / "exp.toml", "--out", folder, *PLAIN, *arguments)
        return status, json.loads((folder / "results.json").read_text()).get("gate"), "".join(said)

    return started


def samples(folder):
    return pd.read_json(folder / "samples.jsonl", lines=True)


def test_a_fall_fails_the_gate_and_shows_in_the_paired_test(project, gated, command):
    everything = "--samples", 400
    gated("old", *everything)
    against = *everything, "--against", project / "old"
    assert gated("same", *against, "--set", "seed=1")[1]["passed"]
    weights = safetensors.torch.load_file(project / "weights.safetensors")
    weights["1.bias"][3] -= 5
    safetensors.torch.save_file(weights, project / "weights.safetensors")
    status, gate, said = gated("new", *against)
    assert (status, gate["passed"], said.startswith("The gate failed.")) == (1, False, True)
    assert "clean in the class 3 went from" in " ".join(gate["checks"][0]["reasons"])
    page = (project / "new/report.html").read_text()
    assert page.index("The gate failed") < page.index("<table")

    command("report", project / "old", project / "new", "--out", project / "both.md")
    old, new = (samples(project / each)["robust"] for each in ("old", "new"))
    gained, lost = (new & ~old).sum(), (old & ~new).sum()
    p_value = stats.binomtest(gained, gained + lost).pvalue
    assert f"| {gained} | {lost} | {p_value:.3g} |" in (project / "both.md").read_text()
    (row,) = json.loads((project / "new/results.json").read_text())["rows"]
    means = samples(project / "new").groupby("label")["robust"].mean()
    assert [each["robust"]["value"] for each in row["by_class"]] == pytest.approx([*means])


def test_other_data_or_threats_are_refused(project, gated, command):
    gated("old")
    against = "--against", project / "old"
    status, gate, said = gated("wider", *against, "--set", "threats.0.eps=0.1")
    assert (status, gate["passed"], "threats differ" in said) == (2, False, True)
    assert gated("old", *against)[:2] == (2, None)
    assert gated("subset", *against, "--set", "seed=1")[0] == 1
    with np.load(project / "set.npz") as stored:
        x, y = stored["x"], stored["y"]
    np.savez(project / "set.npz", x=0.9 * x, y=y)
    assert "other inputs or labels" in gated("dim", *against)[1]["error"]
    for other in ("wider", "subset", "dim"):
        said = command("report", project / "old", project / other, "--out", project / "t.md")[1]
        assert said.startswith("The paired test is refused: the runs' ")


def test_taking_anything_out_of_a_run_never_turns_a_failure_into_a_pass(project, gated):
    with np.load(project / "set.npz") as stored:
        x, y = stored["x"], stored["y"]
    unattacked = "--set", "threats=[{eps=0}]", "--samples", 400
    gated("old", *unattacked)
    weights = safetensors.torch.load_file(project / "weights.safetensors")
    weights["1.bias"][9] -= 50
    safetensors.torch.save_file(weights, project / "weights.safetensors")
    against = *unattacked[:2], "--against", project / "old"
    assert gated("whole", *against, "--samples", 400)[0] == 1
    status, _, said = gated("few", *against, "--samples", 20)
    assert (status, "lacks 380 of the 400 approved samples" in said) == (1, True)
    random = np.random.default_rng(0)
    cuts = [np.arange(9), np.arange(random.integers(20, 60)), y != 9, random.random(400) < 0.1]
    for number, kept in enumerate(cuts):
        np.savez(project / "set.npz", x=x[kept], y=y[kept])
        assert not gated(f"cut-{number}", *against, "--samples", 400)[1]["passed"]


def test_a_bound_on_every_class_fails_if_one_has_no_sample(project, gated):
    arguments = "--set", "threats=[{eps=0}]", "--samples", 400, "--require", "clean[class=*]>=0.3"
    assert gated("whole", *arguments)[0] == 0
    with np.load(project / "set.npz") as stored:
        x, y = stored["x"], stored["y"]
    np.savez(project / "set.npz", x=x[y != 9], y=y[y != 9])
    status, _, said = gated("cut", *arguments)
    assert (status, "no test sample is of the class 9" in said) == (1, True)


def without_a_row(run):
    if run.results["kind"] == "robustness":  # its first row is the undefended model's
        kept = run.samples()[: -run.results["rows"].pop()["robust"]["n"]]
        kept.to_json(run.folder / "samples.jsonl", orient="records", lines=True)
    else:  # which another takes the place of
        run.results["rows"][0] |= {"policy": "other", "trainer": "other"}


def with_settings(**settings):
    def change(run):
        changed = run.json("experiment.json") | settings
        (run.folder / "experiment.json").write_text(json.dumps(changed))

    return change


@pytest.mark.parametrize(
    ("kind", "cut", "reason"),
    [
        ("robustness", without_a_row, "no such row"),
        ("retention", without_a_row, "no such row"),
        ("requirements", without_a_row, "no such row"),
        ("robustness", with_settings(attacks=[{"name": "fgsm"}]), "leaves out or changes attacks"),
        ("requirements", with_settings(effort="quick"), "effort is quick"),
        ("retention", with_settings(horizon=1), "1 steps in an episode"),
        ("retention", lambda run: run.results["groups"][0].update(users=3), "3 users in"),
        ("requirements", lambda run: run.results["rows"][0]["requirements"].pop(), "measure"),
        ("requirements", lambda run: run.results["rows"][0]["loss"]["held_out"].update(n=9), "9 h"),
    ],
)
def test_what_only_the_approved_run_covers_fails_the_gate(kind, cut, reason, tmp_path):
    run = StoredRun.open(shutil.copytree(STORED / kind, tmp_path / "new"))
    gate = Gate(against=StoredRun.open(STORED / kind))
    assert gate.outcome(run)["gate"]["passed"]
    cut(run)
    (check,) = gate.outcome(run)["gate"]["checks"]
    assert not check["passed"]
    assert reason in " ".join(check["reasons"])


def test_require_binds_one_threat_or_class(project, gated):
    def status(bound):
        return gated("out", "--set", "threats=[{eps=0.001}, {eps=0.9}]", "--require", bound)[0]

    assert status("robust>=0.5") == 1
    assert status("none:robust[threat=linf 0.001]>=0.5") == 0
    table = samples(project / "out").query("threat == 'linf 0.001' and label == 3")["robust"]
    low = stats.binomtest(table.sum(), len(table)).proportion_ci(method="wilson").low
    for bound, expected in ((low - 0.001, 0), (low + 0.001, 1)):
        assert status(f"robust[threat=linf 0.001][class=3]>={bound:.4f}") == expected
    assert status("robust[class=*][threat=linf 0.001]>=0.9") == 1
    assert status("robust[class=cat]>=0") == status("robust[threat=l2 1]>=0") == 2
    assert not (project / "out/earlier").exists()


@pytest.mark.slow
def test_a_tables_groups_get_their_own_figures(project, command):
    x = np.random.default_rng(0).normal(size=200)
    frame = pd.DataFrame({"x": x, "site": ["east", "west"] * 100})
    frame.assign(y=(x > 0) ^ (frame.index % 4 == 1)).to_csv(project / "t.csv", index=False)
    data = "data = { name = 'table', path = 't.csv', label = 'y', group = 'site' }"
    (project / "t.toml").write_text(f"{data}\nmodel = 'mlp'\ndefences = []\nthreats = [{{eps=0}}]")
    _, said, stderr = command("run", project / "t.toml", "--out", project / "out")
    west = samples(project / "out").groupby("group")["robust"].mean()["west"]
    assert f"The worst group is west: {west:.1%}" in said, stderr
    assert "Accuracy by group" in (project / "out/report.html").read_text("utf-8")


def test_a_papers_table_has_the_mean_over_seeds(project, gated, command):
    threats = "--set", "threats=['blur', 'gaussian-noise']"
    blurred = "--set", "defences=[{name='jpeg', quality=5, label='a_b & ε'}]", "--samples", 30
    gated("two", *threats, *blurred, "--set", "sweep.seed=[0, 1]")
    gated("third", *threats, *blurred, "--set", "seed=2")
    for suffix in ("csv", "md", "tex"):
        arguments = project / "two", project / "third", "--paper", "--out", project / f"t.{suffix}"
        assert command("report", *arguments)[0] == 0
    table = pd.concat(samples(project / each) for each in ("two", "third")).fillna({"setting": ""})
    seeds = table.groupby(["defence", "threat", "setting"])["robust"].mean()["none", "blur 1"]
    found = pd.read_csv(project / "t.csv", index_col="method")
    assert list(found.index) == ["none", "a_b & ε"]
    cell = found.loc["none", ["blur 1 mean", "blur 1 std", "blur 1 seeds"]]
    assert [*cell] == pytest.approx([seeds.mean(), seeds.std(), 3])
    shown = f"{100 * seeds.mean():.1f} ± {100 * seeds.std():.1f}"
    assert f"**{shown}**" in (project / "t.md").read_text("utf-8")
    assert (project / "t.tex").read_text().count(r"\textbf") == len(
        found.filter(like="best").columns
    )
    if shutil.which("pdflatex"):
        source = (
            r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{t}\end{document}"
        )
        (project / "paper.tex").write_text(source)
        subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=project, check=True)


@pytest.mark.slow
def test_a_run_of_the_first_release_is_compared_and_drawn(tmp_path, command):
    both = STORED / "robustness", STORED / "robustness"
    status, said, _ = command("report", *both, "--out", tmp_path / "r.md", "--plots", tmp_path)
    assert (status, said.startswith("No figure differs significantly")) == (0, True)
    assert (tmp_path / "the-three-numbers-1.pdf").read_bytes().startswith(b"%PDF")
    assert "<svg" in (tmp_path / "failures-1.svg").read_text("utf-8")


@pytest.mark.parametrize(
    ("kind", "figure"),
    [
        ("retention", lambda row: row["unseen_loss"]),
        ("requirements", lambda row: row["requirements"][0]["held_out"]),
    ],
)
def test_other_kinds_fail_only_on_a_change_for_the_worse(kind, figure):
    def passes(change):
        old, new = (StoredRun.open(STORED / kind) for _ in range(2))
        interval = figure(new.results["rows"][0])
        interval |= {key: interval[key] + change for key in ("value", "low", "high")}
        return Gate(against=old).outcome(new)["gate"]["passed"]

    assert [passes(change) for change in (-0.1, 0, 0.001, 0.1)] == [True, True, True, False]


def test_the_tests_equal_scipys():
    one, other = torch.randn(5), 2 * torch.randn(8) + 1
    welch = stats.ttest_ind(one, other, equal_var=False).pvalue
    assert unpaired(*map(Interval.of_mean, (one, other))) == pytest.approx(welch, rel=1e-4)
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


def test_labels_keep_only_what_tells_paths_apart():
    assert short_paths(["net /my files/a/w.pt", "net /my files/b/w.pt"]) == [
        "net a/w.pt",
        "net b/w.pt",
    ]
    labels = ["/x/net.py:make /x/y/w.pt, eps 8/255", "timm/resnet18", r"C:\x\w.pt"]
    assert short_paths(labels) == ["net.py:make w.pt, eps 8/255", "timm/resnet18", "w.pt"]
