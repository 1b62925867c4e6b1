"""A run removes or replaces only its own files, and never a result that differs."""

import json
import shutil
from pathlib import Path

import pytest

from selfhealing.harness.runs import runner

pytestmark = pytest.mark.filterwarnings("ignore:the folder's earlier run")
FORMAT_1 = Path(__file__).parents[2] / "stored/format-1"
PLAIN = (
    "--set",
    "defences=[]",
    "--set",
    'attacks=[{name="pgd", steps=2}]',
    "--set",
    "effort=standard",
)


@pytest.fixture(autouse=True)
def _quick_report(monkeypatch):
    monkeypatch.setattr(runner, "write_report", lambda _, path: path.write_text("page"))


def contents(folder):
    files = (each for each in folder.rglob("*") if each.is_file() and each.name[0] != ".")
    found = {each.relative_to(folder).as_posix(): each.read_bytes() for each in files}
    return {name: each for name, each in found.items() if not name.startswith("shards/")}


def test_a_users_files_and_inputs_stay(project, run, command):
    run(*PLAIN, "--save-adversarial")
    own = project / "out/adversarial/row-0.npz"
    status, _, stderr = command(
        "run", project / "exp.toml", "--out", project / "out", "--set", f"data='{own}'"
    )
    assert (status, "this run's input" in stderr, own.exists()) == (2, True, True)
    mine = [project / "out" / name for name in ("adversarial/row-7.txt", ".notes.partial")]
    for each in mine:
        each.write_text("mine")
    run(*PLAIN, "--overwrite")
    assert [each.read_text() for each in mine] == ["mine"] * 2
    assert not own.exists() and not (project / "out/earlier").exists()
    own.write_text("mine")
    arguments = ("run", project / "exp.toml", "--out", project / "out", "--save-adversarial")
    assert (command(*arguments, *PLAIN)[0], own.read_text()) == (2, "mine")


def test_another_run_sets_the_first_aside_whole(project, run):
    run(*PLAIN[2:])
    run(*PLAIN[2:])
    first = contents(project / "out")
    assert not (project / "out/earlier").exists()
    run(*PLAIN)
    assert contents(project / "out/earlier/1") == first
    assert "controllers/pca+riccati.safetensors" in first
    assert not (project / "out/controllers").exists()


@pytest.mark.parametrize("kind", ["robustness", "retention", "requirements"])
def test_a_folder_without_a_list_of_its_files_loses_none(project, run, kind):
    shutil.copytree(FORMAT_1 / kind, project / "out")
    (project / "out/notes.txt").write_text("mine")
    run(*PLAIN)
    assert contents(project / "out/earlier/1") == contents(FORMAT_1 / kind)
    assert (project / "out/notes.txt").read_text() == "mine"


def test_a_list_never_reaches_outside_its_folder(project, run):
    (project / "out").mkdir()
    listed = {"files": {"../set.npz": None, str(project / "exp.toml"): None}}
    (project / "out/.selfhealing-run").write_text(json.dumps(listed))
    run(*PLAIN, "--overwrite")
    assert (project / "set.npz").exists() and (project / "exp.toml").exists()


def test_a_defence_that_hurts_ships_only_by_name(project, command):
    blunt = "defences=[{name='blunt', embedding={name='pca', rank=1}}]"
    harmful = ("--set", blunt, "--set", "threats.0.eps=0.01", "--out", project / "out")
    status, _, stderr = command("run", project / "exp.toml", *harmful, "--require", "robust>=0")
    assert (status, "significantly worse than none" in stderr) == (1, True)
    named = ("--require", "blunt:robust>=0")
    assert command("run", project / "exp.toml", *harmful, *named)[0] == 0
    status, _, stderr = command("export", project / "out")
    assert (status, "name it with --defence" in stderr) == (2, True)
    export = ("export", project / "out", "--defence", "blunt")
    (mine := project / "mine.pt2").write_text("mine")
    assert (command(*export, "--out", mine)[0], mine.read_text()) == (2, "mine")
    assert command(*export)[0] == 0
    assert command("run", project / "exp.toml", *PLAIN, "--out", project / "out")[0] == 0
    assert [each.parent.name for each in (project / "out").rglob("healed.pt2")] == ["1"]


@pytest.mark.parametrize("kind", ["robustness", "retention", "requirements"])
def test_a_format_1_run_folder_opens(kind, command, tmp_path):
    status, shown, stderr = command("report", FORMAT_1 / kind, "--out", tmp_path / "report.html")
    assert status == 0, stderr
    row = json.loads((FORMAT_1 / kind / "results.json").read_text())["rows"][-1]
    assert (row.get("defence") or row.get("policy") or row["trainer"]) in shown
    assert "<img" in (tmp_path / "report.html").read_text()
