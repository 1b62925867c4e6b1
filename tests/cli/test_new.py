import os
import subprocess
import sys

import pytest
import tomli

from selfhealing.api.hooks import HOOKS


@pytest.mark.slow
def test_every_kinds_package_passes_its_own_test_untouched(command, tmp_path):
    for kind in HOOKS:
        name = {"attack": "Target", "model": "none"}.get(kind, f"my_{kind}")  # awkward class names
        assert command("new", kind, name, "--out", tmp_path / kind)[0] == 0
        # What pip would write, without twelve builds.
        project = tomli.loads((tmp_path / kind / "pyproject.toml").read_text())["project"]
        ((point, module),) = project["entry-points"]["selfhealing"].items()
        (info := tmp_path / kind / f"src/{module}-0.1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: 0.1.0\n")
        (info / "entry_points.txt").write_text(f"[selfhealing]\n{point} = {module}\n")
    paths = os.pathsep.join(str(tmp_path / kind / "src") for kind in HOOKS)
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert f"{len(HOOKS)} passed" in ran.stdout, ran.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("atack", "mine"), "did you mean 'attack'"),
        (("attack", "../mine"), "letters, digits and hyphens"),
        (("attack", "PGD"), "belongs to selfhealing"),
        (("attack", "mine"), "isn't empty"),
    ],
)
def test_a_bad_request_writes_nothing(command, tmp_path, arguments, cause):
    (tmp_path / "README.md").write_text("mine")
    status, _, stderr = command("new", *arguments, "--out", tmp_path)
    assert (status, cause in stderr) == (2, True)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]
