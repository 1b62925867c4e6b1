import json

import pytest
from safetensors.torch import load_file

from selfhealing._internal.registry.lookup import build
from selfhealing.harness.requirements import study
from selfhealing.plugins.models.small import MLP

BLOBS = """
kind = "requirements"
data = { name = "two-blobs", size = 200, group_is_feature = true }
model = { name = "mlp", hidden = [] }
trainers = ["primal-dual", "resilient", "erm"]
training = { epochs = 2, overtime = 0 }
levels = [0.2]
requirements = [
  { name = "rate-disparity", level = 0.05 },
  { name = "counterfactual", column = "group", level = 0.001 },
]
"""


def run(command, experiment, folder, *settings):
    options = [text for each in settings for text in ("--set", each)]
    status, out, err = command("run", experiment, "--out", folder, "--json", *options)
    assert status == 0, err
    return json.loads(out)


@pytest.fixture
def blobs(tmp_path):
    (tmp_path / "blobs.toml").write_text(BLOBS)
    return tmp_path / "blobs.toml"


@pytest.mark.slow
def test_a_run_reports_every_trainer_and_resumes(command, blobs, tmp_path, monkeypatch):
    results = run(command, blobs, tmp_path / "run")
    titles = [row["trainer"] for row in results["rows"]]
    assert titles == ["primal-dual", "resilient", "erm", "level 0.2", "unconstrained"]
    assert results["rows"][3]["requirements"][0]["level"] == 0.2
    page = (tmp_path / "run/report.html").read_text()
    for title in ("over time", "The trade-off", "largest multipliers"):
        assert title in page

    data = build("dataset", {"name": "two-blobs", "size": 200, "group_is_feature": True}).load()
    model, (x, y) = MLP(hidden=()).build(data), data.test.take()
    model.load_state_dict(load_file(tmp_path / "run" / results["rows"][0]["model"]))
    accuracy = (model(x).argmax(1) == y).double().mean().item()
    assert accuracy == pytest.approx(results["rows"][0]["accuracy"]["held_out"]["value"])

    monkeypatch.setattr(study, "_fit", lambda *_: pytest.fail("trained again"))
    assert run(command, blobs, tmp_path / "run") == results


@pytest.mark.slow
def test_the_trainer_serves_in_a_robustness_experiment(command, tmp_path):
    (tmp_path / "robust.toml").write_text(
        'data = "digits"\nmodel = "mlp"\nsamples = 60\ndefences = []\ncurve = false\n'
        'attacks = ["pgd"]\nthreats = [{ eps = 0.15 }]\n'
        '[trainer]\nname = "primal-dual"\nepochs = 12\nlearning_rate = 0.01\novertime = 0\n'
        'requirements = [{ name = "dale", eps = 0.15, steps = 3, level = 0.2 }]\n'
    )
    with pytest.warns(UserWarning, match="not met: the loss within linf 0.15"):
        bound = run(command, tmp_path / "robust.toml", tmp_path / "bound")
    free = run(
        command,
        tmp_path / "robust.toml",
        tmp_path / "free",
        "trainer.dual_rate=0",
        "trainer.tolerance=99",
    )
    assert bound["rows"][0]["robust"]["value"] > free["rows"][0]["robust"]["value"] + 0.1


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("training.epoch=3", "none of the trainers has the option 'epoch'"),
        ("trainers=['penalty', 'penalty']", "give each a `title`"),
        ("requirements=[]", "needs `requirements`"),
        ("data.group_is_feature=false", "set group_is_feature = true"),
        ("labelled=10", "erm would see hidden labels"),
        ("rho=0.1", "rho needs a `threat`"),
        ("navigation.levels.A=0.1", "no meaning beside `navigation`"),
    ],
)
def test_a_wrong_experiment_is_refused(command, blobs, tmp_path, setting, message):
    status, _, err = command("run", blobs, "--out", tmp_path / "run", "--set", setting)
    assert status == 2
    assert message in err


@pytest.mark.slow
def test_another_function_is_never_answered_from_the_store(command, tmp_path, monkeypatch):
    (tmp_path / "house_rules.py").write_text(
        "def easy(model, x, y):\n    return -1 - model(x).abs().mean()\n"
        "def impossible(model, x, y):\n    return 1 + model(x).abs().mean()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    (experiment := tmp_path / "exp.toml").write_text(BLOBS)

    def met(rule):
        wanted = f"requirements=[{{name='function', function='house_rules:{rule}', title='rule'}}]"
        changes = [wanted, "trainers=['primal-dual']", "levels=[]", "confidence=false"]
        return run(command, experiment, tmp_path / "out", *changes)["rows"][0]["met"]

    assert [met("easy"), met("impossible"), met("easy")] == [True, False, True]
