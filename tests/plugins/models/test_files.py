"""ONNX and .pt2 files, functions and estimators, against the models that they came from."""

import io
import json
import pickle
import zipfile

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import selfhealing as sh


@pytest.fixture(scope="module")
def data(digits):
    return digits.test.take(slice(60))


def written(model, path, example, fixed=False):
    shapes = None if fixed else ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (example,), dynamic_shapes=shapes)
    if path.suffix == ".pt2":
        torch.export.save(program, path)
    else:
        torch.onnx.export(program, (), path, dynamo=True, verbose=False)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(("name", "fixed"), [("m.onnx", False), ("m.pt2", False), ("m.pt2", True)])
def test_a_file_falls_as_its_source_does(cnn, data, tmp_path, name, fixed):
    file = written(nn.Sequential(cnn, nn.Softmax(1)).eval(), tmp_path / name, data[0][:16], fixed)
    expected, result = (sh.evaluate(m, data, eps=0.08, effort="quick") for m in (cnn, file))
    assert result.samples["robust"].equals(expected.samples["robust"])
    assert result.trusted
    assert "all met exact gradients" in result.checked


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Hardswish())
        self.down.extend([nn.MaxPool2d(2), nn.ConvTranspose2d(4, 4, 2, 2), nn.GroupNorm(2, 4)])
        self.down.extend([nn.Upsample(scale_factor=2, mode="bilinear"), nn.AvgPool2d(4)])
        self.attend = nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True)
        self.shift = torch.arange(4.0)

    def forward(self, x):
        x = nn.functional.pad(self.down(x)[:, :, ::2], (1, 0))
        first, second = self.attend(x.flatten(2).transpose(1, 2)).chunk(2, 1)
        return torch.cat([first.amax(1), second.clamp(-1, 1).mean(1) + self.shift], 1)


@pytest.mark.parametrize("name", ["m.onnx", "m.pt2"])
def test_the_graph_gives_its_sources_scores_and_gradient(data, tmp_path, name):
    model, x = Varied().eval(), data[0][:5].clone().requires_grad_()
    loaded = sh.pretrained(written(model, tmp_path / name, data[0][:3]))
    torch.testing.assert_close(loaded(x), model(x), atol=1e-4, rtol=0)
    slopes = [torch.autograd.grad(m(x)[:, ::3].sum(), x)[0] for m in (loaded.twin or loaded, model)]
    torch.testing.assert_close(*slopes, atol=1e-4, rtol=0)


def test_an_operator_without_a_conversion_is_attacked_by_scores(tmp_path, command):
    weight, make = np.random.randn(2, 5).astype("f"), onnx.helper
    options = {"coefficients": weight.ravel().tolist(), "targets": 2, "domain": "ai.onnx.ml"}
    ends = [[make.make_tensor_value_info(n, 1, [None, k])] for n, k in (("x", 5), ("y", 2))]
    graph = make.make_graph([make.make_node("LinearRegressor", ["x"], ["y"], **options)], "", *ends)
    sets = [make.make_opsetid("", 17), make.make_opsetid("ai.onnx.ml", 1)]
    onnx.save(make.make_model(graph, opset_imports=sets, ir_version=8), tmp_path / "m.onnx")
    x, slope = np.random.randn(80, 5).astype("f"), weight[1] - weight[0]
    np.savez(tmp_path / "d.npz", x=x, y=(x @ slope > 0).astype(int))
    files = "--model", tmp_path / "m.onnx", "--data", tmp_path / "d.npz", "--out", tmp_path / "out"
    status, shown, stderr = command("evaluate", *files, "--eps", 0.2, "--bounds", "none", "--json")
    assert status == 0, stderr
    (row,) = json.loads(shown)["rows"]
    assert row["robust"]["value"] == (np.abs(x @ slope) > 0.2 * np.abs(slope).sum()).mean()
    assert "no version of LinearRegressor" in shown


@pytest.mark.slow
def test_a_quantised_file_falls_to_what_breaks_its_source(mlp, data, tmp_path):
    source, file = written(mlp, tmp_path / "m.onnx", data[0][:4]), tmp_path / "int8.onnx"
    graph = onnx.load(source)
    del graph.graph.value_info[:]  # the quantiser transposes weights, and keeps their old shapes
    quantize_dynamic(graph, file)
    found = sh.evaluate(mlp, data, eps=0.08, effort="quick").adversarial
    result = sh.evaluate(file, data, eps=0.08, effort="quick")
    assert result.samples["robust"].sum() <= (sh.pretrained(file)(found).argmax(1) == data[1]).sum()
    assert "cascade (BPDA)" in set(result.samples["broken_by"])


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def rewritten(file, change):
    with zipfile.ZipFile(file) as archive:
        parts = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return file


@pytest.mark.parametrize("place", ["pickle", "target", "file operator", "expression"])
def test_no_code_in_a_pt2_file_is_run(mlp, data, tmp_path, place):
    mark, file = tmp_path / "ran", written(mlp, tmp_path / "m.pt2", data[0][:4])
    torch.save(Touches(mark), payload := io.BytesIO(), pickle_module=pickle)
    linear, call = (
        b"torch.ops.aten.linear.default",
        f"open({str(mark)!r}, 'w') and Symbol(".encode(),
    )
    changes = {
        "pickle": lambda name, raw: payload.getvalue() if name.endswith(".pt") else raw,
        "target": lambda _, raw: raw.replace(linear, b"torch.os.system"),
        "file operator": lambda _, raw: raw.replace(linear, b"torch.ops.aten.from_file.default"),
        "expression": lambda _, raw: raw.replace(b"Symbol(", call),
    }
    rewritten(file, changes[place])
    if place == "expression":
        assert sh.pretrained(file)(data[0]).equal(mlp(data[0]))
    else:
        with pytest.raises(sh.InputError, match=r"could run code|only torch's operators"):
            sh.evaluate(file, data, eps=0.1)
    assert not mark.exists()


def calling(file, target, **arguments):
    """Rewrite the file's one node as a call of `target` on the input, with these arguments."""

    def change(name, raw):
        if not name.endswith("models/model.json"):
            return raw
        (node,) = (program := json.loads(raw))["graph_module"]["graph"]["nodes"]
        node["target"] = f"torch.ops.aten.{target}"
        node["inputs"][1:] = [{"name": key, "arg": each} for key, each in arguments.items()]
        return json.dumps(program).encode()

    return rewritten(file, change)


SIZE = {"as_ints": [3, 2]}


@pytest.mark.parametrize(
    ("target", "arguments", "cause"),
    [
        (
            "_reshape_alias.default",
            {"size": SIZE, "stride": {"as_ints": [2**40, 1]}},
            "_reshape_alias",
        ),
        ("as_strided.default", {"size": SIZE, "stride": {"as_ints": [2**62, 1]}}, "outside its"),
        ("clone.default", {"memory_format": {"as_int": 4}}, "no valid memory_format"),
        ("relu.out", {}, "relu.out"),
        ("add.t", {}, "add.t"),
    ],
)
def test_an_operator_that_trusts_its_arguments_is_refused(tmp_path, target, arguments, cause):
    file = calling(written(nn.ReLU(), tmp_path / "m.pt2", torch.rand(3, 2)), target, **arguments)
    with pytest.raises(sh.InputError, match=cause):
        sh.evaluate(file, (torch.rand(3, 2), [0, 1, 0]), eps=0.1)


class Recurring(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.cell = (
            nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True),
            nn.GRUCell(6, 2),
        )

    def forward(self, x):
        return self.cell(self.layer(torch.fft.rfft(x).abs())[0][:, -1])


def test_recurrent_layers_run_where_their_sizes_fit(tmp_path):
    model, x = Recurring().eval(), torch.rand(3, 5, 6)
    file = written(model, tmp_path / "m.pt2", x, fixed=True)
    torch.testing.assert_close(sh.pretrained(file)(x), model(x))
    rewritten(
        file,
        lambda _, raw: raw.replace(
            b'_layers", "arg": {"as_int": 2', b'_layers", "arg": {"as_int": 3'
        ),
    )
    with pytest.raises(sh.InputError, match="sizes or types don't fit"):
        sh.pretrained(file)(x)


@pytest.mark.parametrize("name", ["m.onnx", "m.pt2"])
@pytest.mark.parametrize("content", [None, b"", b"not a model", b"PK\x05\x06" + bytes(18)])
def test_a_file_that_is_no_model_gets_one_line(data, tmp_path, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(sh.InputError, match=name) as refusal:
        sh.evaluate(str(tmp_path / name), data, eps=0.1)
    assert "\n" not in str(refusal.value)


@pytest.fixture
def linear():
    x = np.random.randn(120, 6)
    return x, np.random.randn(6)


FUNCTIONS = {
    "two scores": lambda w: lambda x: np.stack([0 * x[:, 0], x.astype(float) @ w], 1),
    "a probability": lambda w: lambda x: (0.5 + 0.1 * np.tanh(np.asarray(x) @ w)).tolist(),
    "torch code": lambda w: lambda x: x.mv(torch.tensor(w)),
}


@pytest.mark.parametrize("form", [np.asarray, torch.tensor])
@pytest.mark.parametrize("kind", FUNCTIONS)
def test_a_linear_function_has_its_closed_form(linear, kind, form):
    x, w = linear
    result = sh.evaluate(
        FUNCTIONS[kind](w), (form(x), x @ w > 0), eps=0.2, bounds=None, effort="quick"
    )
    assert result.samples["robust"].tolist() == (np.abs(x @ w) > 0.2 * np.abs(w).sum()).tolist()
    assert result.trusted
    assert ("exact gradients" in result.checked) == (kind == "torch code")


@pytest.mark.slow
@pytest.mark.parametrize("threshold", [0.5, 0.7])
def test_a_pipeline_on_a_frame_is_judged_by_its_own_predict(linear, threshold):
    frame, y = pd.DataFrame(linear[0], columns=list("abcdef")), np.where(np.dot(*linear) > 0, 7, -1)
    last = FixedThresholdClassifier(LogisticRegression(), threshold=threshold)
    model = make_pipeline(StandardScaler(), last).fit(frame, y)
    eps = {"a": 0.5, "d": 0.3}
    corners = [frame + np.array([a * 0.5, 0, 0, d * 0.3, 0, 0]) for a in (-1, 1) for d in (-1, 1)]
    result = sh.evaluate(model, (frame, y), eps=eps, effort="quick")
    expected = np.all([model.predict(each) == y for each in corners], 0)
    assert result.clean.value == model.score(frame, y)
    assert result.samples["robust"].tolist() == expected.tolist()
    assert {each["column"] for each in result.changes} == eps.keys()
    with pytest.raises(sh.InputError, match="label 0 is none of the estimator's classes"):
        sh.evaluate(model, (frame, 0 * y), eps=eps)


def test_a_pipeline_on_texts_is_attacked_with_slips():
    texts, labels = ["a great film", "a dull film", "the film", "a plot"], ["up"] + ["down"] * 3
    model = make_pipeline(CountVectorizer(), LogisticRegression(C=100)).fit(texts, labels)
    result = sh.evaluate(model, (texts, labels), threat="edits")
    assert result.samples["robust"].tolist() == [False, True, True, True]


def test_what_is_no_fitted_model_is_refused(data):
    for model, cause in ((LogisticRegression(), "isn't fitted"), ({}, "must be a torch.nn.Module")):
        with pytest.raises(sh.InputError, match=cause):
            sh.evaluate(model, data, eps=0.1)
