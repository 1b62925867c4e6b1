"""The manual's examples run, and print what the pages show. TOML blocks are checked.

`SELFHEALING_DOCS=write pytest -m "" tests/test_docs.py` writes the outputs and pictures anew.
"""

import inspect
import os
import re
import shlex
import shutil
import textwrap
from difflib import SequenceMatcher
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import selfhealing as sh
from benchmarks import figures
from docs import generate
from selfhealing._internal.registry.lookup import installed
from selfhealing.harness.runs.runner import read_experiment

ROOT = Path(__file__).parents[1]
WRITE = os.environ.get("SELFHEALING_DOCS") == "write"
EXAMPLE = re.compile(r"```(python|toml|console)\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.S)
QUICK = {"experiments.md", "reports.md", "threats.md"}
PAGES = [
    pytest.param(page, id=page.name, marks=[] if page.name in QUICK else pytest.mark.slow)
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if EXAMPLE.search(page.read_text("utf-8"))
]


@pytest.fixture
def provide(request, command, real_data, monkeypatch):
    """Puts in the working folder what a page asks its reader to have."""

    def files(code):
        if "runs/customers" in code:
            spend = np.random.default_rng(0).normal(size=80)
            table = pd.DataFrame({"spend": spend, "renewed": spend > 0, "region": ["a", "b"] * 40})
            table.to_csv("customers.csv", index=False)
            table.to_csv("new.csv", index=False)
            short = ["policies=['erm']", "seeds=2", "horizon=2", "steps=8", "yardstick=false"]
            assert command("run", "customers.toml", *(f"--set={each}" for each in short))[0] == 0
        if "adult.data" in code:
            shutil.copytree(real_data("adult"), ".", dirs_exist_ok=True)
        if "--model resnet20" in code:
            shutil.copy(
                request.getfixturevalue("real_models") / "resnet20/resnet20-12fca82f.th", "."
            )
            Path("cifar-10-batches-bin").symlink_to(real_data("cifar-10-batches-bin").resolve())
            monkeypatch.setenv("SELFHEALING_DATA", str(Path.cwd()))

    return files


def wrapped(printed):
    """Sentences fit the page's width, and tables stay as they are."""
    lines = [line.rstrip() for line in printed.strip("\n").splitlines()]
    return "".join(
        f"{each if re.search('  |─', each) else textwrap.fill(each, 88)}\n" for each in lines
    )


def assert_alike(shown, printed):
    """Other hardware trains other weights, so the figures and the worst class may move a little."""
    words = [re.findall(r"[A-Za-z]+", each) for each in (shown, printed)]
    assert words[0][:3] == words[1][:3], printed
    assert SequenceMatcher(None, *words, autojunk=False).ratio() > 0.75, printed
    first = [[float(n) for n in re.findall(r"([\d.]+)%", each)[:2]] for each in (shown, printed)]
    assert first[1] == pytest.approx(first[0], abs=8), printed


def write(page, outputs, pictures):
    text = page.read_text("utf-8")
    for old, new in outputs.items():
        text = text.replace(old, new + "```")
    page.write_text(text, "utf-8")
    for each in pictures:
        shutil.copy(each, ROOT / f"docs/images/tutorial-{each.name}")


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_work(page, command, provide, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for kind in installed().entries:
        monkeypatch.setitem(installed().entries, kind, dict(installed().entries[kind]))
    monkeypatch.setattr(installed(), "sources", {})
    names, text, outputs = {"sh": sh}, page.read_text("utf-8"), {}
    for example in EXAMPLE.finditer(text):
        language, code, shown = example.groups()
        named = re.match(r"# (\w+\.(?:py|toml))\n", code)
        (file := Path(named[1] if named else "block")).write_text(code, "utf-8")
        provide(code)
        if language == "toml":
            assert read_experiment(file).kind
        elif language == "console":
            status, printed, stderr = command(*shlex.split(code.replace("\\\n", ""))[1:])
            assert status == 0, stderr
        elif not named:
            exec(code, names)
            printed = capsys.readouterr().out
        if shown is not None and WRITE:
            outputs[example[0]] = example[0][: example.start(3) - example.start()] + wrapped(
                printed
            )
        elif shown is not None:
            assert_alike(shown, printed)
    plt.close("all")
    shown = re.findall(r"\(images/tutorial-([\w.-]+)\)", text)
    pictures = [next(Path().rglob(name)) for name in shown]
    if WRITE:
        write(page, outputs, pictures)


def test_the_results_pages_hold_the_stored_tables():
    pages = {page: page.read_text("utf-8") for page in ROOT.glob("docs/*.md")}
    assert {name for text in pages.values() for name in figures.PLACE.findall(text)} == {
        *figures.TABLES
    }
    assert [page.name for page, text in pages.items() if figures.with_tables(page) != text] == []
    stored = {name: (figures.RESULTS / f"{name}.md").read_text("utf-8") for name in figures.TABLES}
    assert [name for name, text in stored.items() if text.count("\n|") < 2] == []  # with no rows


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in sh.__all__ if f"\n## {name}\n" not in page] == []


def test_the_reference_has_every_claim_with_its_corrections():
    page = "\n".join(generate.claims())
    assert [name for name in installed().entries["claim"] if f"## {name}\n" not in page] == []
    assert "Correction: Pinsker's inequality has a factor √2" in page


def test_the_reference_explains_every_key_of_an_experiment():
    rows = [line for line in generate.experiment_keys() if line.startswith("| `")]
    assert any("`fit_samples`" in row for row in rows)
    assert [row for row in rows if row.endswith("|  |")] == []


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
