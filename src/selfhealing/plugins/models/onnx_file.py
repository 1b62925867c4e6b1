"""An ONNX file. ONNX Runtime gives its scores, and the same graph in torch its gradients."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from selfhealing._models.outside import Outside, as_array, as_tensor, in_batches_of
from selfhealing.api.errors import InputError, brief
from selfhealing.plugins.models.onnx_operators import OPERATORS, tensor_of
from selfhealing.plugins.models.published import ModelFile

_FLOATS = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(float16)": np.float16}


class ONNXFile(ModelFile):
    """A `name` that ends in `.onnx` is short for this plugin.

    ONNX Runtime judges it, on the CPU. A fixed batch size is no obstacle, and files that take token
    ids are refused. About 90 ONNX operators have a version in torch here, quantised ones among
    them. The converted graph only guides the attacks, and only where its scores are close to ONNX
    Runtime's. Otherwise the attacks use scores, and the diagnostic `no-conversion` names the
    operator or the cause.
    """

    def network(self) -> tuple[nn.Module, dict[str, Any]]:
        try:
            model = onnx.load(self.path, format="protobuf")
            runtime = _Runtime(model.SerializeToString())
        except Exception as error:  # the parser's and the runtime's errors share no base
            raise InputError(f"cannot load {self.path}: {brief(error)}") from None
        if not any(each.type in _FLOATS for each in runtime.session.get_inputs()):
            raise InputError(f"{self.path} takes no input of floating-point numbers to attack")
        return Session(runtime, Graph(model, runtime)), {}


class _Runtime:
    """It is copied and hashed by the file's content."""

    def __init__(self, content: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        self.content = content
        self.session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        self.inputs = {each.name: _FLOATS.get(each.type) for each in self.session.get_inputs()}
        self.shape = [
            n if isinstance(n, int) and n > 0 else None for n in self.session.get_inputs()[0].shape
        ]
        # Beside its scores, a classifier may return the labels that it predicts.
        scored = [
            o.name for o in self.session.get_outputs() if "float" in o.type or "double" in o.type
        ]
        self.outputs = scored or [each.name for each in self.session.get_outputs()]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Runtime, (self.content,)

    def call(self, run: Callable[[list[Tensor]], list[Tensor]], inputs: Any, named: Any) -> Any:
        given = [*inputs, *(named[name] for name in [*self.inputs][len(inputs) :] if name in named)]
        if len(given) != len(self.inputs):
            raise InputError(f"the file's model takes the inputs {', '.join(self.inputs)}")
        found = in_batches_of(self.shape, run, given)
        return dict(zip(self.outputs, found, strict=True)) if self.outputs[1:] else found

    def run(self, given: list[Tensor]) -> list[Tensor]:
        pairs = zip(self.inputs.items(), map(as_array, given), strict=True)
        feed = {name: each.astype(kind or each.dtype) for (name, kind), each in pairs}
        try:
            found = self.session.run(self.outputs, feed)
        except Exception as error:
            raise InputError(f"ONNX Runtime fails on these inputs: {brief(error)}") from None
        # skl2onnx gives each row's probabilities as a mapping from the classes.
        rows = ([[*r.values()] for r in each] if isinstance(each, list) else each for each in found)
        return [as_tensor(each, given[0]) for each in rows]


class Session(Outside):
    described = "an ONNX file"

    def __init__(self, runtime: _Runtime, twin: nn.Module) -> None:
        super().__init__(twin)
        self.runtime = runtime

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        return self.runtime.call(self.runtime.run, inputs, named)


class Graph(nn.Module):
    """The file's operators, one by one in torch."""

    def __init__(self, model: onnx.ModelProto, runtime: _Runtime) -> None:
        super().__init__()
        double = np.float64 in runtime.inputs.values()
        # The first buffer decides the inputs' type, and the weights may be narrower.
        self.register_buffer("anchor", torch.zeros(0, dtype=torch.float64 if double else None))
        self.runtime, self.nodes = runtime, []
        self.stored: dict[str, str] = {}
        self.unknown = sorted({node.op_type for node in model.graph.node} - OPERATORS.keys())
        opset = max((each.version for each in model.opset_import if not each.domain), default=0)
        for each in () if self.unknown else model.graph.initializer:
            self.stored[each.name] = name = f"tensor_{len(self.stored)}"
            self.register_buffer(name, tensor_of(each))
        for node in () if self.unknown else model.graph.node:
            options = {each.name: _option(each) for each in node.attribute}
            options |= {"opset": opset, "outputs": len(node.output)}
            self.nodes.append((node.op_type, list(node.input), list(node.output), options))

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        if self.unknown:
            raise InputError(f"it has no version of {', '.join(self.unknown)}")
        return self.runtime.call(self._run, inputs, named)

    def _run(self, given: list[Tensor]) -> list[Tensor]:
        values: dict[str, Any] = {name: self._buffers[own] for name, own in self.stored.items()}
        values |= {"": None, **dict(zip(self.runtime.inputs, given, strict=True))}
        for kind, inputs, outputs, options in self.nodes:
            found = OPERATORS[kind](options, *(values[name] for name in inputs))
            found = [found] if isinstance(found, Tensor) else found
            values.update(zip(outputs, (each.to(given[0].device) for each in found), strict=False))
        return [values[name] for name in self.runtime.outputs]


def _option(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return tensor_of(value)
    return value.decode() if isinstance(value, bytes) else value
