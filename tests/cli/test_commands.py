import json
import os
import subprocess
import sys

import pytest
import tomli

from selfhealing._internal.registry.lookup import installed
from selfhealing.harness.runs.source import locate, read_settings

PLUGIN = """
from selfhealing import Ref, hookimpl

@hookimpl
def register_attacks():
    yield Ref("theirs", "their_module:Absent", "From another package")
    yield Ref("needy", "their_module:Needy", needs=("absent_package",), install="pip install it")
    yield Ref("pgd", "their_module:Usurper")
"""


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=os.environ | environment
    )


@pytest.mark.parametrize(
    "arguments", [["--help"], ["run", "--help"], ["list"], ["plugins"], ["show", "digits"]]
)
def test_quick_commands_import_no_torch(arguments):
    done = python("-X", "importtime", "-m", "selfhealing", *arguments)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "typer" in imported, "torch" in imported) == (0, True, False)


@pytest.mark.parametrize("name", installed().entries["experiment"])
def test_every_built_in_experiment_reads_back_as_shown(name, command, tmp_path):
    status, text, _ = command("show", name)
    (tmp_path / "copy.toml").write_text("\ufeff" + text, encoding="utf-8", newline="\r\n")
    assert status == 0
    assert tomli.loads(text)["description"] in command("list")[1]
    assert read_settings(tmp_path / "copy.toml") == read_settings(locate(name))


@pytest.mark.slow
def test_every_built_in_plugin_loads_and_lists_its_options(command):
    found = {
        (each["kind"], each["name"]): each for each in json.loads(command("plugins", "--json")[1])
    }
    assert [key for key, each in found.items() if "broken" in each["problem"]] == []
    assert found["controller", "riccati"]["options"]["c"]["default"] == 0.001
    assert not installed().problems


@pytest.mark.slow
def test_other_packages_plugins_are_listed_and_a_broken_one_stops_nothing(tmp_path):
    (tmp_path / "their_module.py").write_text(PLUGIN)
    (info := tmp_path / "their_package-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: their-package\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[selfhealing]\ngood = their_module\nbad = no_module\n")
    done = python("-m", "selfhealing", "plugins", "attacks", "--json", PYTHONPATH=str(tmp_path))
    found = {each["name"]: each for each in json.loads(done.stdout)}
    assert (found["theirs"]["origin"], found["pgd"]["origin"]) == ("their-package", "selfhealing")
    assert "is broken: AttributeError" in found["theirs"]["problem"]
    assert found["needy"]["problem"] == "Not installed: pip install it"
    assert "(no_module) is broken" in done.stderr
    assert "'pgd' belongs to selfhealing" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "digit"], "did you mean 'digits'?"),
        (["run", "absent.toml"], "no experiment file"),
        (["plugins", "atack"], "did you mean 'attack'?"),
        (["report", "."], "holds no finished run"),
    ],
)
def test_a_wrong_name_gets_one_line(command, arguments, cause):
    status, _, stderr = command(*arguments)
    assert (status, stderr.count("\n"), cause in stderr) == (2, 1, True)
