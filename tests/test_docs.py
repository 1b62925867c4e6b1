"""The manual's examples: Python and `console` blocks run, and TOML blocks are checked."""

import inspect
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import selfhealing as sh
from selfhealing._registry.lookup import installed
from selfhealing.harness.runs.runner import read_experiment

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: blocks
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (blocks := re.findall(r"```(python|toml|console)\n(.*?)```", page.read_text("utf-8"), re.S))
}


def customers(command):
    """What retention.md's Python reads: a table, and a short run on it."""
    spend = np.random.default_rng(0).normal(size=80)
    table = pd.DataFrame({"spend": spend, "renewed": spend > 0, "region": ["east", "west"] * 40})
    table.to_csv("customers.csv", index=False)
    table.to_csv("new.csv", index=False)
    short = ["policies=['optimal-control']", "seeds=2", "horizon=2", "steps=8", "yardstick=false"]
    assert command("run", "customers.toml", *(f"--set={each}" for each in short))[0] == 0


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_work(page, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(installed().entries, "attack", dict(installed().entries["attack"]))
    monkeypatch.setattr(installed(), "sources", {})
    names = {"sh": sh}
    for language, code in PAGES[page]:
        named = re.match(r"# (\w+\.(?:py|toml))\n", code)
        (file := Path(named[1] if named else "block")).write_text(code, "utf-8")
        if language == "toml":
            assert read_experiment(file).kind
        elif language == "console":
            status, _, stderr = command(*shlex.split(code)[1:])
            assert status == 0, stderr
        elif not named:
            if "runs/customers" in code:
                customers(command)
            exec(code, names)


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in sh.__all__ if f"\n## {name}\n" not in page] == []


@pytest.mark.parametrize("name", ["heal", "evaluate"])
def test_a_docstring_explains_every_argument(name):
    function = getattr(sh, name)
    arguments = inspect.signature(function).parameters
    assert [each for each in arguments if f" {each}: " not in function.__doc__] == []


def test_the_architecture_page_cites_files_that_exist():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", page)
    assert paths
    assert [each for each in paths if not (ROOT / "src/selfhealing" / each).exists()] == []
