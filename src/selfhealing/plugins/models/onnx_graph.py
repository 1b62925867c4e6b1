"""The part of an ONNX graph that one output depends on, as a module of torch."""

from collections.abc import Callable, Mapping
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import onnx
import torch
from torch import Tensor, nn

from selfhealing._internal.torch.memory import is_out_of_memory
from selfhealing.api.errors import InputError, brief
from selfhealing.plugins.models.onnx_operators import OPERATORS, tensor_of
from selfhealing.plugins.models.onnx_windows import Unsupported

_STANDARD_DOMAINS = ("", "ai.onnx")


class _Step(NamedTuple):
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


def ancestors(graph: onnx.GraphProto, output: str) -> list[onnx.NodeProto]:
    """Return the nodes that `output` depends on, in the graph's order."""
    needed, nodes = {output}, []
    for node in reversed(graph.node):
        if needed.intersection(filter(None, node.output)):
            needed.update(node.input)
            nodes.append(node)
    return nodes[::-1]


class Graph(nn.Module):
    """Computes `output` from the inputs by name. What has no version here is an `InputError`."""

    def __init__(self, model: onnx.ModelProto, output: str) -> None:
        super().__init__()
        nodes, self.output = ancestors(model.graph, output), output
        if unknown := sorted({node.op_type for node in nodes if not _is_known(node)}):
            raise InputError(f"it has no version of {', '.join(unknown)}")
        opsets = [each.version for each in model.opset_import if each.domain in _STANDARD_DOMAINS]
        self.steps = [
            _refusing(n.op_type, partial(_step, n, max(opsets, default=0))) for n in nodes
        ]
        self.needed = {output, *(name for node in nodes for name in node.input if name)}
        self.stored: dict[str, str] = {}
        for each in (each for each in model.graph.initializer if each.name in self.needed):
            self.stored[each.name] = name = f"tensor_{len(self.stored)}"
            self.register_buffer(name, _refusing("a weight", partial(tensor_of, each)))

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        device = next((each.device for each in inputs.values()), torch.device("cpu"))
        values: dict[str, Any] = {n: self.get_buffer(b).to(device) for n, b in self.stored.items()}
        values |= {"": None, **inputs}
        for operator, names, outputs, attributes in self.steps:
            run = partial(OPERATORS[operator], *(values[name] for name in names), **attributes)
            made = [result] if isinstance(result := _refusing(operator, run), Tensor) else result
            if self.needed.intersection(outputs[len(made) :]):
                raise InputError(f"it has no version of the further outputs of {operator}")
            values |= {n: each.to(device) for n, each in zip(outputs, made, strict=False) if n}
        return values[self.output]  # type: ignore[no-any-return]


def _is_known(node: onnx.NodeProto) -> bool:
    if node.domain == "ai.onnx.ml":
        return node.op_type == "ZipMap"
    return node.domain in _STANDARD_DOMAINS and node.op_type in OPERATORS


def _step(node: onnx.NodeProto, opset: int) -> _Step:
    if node.op_type == "ZipMap":  # which only names the columns
        return _Step("Identity", list(node.input), list(node.output), {})
    known = signature(OPERATORS[node.op_type]).parameters
    attributes = {each.name: _attribute(each) for each in node.attribute}
    keywords = {name for name, each in known.items() if each.kind is each.KEYWORD_ONLY}
    if "attributes" not in known and (others := attributes.keys() - keywords):
        raise Unsupported(min(others))
    context = {"opset": opset, "outputs": len(node.output)}
    attributes |= {name: value for name, value in context.items() if name in keywords}
    return _Step(node.op_type, list(node.input), list(node.output), attributes)


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return tensor_of(value)
    return value.decode() if isinstance(value, bytes) else value


def _refusing(operator: str, work: Callable[[], Any]) -> Any:
    try:
        return work()
    except Unsupported as option:
        raise InputError(f"it has no version of {operator} with {option}") from None
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"its version of {operator} fails with {brief(error)}") from None
