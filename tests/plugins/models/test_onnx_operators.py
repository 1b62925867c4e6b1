"""Each ONNX operator that has a version in torch, against ONNX's own node tests and its runtime."""

import warnings
from collections import defaultdict
from itertools import product
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import selfhealing as sh
from selfhealing.plugins.models.onnx_operators import OPERATORS


@pytest.fixture(scope="module")
def cases():
    """By operator, the tests that use it and no unlisted one. Some are whole expanded functions."""
    with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("ignore")
        patch.setattr(np, "bool", np.bool_, raising=False)  # which ONNX uses, and NumPy 1 lacks
        from onnx.backend.test.case.node import collect_testcases

        every = collect_testcases(None)
    by_operator = defaultdict(list)
    for case in every:
        used = {node.op_type for node in case.model.graph.node}
        on_tensors = all(each.type.HasField("tensor_type") for each in case.model.graph.input)
        # bfloat16 is refused, but ONNX 1.18 gives these tests' data as plain integers.
        if on_tensors and used <= OPERATORS.keys() and "BFLOAT16" not in case.name:
            by_operator[used.pop() if len(used) == 1 else "several"].append(case)
    return by_operator


class UnusedRuntime:
    """It only describes a file. ONNX Runtime lacks the newest operator sets, and many types."""

    def __init__(self, content, *_):
        self.outputs = onnx.load_from_string(content).graph.output

    def get_inputs(self):
        return [SimpleNamespace(name="unused", type="tensor(float)", shape=[])]

    def get_outputs(self):
        return [SimpleNamespace(name=each.name, type="tensor(float)") for each in self.outputs]


def as_array(values):
    is_proto = isinstance(values, onnx.TensorProto)
    return onnx.numpy_helper.to_array(values) if is_proto else np.asarray(values)


def as_proto(values, name):
    if not isinstance(values, onnx.TensorProto):
        return onnx.numpy_helper.from_array(np.asarray(values), name)
    (copy := onnx.TensorProto()).CopyFrom(values)
    copy.name = name
    return copy


def saved(nodes, constants, source, output, opsets, file):
    make = onnx.helper
    stored = [as_proto(each, name) for name, each in constants]
    ends = [[make.make_tensor_value_info(name, 1, None)] for name in (source, output)]
    graph = make.make_graph(nodes, "", *ends, stored)
    onnx.save(make.make_model(graph, opset_imports=opsets, ir_version=9), file)
    return file


def agreements(case, file):
    """Compare every output that isn't refused, and return their number."""
    graph, ((given, expected),), count = case.model.graph, case.data_sets, 0
    constants = list(zip((each.name for each in graph.input), given, strict=True))
    # Half precision is computed in single, so only the reference has its rounding errors.
    narrow = any(each.type.tensor_type.elem_type == 10 for each in graph.input)
    limits = {"rtol": 0.02, "atol": 0.002} if narrow else {"rtol": case.rtol, "atol": 1e-5}
    for output, wanted in zip(graph.output, expected, strict=True):
        saved(graph.node, constants, "unused", output.name, case.model.opset_import, file)
        try:
            computed = sh.pretrained(file).twin(torch.zeros(1)).double().numpy()
        except sh.InputError:
            continue
        assert computed.shape == as_array(wanted).shape, case.name
        np.testing.assert_allclose(
            computed, as_array(wanted).astype(float), **limits, err_msg=case.name
        )
        count += 1
    return count


@pytest.mark.parametrize("operator", [*OPERATORS, "several"])
def test_an_operator_agrees_with_onnxs_node_tests_or_is_refused(
    cases, operator, tmp_path, monkeypatch
):
    monkeypatch.setattr(onnxruntime, "InferenceSession", UnusedRuntime)
    assert sum(agreements(case, tmp_path / "m.onnx") for case in cases[operator]) > 0


@pytest.fixture
def one_node(tmp_path):
    """A node's result in torch, and ONNX Runtime's. All inputs but the first are constants."""

    def both(operator, inputs, opset=19, **attributes):
        names = [f"in{n}" * (each is not None) for n, each in enumerate(inputs)]
        constants = [(name, each) for name, each in zip(names, inputs, strict=True) if name][1:]
        node = onnx.helper.make_node(operator, names, ["out"], **attributes)
        opsets = [onnx.helper.make_opsetid("", opset)]
        model = sh.pretrained(saved([node], constants, "in0", "out", opsets, tmp_path / "m.onnx"))
        return model.twin(torch.from_numpy(inputs[0])), model(torch.from_numpy(inputs[0]))

    return both


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resizing_agrees_with_the_runtime(one_node, mode):
    x = np.random.rand(2, 2, 5, 7).astype("f")
    places = "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"
    for how, size in product(places, ([10, 14], [3, 4], [9, 7])):
        inputs = x, None, None, np.array([2, 2, *size])
        options = {"mode": mode, "coordinate_transformation_mode": how, "nearest_mode": "floor"}
        torch.testing.assert_close(*one_node("Resize", inputs, **options), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("operator", "own"), [("MaxPool", "dilations"), ("AveragePool", "pad")])
def test_pools_agree_with_the_runtime(one_node, operator, own):
    x = np.random.randn(2, 2, 7, 8).astype("f")
    for pads, flag in product(([0] * 4, [1] * 4, [0, 1, 2, 0]), (0, 1)):
        options = (
            {"dilations": [1, 1 + flag]} if own == "dilations" else {"count_include_pad": flag}
        )
        options |= {"kernel_shape": [3, 3], "strides": [2, 3], "pads": pads}
        torch.testing.assert_close(*one_node(operator, [x], **options))


def test_an_older_softmax_takes_in_the_later_axes(one_node):
    x = np.random.randn(2, 3, 4).astype("f")
    torch.testing.assert_close(*one_node("Softmax", [x], opset=11))
