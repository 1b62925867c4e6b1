"""Each ONNX operator that has a version in torch, against ONNX's own node tests and its runtime."""

import warnings
from collections import defaultdict
from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import selfhealing as sh
from selfhealing.plugins.models.onnx_graph import Graph
from selfhealing.plugins.models.onnx_operators import OPERATORS, tensor_of
from selfhealing.plugins.models.onnx_windows import Unsupported


@pytest.fixture(scope="module")
def cases():
    """By operator, the tests that use it and no unlisted one. Some are whole expanded functions."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        every = collect_testcases(None)
    by_operator = defaultdict(list)
    for case in every:
        if (used := {node.op_type for node in case.model.graph.node}) <= OPERATORS.keys():
            by_operator[used.pop() if len(used) == 1 else "several"].append(case)
    return by_operator


def agreements(case):
    """Compare every output that isn't refused, and return their number."""
    graph, ((given, expected),), count = case.model.graph, case.data_sets, 0
    for output, wanted in zip(graph.output, expected, strict=True):
        try:
            inputs = {
                own.name: tensor_of(each) for own, each in zip(graph.input, given, strict=True)
            }
            found, reference = Graph(case.model, output.name)(inputs), tensor_of(wanted)
        except (sh.InputError, Unsupported):
            continue
        # Half precision is computed in single, so only the reference has its rounding errors.
        narrow = any(each.type.tensor_type.elem_type in (10, 16) for each in graph.input)
        torch.testing.assert_close(
            found.double(),
            reference.double(),
            rtol=0.02 if narrow else case.rtol,
            atol=0.002 if narrow else 1e-5,
            equal_nan=True,
            msg=lambda cause: f"{case.name}: {cause}",
        )
        count += 1
    return count


@pytest.mark.parametrize("operator", [*OPERATORS, "several"])
def test_an_operator_agrees_with_onnxs_node_tests_or_is_refused(cases, operator):
    tensors = [
        c
        for c in cases[operator]
        if all(i.type.HasField("tensor_type") for i in c.model.graph.input)
    ]
    assert sum(map(agreements, tensors)) > 0


def one_node(operator, inputs, opset=19, **attributes):
    """The node's result in torch, and ONNX Runtime's. All inputs but the first are constants."""
    make, names = onnx.helper, [f"in{n}" * (each is not None) for n, each in enumerate(inputs)]
    stored = [onnx.numpy_helper.from_array(v, n) for n, v in zip(names, inputs, strict=True) if n]
    ends = [[make.make_tensor_value_info(name, 1, None)] for name in ("in0", "out")]
    graph = make.make_graph([make.make_node(operator, names, ["out"], **attributes)], "", *ends)
    graph.initializer.extend(stored[1:])
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", opset)], ir_version=9)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    found = Graph(model, "out")({"in0": torch.from_numpy(inputs[0])})
    return found, torch.from_numpy(session.run(None, {"in0": inputs[0]})[0])


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resizing_agrees_with_the_runtime(mode):
    x = np.random.rand(2, 2, 5, 7).astype("f")
    places = "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"
    for how, size in product(places, ([10, 14], [3, 4], [9, 7])):
        inputs = x, None, None, np.array([2, 2, *size])
        options = {"mode": mode, "coordinate_transformation_mode": how, "nearest_mode": "floor"}
        torch.testing.assert_close(*one_node("Resize", inputs, **options), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("operator", "own"), [("MaxPool", "dilations"), ("AveragePool", "pad")])
def test_pools_agree_with_the_runtime(operator, own):
    x = np.random.randn(2, 2, 7, 8).astype("f")
    for pads, ceil_mode, flag in product(([0] * 4, [1] * 4, [0, 1, 2, 0]), (0, 1), (0, 1)):
        options = (
            {"dilations": [1, 1 + flag]} if own == "dilations" else {"count_include_pad": flag}
        )
        options |= {"kernel_shape": [3, 3], "strides": [2, 3], "pads": pads, "ceil_mode": ceil_mode}
        torch.testing.assert_close(*one_node(operator, [x], **options))


def test_an_older_softmax_takes_in_the_later_axes():
    x = np.random.randn(2, 3, 4).astype("f")
    torch.testing.assert_close(*one_node("Softmax", [x], opset=11))
