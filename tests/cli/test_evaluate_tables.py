"""The command on a table: a trained model gets the values that it was trained on."""

import json

import numpy as np
import pandas as pd
import pytest
import safetensors.torch

from selfhealing.harness.core.storage import Record

MODEL = """
import torch

def build():
    model = torch.nn.Linear(3, 1)
    model.weight.data = torch.tensor([[1.0, 1e-6, 4.0]])
    model.bias.data = torch.tensor([-50.0])
    return model
"""


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"age": random.integers(18, 70, 60), "pay": random.uniform(0, 9e6, 60)})
    frame["owner"] = random.random(60) < 0.5
    frame["Target"] = (lead(frame) > 0).astype(int)
    frame.to_csv("rows.csv", index=False)
    return frame


def lead(frame):
    return frame["age"] + 1e-6 * frame["pay"] + 4 * frame["owner"] - 50


@pytest.fixture
def evaluate(command):
    def row(*arguments, model="model.py:build"):
        status, shown, stderr = command(
            "evaluate", "--model", model, *arguments, "--effort", "quick", "--json"
        )
        return stderr if status else json.loads(shown)["rows"][0]

    return row


@pytest.mark.parametrize(
    "data", [["rows.csv"], ["table", "--set", "data.path=rows.csv", "--set", "data.label=target"]]
)
def test_a_trained_model_gets_every_row_as_it_is(rows, evaluate, data):
    row = evaluate("--data", *data, "--eps", "{age=5}")
    assert (row["clean"]["value"], row["clean"]["n"]) == (1, 60)
    assert row["robust"]["value"] == (lead(rows).abs() > 5).mean()


def test_a_cell_that_is_no_number_is_refused_with_its_place(rows, evaluate):
    rows.assign(owner="yes").to_csv("names.csv", index=False)
    rows.assign(pay=rows["pay"].mask(rows.index == 3)).to_csv("gaps.csv", index=False)
    rows.rename(columns={"Target": "rich"}).to_csv("other.csv", index=False)
    causes = {"names": "'owner' row 2 has 'yes'", "gaps": "'pay' row 5 is empty"}
    for name, cause in {**causes, "other": "--set data.label="}.items():
        assert cause in " ".join(evaluate("--data", f"{name}.csv", "--eps", 1).split())


def test_a_runs_weights_bring_its_encoding_to_another_file(rows, evaluate, command, tmp_path):
    """The older rows alone have another mean, and one category fewer."""
    rows["owner"] = np.where(rows["age"] > 40, "yes", "no")
    rows.to_csv("rows.csv", index=False)
    (older := rows[(rows["age"] > 40)]).to_csv("older.csv", index=False)
    (tmp_path / "exp.toml").write_text(
        "data = 'rows.csv'\nmodel = 'mlp'\ndefences = []\nthreats = [{eps = {age = 0}}]"
    )
    assert command("run", "exp.toml", "--out", "run")[0] == 0
    answers = []
    for name in ("rows", "older"):
        given = "--weights", "run/model.safetensors", "--data", f"{name}.csv", "--out", name
        evaluate(*given, "--eps", "{age=0}", model="mlp")
        answers.append(pd.read_json(f"{name}/samples.jsonl", lines=True)["margin"].to_numpy())
    assert answers[1] == pytest.approx(answers[0][older.index], abs=1e-4)
    Record(safetensors.torch.load_file("run/model.safetensors")).write(tmp_path / "old.safetensors")
    given = "--weights", "old.safetensors", "--data", "rows.csv", "--eps", "{age=0}"
    assert "`encode`" in evaluate(*given, model="mlp")
    assert evaluate(*given, "--set", "data.encode=true", model="mlp")["clean"]["n"] == 12
