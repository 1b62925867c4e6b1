"""A figure is brute force's, however the model is handed over, in any row order and batch size."""

import json
from itertools import product

import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
import xgboost
from converters import save_as_onnx
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVC
from torch import nn

import selfhealing as sh

SEEDS, EPS, TESTED = range(2), 0.5, 24
JOBS = [f"job {number}" for number in range(12)]


class Linear(nn.Linear):
    """A fitted machine's own scores, and if asked a side output that comes first."""

    def __init__(self, weight, bias, named=False):
        super().__init__(2, 1)
        self.weight.data, self.bias.data = torch.tensor(weight), torch.tensor(bias)
        self.named = named

    def forward(self, x):
        return (
            {"side": -x[:, :1], "logits": super().forward(x)} if self.named else super().forward(x)
        )


def in_python(model, x, y, **options):
    def robust(order, batch_size):
        rows = x.iloc[order] if isinstance(x, pd.DataFrame) else x[order]
        result = sh.evaluate(
            model, (rows, y[order]), batch_size=batch_size, effort="quick", **options
        )
        if result.certified:
            assert result.samples["certified"].equals(result.samples["robust"])
        return result.samples["robust"].tolist()

    return robust


def by_command(command, file, x, y):
    def robust(order, batch_size):
        rows, out = file.with_name("rows.csv"), file.with_name(f"out{batch_size}")
        pd.DataFrame(x, columns=["a", "b"]).assign(label=y).iloc[order].to_csv(rows, index=False)
        data = "--data", "table", f"--set=data.path={rows}", "--set=data.label=label"
        sizes = "--eps", EPS, "--effort=quick", "--batch-size", batch_size or 64
        status, _, stderr = command("evaluate", "--model", file, *data, *sizes, "--out", out)
        assert status == 0, stderr
        return [json.loads(line)["robust"] for line in (out / "samples.jsonl").open()]

    return robust


def assert_is_brute_forces(robust, survives):
    assert 0 < survives.sum() < len(survives)
    assert robust(np.arange(len(survives)), None) == survives.tolist()
    order = np.random.permutation(len(survives))
    assert robust(order, 16) == survives[order].tolist()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "form", ["module", "function", "estimator", "sparse", "onnx", "pt2", "command"]
)
def test_a_linear_model_has_its_exact_figure_in_every_form(form, seed, tmp_path, command):
    random = np.random.default_rng(seed)
    x = (20 + random.normal(size=(80, 2)) * [1, 3]).astype("f")
    y = ((x - 20) @ random.uniform(0.3, 1, 2) + 0.3 * random.normal(size=80) > 0).astype(int)
    machine, (x, y) = SVC(kernel="linear").fit(x, y), (x[:TESTED], y[:TESTED])
    corners = [x + np.float32(step) for step in product([-EPS, EPS], repeat=2)]
    survives = np.all([machine.predict(each) == y for each in corners], 0)
    weights = machine.coef_.astype("f"), machine.intercept_.astype("f")
    model = {"module": Linear(*weights), "function": machine.decision_function}.get(form, machine)
    if form == "sparse":
        model, x = SVC(kernel="linear").fit(sparse.csr_matrix(x), y), sparse.csr_matrix(x)
        survives = np.all([model.predict(each) == y for each in corners], 0)
    elif form == "onnx":
        model = save_as_onnx(machine, x, tmp_path / "m.onnx")
    elif form in ("pt2", "command"):
        source, free = Linear(*weights, named=form == "pt2"), ({0: torch.export.Dim("rows")},)
        program = torch.export.export(source, (torch.from_numpy(x),), dynamic_shapes=free)
        torch.export.save(program, model := tmp_path / "m.pt2")
    robust = in_python(model, x, y, eps=EPS, bounds=None)
    assert_is_brute_forces(
        by_command(command, model, x, y) if form == "command" else robust, survives
    )


def sparse_pipeline(**small):
    columns = make_column_transformer((OneHotEncoder(), ["job"]), remainder="passthrough")
    return make_pipeline(columns, xgboost.XGBClassifier(**small))


SMALL = {"n_estimators": 8, "learning_rate": 0.5, "max_depth": 3, "n_jobs": 1}
TREES = {
    "a sparse pipeline": lambda: sparse_pipeline(**SMALL),
    "xgboost": lambda: xgboost.XGBClassifier(**SMALL, enable_categorical=True),
    "raw logits": lambda: xgboost.XGBClassifier(
        **SMALL, enable_categorical=True, objective="binary:logitraw"
    ),
    "lightgbm": lambda: lightgbm.LGBMClassifier(**SMALL, verbose=-1, min_data_per_group=5),
    "histogram": lambda: HistGradientBoostingClassifier(max_iter=8, learning_rate=0.5),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", TREES)
def test_trees_equal_brute_force_on_a_table_with_zeros_and_categories(kind, seed):
    """Values are multiples of a quarter, so steps of an eighth reach every side of every split."""
    random = np.random.default_rng(seed)
    gain = random.integers(-12, 13, 600) / 4 * (random.random(600) < 0.8)
    frame = pd.DataFrame({"gain": gain, "job": pd.Categorical(random.choice(JOBS, 600))})
    rare = frame["job"] == random.choice(JOBS)
    y = ((gain == 0) | (gain + 3 * rare + 0.3 * random.normal(size=600) > 1.5)).to_numpy(int)
    model, rows = TREES[kind]().fit(frame, y), np.flatnonzero(~rare)[:TESTED]
    test, jobs = frame.iloc[rows].astype({"job": str}).astype({"job": "category"}), seed % 2
    variants = [
        frame.iloc[rows].assign(gain=test["gain"] + step, **({"job": job} if job else {}))
        for step, job in product(np.linspace(-EPS, EPS, 9), JOBS if jobs else [None])
    ]
    answers = model.predict(pd.concat(variants).astype(frame.dtypes)).reshape(-1, TESTED)
    eps = {"gain": EPS, **({"job": "any"} if jobs else {})}
    assert_is_brute_forces(in_python(model, test, y[rows], eps=eps), (answers == y[rows]).all(0))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("threat", ["disturbances", "gaussian-noise", lambda x: x.roll(1, 0)])
def test_a_corruption_meets_a_sorted_table_as_it_does_a_shuffled_one(threat, seed):
    """It may take spreads and cells from the other rows, so those must be of every class."""
    torch.manual_seed(seed)
    y, order = torch.arange(1030) // 515, torch.randperm(1030)
    x = 0.25 + 0.5 * y[:, None] + 0.05 * torch.randn(1030, 2).clamp(-3, 3)
    model = Linear([[1.0, 1.0]], [-1.0])
    in_order = sh.evaluate(model, (x, y), threat=threat)
    shuffled = sh.evaluate(model, (x[order], y[order]), threat=threat, batch_size=7)
    assert shuffled.robust == in_order.robust
    assert shuffled.adversarial.equal(in_order.adversarial[order])
    assert not callable(threat) or in_order.robust.value == pytest.approx(0.5, abs=0.05)
