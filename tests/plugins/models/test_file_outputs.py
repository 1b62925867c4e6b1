"""A file is judged by its own answers: its label, its classes, and the names of its outputs."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from converters import save_as_onnx
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.svm import SVC, LinearSVC
from torch import nn

import selfhealing as sh

EXPORTS = Path(__file__).parents[2] / "stored/format-1/exports"


def converted(estimator, classes, folder, **options):
    random = np.random.default_rng(0)
    x = random.random((90, 2), dtype="f")
    y = np.array(classes)[(len(classes) * (x[:, 0] + 0.1 * x[:, 1]) / 1.1).astype(int)]
    return save_as_onnx(estimator.fit(x, y), x, folder / "m.onnx", options), x[:30], y[:30]


@pytest.mark.parametrize(
    ("estimator", "classes", "options"),
    [
        (SVC(kernel="linear"), [0, 1], {"zipmap": False}),
        (SVC(kernel="linear"), [-1, 1], {}),
        (LinearSVC(), ["no", "yes"], {}),
        (LogisticRegression(C=100), [1, 2, 3], {}),
        (SGDClassifier(random_state=0), ["a", "b", "c"], {}),
    ],
)
def test_a_converted_estimator_has_the_estimators_figure(estimator, classes, options, tmp_path):
    """Each class of a linear model is convex, so the corners decide."""
    file, x, y = converted(estimator, classes, tmp_path, **options)
    corners = [x + np.float32([a, b]) for a in (-0.06, 0.06) for b in (-0.06, 0.06)]
    expected = np.all([estimator.predict(each) == y for each in corners], 0)
    result = sh.evaluate(file, (x, y), eps=0.06, bounds=None, effort="quick")
    assert result.clean.value == pytest.approx(estimator.score(x, y))
    assert 0 < expected.sum() < result.samples["clean"].sum()
    assert result.samples["robust"].tolist() == expected.tolist()
    assert list(map(str, result.by_class.index)) == list(map(str, classes))


def test_a_files_classes_are_matched_to_those_of_a_file_of_data(tmp_path):
    file, x, y = converted(model := LogisticRegression(C=100), [1, 2, 3], tmp_path)
    np.savez(tmp_path / "d.npz", x=x[y < 3], y=y[y < 3])
    clean = sh.evaluate(file, tmp_path / "d.npz", eps=0).clean.value
    assert clean == pytest.approx(model.score(x[y < 3], y[y < 3]))
    with pytest.raises(sh.InputError, match=r"label 0 is none of the file's classes \(1, 2, 3\)"):
        sh.evaluate(file, (x, y - 1), eps=0)


def graph_file(folder, nodes, outputs, **weights):
    make = onnx.helper
    ends = [make.make_tensor_value_info(name, kind, None) for name, kind in outputs.items()]
    start = make.make_tensor_value_info("x", 1, [None, 2])
    stored = [onnx.numpy_helper.from_array(np.float32(v), name) for name, v in weights.items()]
    graph = make.make_graph(
        [make.make_node(*n[:3], **dict(n[3:])) for n in nodes], "", [start], ends, stored
    )
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "m.onnx")
    return folder / "m.onnx"


def test_a_label_with_a_threshold_of_its_own_is_attacked_by_gradient(tmp_path):
    nodes = [("MatMul", ["x", "w"], ["z"]), ("Sigmoid", ["z"], ["p"])]
    nodes.append(("Greater", ["p", "level"], ["label"]))
    file = graph_file(tmp_path, nodes, {"label": 9, "p": 1}, w=[[2], [-2]], level=0.6)
    x = torch.rand(40, 2)
    lead = x[:, 0] - x[:, 1] - np.log(1.5) / 2
    result = sh.evaluate(file, (x, lead > 0), eps=0.1, bounds=None, effort="quick")
    assert result.samples["robust"].tolist() == (lead.abs() > 0.2).tolist()
    assert "exact gradients" in result.checked


def test_only_what_the_scores_depend_on_is_converted(tmp_path):
    nodes = [("MatMul", ["x", "w"], ["logits"]), ("Hardmax", ["x"], ["side"])]
    nodes.append(("ArgMax", ["side"], ["label"], ("axis", 1)))
    file = graph_file(tmp_path, nodes, {"label": 7, "side": 1, "logits": 1}, w=[[0, 1], [1, 0]])
    x = torch.rand(20, 2)
    result = sh.evaluate(file, (x, x.argmin(1)), eps=0.1, bounds=None, effort="quick")
    assert result.samples["robust"].tolist() == (x.diff().abs()[:, 0] > 0.2).tolist()
    assert "all met exact gradients" in result.checked


class Pair(NamedTuple):
    aux: torch.Tensor
    out: torch.Tensor


class Heads(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(x[:, :2].flip(1), 2 * x)


@pytest.mark.parametrize(
    ("wrap", "names"),
    [
        (lambda side, own: {"first": side, "logits": own}, ["first", "logits"]),
        (
            lambda side, own: {"p_value": side[:, 0], "out": own, "no": None},
            ["p_value", "out", "no"],
        ),
        (Pair, ["aux", "out"]),
    ],
    ids=["a dict", "with a p-value", "a named tuple"],
)
def test_a_pt2_files_outputs_keep_their_names(wrap, names, tmp_path):
    if wrap is Pair:
        torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="Pair")
    x = torch.rand(10, 3)
    torch.export.save(torch.export.export(Heads(wrap), (x[:4],)), tmp_path / "m.pt2")
    assert list(sh.pretrained(tmp_path / "m.pt2")(x)) == names
    assert sh.evaluate(tmp_path / "m.pt2", (x, x.argmax(1)), eps=0).clean.value == 1


@pytest.mark.parametrize("name", ["detecting.onnx", "detecting.pt2"])
def test_an_export_of_0_2_0_with_p_values_is_judged_by_its_scores(name):
    """Its scores are all below 0, so a p-value that was taken for a class would always win."""
    known = safetensors.torch.load_file(EXPORTS / "scores.safetensors")
    model, data = sh.pretrained(EXPORTS / name), (known["inputs"], known["scores"].argmax(1))
    torch.testing.assert_close(model(data[0])["scores"], known["scores"], atol=1e-4, rtol=0)
    result = sh.evaluate(model, data, eps=0.01, effort="quick")
    assert result.clean.value == 1
    assert "all met exact gradients" in result.checked


@pytest.mark.slow
@pytest.mark.parametrize("name", ["m.onnx", "m.pt2"])
def test_an_export_with_p_values_is_judged_by_its_scores(mlp, digits, tmp_path, name):
    data = digits.test.take(slice(40))
    healed = sh.heal(mlp, digits.train.take(), trainer={"epochs": 1}, max_drop=0.1)
    sh.export(healed, tmp_path / name, data[0], detect=True)
    expected, result = (
        sh.evaluate(m, data, eps=0.05, effort="quick") for m in (healed, tmp_path / name)
    )
    assert result.clean == expected.clean
    assert result.robust.value == pytest.approx(expected.robust.value, abs=0.051)
    assert "all met exact gradients" in result.checked
