"""An ONNX file. ONNX Runtime gives its scores, and the same graph in torch its gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from selfhealing._internal.models.outside import Outside, as_array, as_tensor, in_batches_of
from selfhealing.api.errors import InputError, brief
from selfhealing.api.scores import is_map, main_tensor, named_output, score_tensor
from selfhealing.plugins.models.onnx_answers import Answers, answers_of, class_names
from selfhealing.plugins.models.onnx_graph import Graph
from selfhealing.plugins.models.published import JOINED_P_VALUE, ModelFile, with_p_value_apart

_FLOATS = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(float16)": np.float16}


class ONNXFile(ModelFile):
    """A `name` that ends in `.onnx` is short for this plugin.

    ONNX Runtime judges it, on the CPU. A fixed batch size is no obstacle, and files that take token
    ids are refused. Outputs keep their names. A classifier with a `label` output beside its scores
    is judged by that label, and the data's labels are matched to any classes that the file lists.

    About 115 ONNX operators have a version in torch here, quantised ones among them, and each
    agrees with ONNX's own node tests or refuses the option. Only what the scores depend on is
    converted. That graph only guides the attacks, and only where its scores are close to ONNX
    Runtime's. Otherwise the attacks use scores, and the diagnostic `no-conversion` names the
    operator or the cause.
    """

    def network(self) -> tuple[nn.Module, dict[str, Any]]:
        try:
            runtime = _Runtime(onnx.load(self.path, format="protobuf").SerializeToString())
        except Exception as error:  # the parser's and the runtime's errors share no base
            raise InputError(f"cannot load {self.path}: {brief(error)}") from None
        if not any(runtime.inputs.values()):
            raise InputError(f"{self.path} takes no input of floating-point numbers to attack")
        session = Session(runtime, self.scores)
        return session, {"labels": tuple(map(str, session.classes))} if session.classes else {}


class _Runtime:
    """It is copied and hashed by the file's content."""

    def __init__(self, content: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        self.content, graph = content, onnx.load_from_string(content).graph
        self.session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        self.inputs = {each.name: _FLOATS.get(each.type) for each in self.session.get_inputs()}
        self.shape = [
            n if isinstance(n, int) and n > 0 else None for n in self.session.get_inputs()[0].shape
        ]
        types = {each.name: each.type for each in self.session.get_outputs()}
        scored = [name for name, kind in types.items() if "float" in kind or "double" in kind]
        others = [name for name in types if name not in scored]
        self.outputs = scored or others
        self.answers = answers_of(graph, scored[0], others) if len(scored) == 1 else Answers()
        self.columns = {n.output[0]: class_names(n) for n in graph.node if n.op_type == "ZipMap"}
        notes = (entry.value for node in graph.node for entry in node.metadata_props)
        self.joined_p_value = len(types) == 1 and any(JOINED_P_VALUE in note for note in notes)
        self._graphs: dict[tuple[Any, torch.device], Graph] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Runtime, (self.content,)

    def call(self, run: Callable[[list[Tensor]], list[Any]], inputs: Any, named: Any) -> Any:
        given = [*inputs, *(named[name] for name in [*self.inputs][len(inputs) :] if name in named)]
        if len(given) != len(self.inputs):
            raise InputError(f"the file's model takes the inputs {', '.join(self.inputs)}")
        outputs = in_batches_of(self.shape, run, given)
        if self.outputs[1:]:
            return dict(zip(self.outputs, outputs, strict=True))
        return with_p_value_apart(outputs[0]) if self.joined_p_value else outputs[0]

    def run(self, given: list[Tensor]) -> list[Tensor]:
        """Return the outputs as ONNX Runtime computes them."""
        pairs = zip(self.inputs.items(), map(as_array, given), strict=True)
        feed = {name: each.astype(kind or each.dtype) for (name, kind), each in pairs}
        wanted = [*self.outputs, *filter(None, [self.answers.label])]
        try:
            arrays = list(map(self._array, wanted, self.session.run(wanted, feed)))
        except Exception as error:
            raise InputError(f"ONNX Runtime fails on these inputs: {brief(error)}") from None
        arrays = [self.answers.leading(*arrays)] if self.answers.label else arrays
        return [as_tensor(each, given[0]) for each in arrays]

    def run_in_torch(self, scores: int | str | None, given: list[Tensor]) -> list[Tensor | None]:
        """Return the output that `scores` chooses, with None in the place of each other."""
        if (key := (scores, given[0].device)) not in self._graphs:
            name = self._scores_name(scores, given) if self.outputs[1:] else self.outputs[0]
            self._graphs[key] = Graph(onnx.load_from_string(self.content), name).to(key[1])
        graph = self._graphs[key]
        computed = graph(dict(zip(self.inputs, given, strict=True)))
        return [computed if name == graph.output else None for name in self.outputs]

    def _scores_name(self, scores: int | str | None, given: list[Tensor]) -> str:
        outputs = dict(zip(self.outputs, self.run(given), strict=True))
        chosen = named_output(outputs, scores)
        chosen = main_tensor(chosen) if is_map(chosen) else score_tensor(chosen)
        return str(next(name for name, each in outputs.items() if each is chosen))

    def _array(self, name: str, values: Any) -> Any:
        """A `ZipMap` gives each row as a mapping from the classes, in an order of its own."""
        if not isinstance(values, list):
            return values
        classes = self.columns.get(name) or values[0]
        return np.array([[row[each] for each in classes] for row in values], np.float32)


class Session(Outside):
    described = "an ONNX file"

    def __init__(self, runtime: _Runtime, scores: int | str | None) -> None:
        super().__init__(_Converted(runtime, scores))
        self.runtime, self.own_answers = runtime, runtime.answers.label is not None
        classes = runtime.answers.classes or []
        self.classes = None if classes == list(range(len(classes))) else classes

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        return self.runtime.call(self.runtime.run, inputs, named)


class _Converted(nn.Module):
    """The file's scores in torch. They are converted at the first call, which shows their name."""

    def __init__(self, runtime: _Runtime, scores: int | str | None) -> None:
        super().__init__()
        double = np.float64 in runtime.inputs.values()
        # This decides the device and the type of the inputs.
        self.register_buffer("anchor", torch.zeros(0, dtype=torch.float64 if double else None))
        self.runtime, self.scores = runtime, scores

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        return self.runtime.call(partial(self.runtime.run_in_torch, self.scores), inputs, named)
