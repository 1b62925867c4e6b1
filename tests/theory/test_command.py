"""`selfhealing verify`, as a user runs it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from selfhealing._internal.registry.lookup import installed
from selfhealing.plugins.controllers.gains import Greedy, Riccati
from selfhealing.plugins.controllers.lqr import Feedback
from selfhealing.plugins.embeddings.pca import Subspace
from selfhealing.plugins.embeddings.tucker import ModeSubspaces

MANUAL = (Path(__file__).parents[2] / "docs" / "theory.md").read_text(encoding="utf-8")


def test_json_is_alone_on_stdout(command):
    status, out, err = command("verify", "running-loss", "Euler_Error", "--examples", 20, "--json")
    loss, euler = json.loads(out)
    assert status == 0
    assert "Checking claims" in err
    assert (loss["id"], loss["status"], loss["examples"]) == ("running-loss", "holds-corrected", 20)
    assert (euler["source"], euler["status"]) == ("Theorem 2.1.1", "holds")
    assert 0 <= loss["error"] < 1e-9
    assert 0 < euler["slack"] < 1


def test_text_shows_the_counterexample_and_the_correction(command):
    _, out, _ = command("verify", "running-loss", "--examples", 5)
    assert "Counter-example: an entry of the control is" in out
    assert "c = 1\n" in out
    assert "Correction: Restore the ½" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["linear-eror"], "did you mean 'linear-error'?"),
        (["--examples", 0], "--examples must be at least 1"),
        (["--seed", -1], "--seed at least 0"),
        (["--out", __file__], "is a file"),
    ],
)
def test_bad_input_is_one_line(command, arguments, message):
    status, out, err = command("verify", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_seed_decides_the_run_and_nothing_is_left_behind(command, tmp_path):
    options = ["--examples", "40", "--json", "--seed"]
    alone = [sys.executable, "-m", "selfhealing", "verify", "pid-loss", *options, "7"]
    fresh = subprocess.run(alone, cwd=tmp_path, capture_output=True, check=True).stdout
    state = torch.get_rng_state()
    together = json.loads(command("verify", "optimal-vs-greedy", "pid-loss", *options, 7)[1])
    assert json.loads(fresh) == together[1:]
    assert json.loads(command("verify", "pid-loss", *options, 8)[1]) != together[1:]
    assert torch.equal(state, torch.get_rng_state())
    assert list(tmp_path.iterdir()) == []


def test_listing_claims_imports_no_torch():
    code = (
        "import sys, selfhealing.cli.main, selfhealing.theory as theory;"
        "assert list(theory.register_claims()) and 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.slow
def test_the_page_has_the_three_plots(command, tmp_path):
    claims = ["linear-error", "margin-ratio", "riccati-lambda"]
    assert command("verify", *claims, "--examples", 2, "--out", tmp_path / "new")[0] == 0
    page = (tmp_path / "new" / "theory.html").read_text(encoding="utf-8")
    assert page.count("data:image/png") == 3
    assert all(each in page for each in ("Error by depth", "mean margin ratio", "λ by layer"))


@pytest.mark.parametrize("factor", [0.99, 1.01])
@pytest.mark.parametrize(
    ("owner", "method", "claim"),
    [
        (Greedy, "gains", "linear-error"),
        (Riccati, "gains", "riccati-error"),
        (Riccati, "lambdas", "riccati-lambda"),
        (Feedback, "steer", "riccati-equation"),
        (Subspace, "forward", "margin-ratio"),
        (ModeSubspaces, "forward", "projection"),
    ],
)
def test_one_percent_in_shipped_code_fails(monkeypatch, command, owner, method, claim, factor):
    shipped = getattr(owner, method)

    def changed(*arguments):
        found = shipped(*arguments)
        return [factor * each for each in found] if isinstance(found, list) else factor * found

    monkeypatch.setattr(owner, method, changed)
    status, out, _ = command("verify", claim, "--examples", 20, "--json")
    assert status == 1
    assert any(each.endswith("is false") for each in json.loads(out)[0]["problems"])


def test_the_manuals_example_is_a_working_claim(monkeypatch, command, tmp_path):
    code = MANUAL.split("```python")[-1].split("```")[0]
    (tmp_path / "split.py").write_text(code, encoding="utf-8")
    monkeypatch.setitem(installed().entries, "claim", {})
    installed().add_file(tmp_path / "split.py")
    status, out, _ = command("verify", "--json")
    assert (status, [each["status"] for each in json.loads(out)]) == (0, ["holds-corrected"])
