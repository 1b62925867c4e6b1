"""`export`: a healed model as one file that runs without this package, at any batch size."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from selfhealing._internal.models.outputs import other_outputs, output_tensors, scores_in
from selfhealing._internal.torch.precision import without_autocast
from selfhealing.api.errors import InputError, brief
from selfhealing.api.hooks import extra
from selfhealing.api.scores import P_VALUE, placement
from selfhealing.harness.core.guard import frozen, without_tf32
from selfhealing.harness.core.storage import write_atomically
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.healer import healer_for
from selfhealing.harness.healing.traced import Traceable

_INPUT, _SCORES = "input", "scores"
_TRACED_BATCH, _CHECKED_BATCHES = 2, (1, 5)
"""Tracing takes a size of 1 for a constant. The file is then checked at other sizes."""
_TOLERANCE, _ROUNDINGS = 1e-3, 16
"""The file's scores may differ by this share of the largest, or by as many rounding errors."""
_P_TOLERANCE = 0.05
"""Rounding can move a p-value by a step, so it isn't held to the scores' tolerance."""

_Inputs = dict[str, Tensor]
_Runner = Callable[[_Inputs], list[Tensor]]


def export(healed: Healed, path: str | PathLike[str], example: Any, detect: bool = False) -> None:
    """Write the model and its controller as one graph.

    The file returns the scores alone if that is the model's only output. Otherwise it returns every
    output, in a tuple if the model does, and else in a dict with the model's own names. It holds no
    value of `example`.

    The file is run before it is written, and must agree with `healed` at other batch sizes.

    For a language model, the example is `tokenizer(texts, padding=True)`. The file then takes
    `input_ids` and `attention_mask` by name, and `token_type_ids` if the example has them, at any
    length.

    An ONNX file has the input `input`, and must be under 2 GB. Its outputs have the model's names.
    Where it gives none, they are `scores`, and `output_1` and so on by position. `pmp` and
    smoothing are refused, since both loop for as long as each input needs, and so is a defence that
    mends words.

    Args:
        healed: What `heal` or `load` returned.
        path: A name that ends in `.onnx`, or in `.pt2` for `torch.export.load`.
        example: A batch of inputs of any size; for a language model, its tokenizer's output.
        detect: Add the output `p_value`, which is that of `healed.detect`. A .pt2 file then
            returns a dict, with the names that an ONNX file has.
    """
    file = Path(path).expanduser()
    check_format(file)
    _check_exportable(healed)
    if detect:
        healed.detecting_law()
    with frozen(healed, 0), without_autocast(placement(healed)[0]):
        healer = healer_for(healed.model, texts=healed.sites[0].tokens)
        traceable = Traceable(healed.model, healed.sites, healed.law, healed.folds)
        module, inputs, free_axes = healer.graph(_PlainOutputs(traceable, detect), example)
        for part in module.modules():
            part.training = False
        try:
            names = list(_expected(healed, _resized(inputs, _TRACED_BATCH), detect))
            with _quiet(), without_tf32():  # the exporter fails on some settings of it
                program = _traced(module, _resized(inputs, _TRACED_BATCH), free_axes)
                content, run = _FORMATS[file.suffix.lower()](program, list(inputs), names)
            with without_tf32():
                for size in _CHECKED_BATCHES:
                    batch = _resized(inputs, size)
                    _check_agrees(healed, _expected(healed, batch, detect), run(batch))
        except (InputError, MemoryError):
            raise
        except Exception as error:  # the exporters' and the runtime's errors share no base
            raise InputError(f"{_named(healed)} can't be exported: {brief(error)}") from error
    write_atomically(file, content)


class _PlainOutputs(nn.Module):
    """Returns built-in types, since a library's own would need that library to be loaded."""

    def __init__(self, traceable: Traceable, detect: bool) -> None:
        super().__init__()
        self.traceable, self.detect = traceable, detect

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.detect:
            output, p_values = self.traceable.with_p_values(*args, **kwargs)
            return {**_named_outputs(output), P_VALUE: p_values}
        outputs = _named_outputs(output := self.traceable(*args, **kwargs))
        if len(outputs) == 1:
            return outputs[_SCORES]
        return tuple(outputs.values()) if type(output) in (tuple, list) else outputs


def _named_outputs(output: Any) -> dict[str, Tensor]:
    """Return what the file gives of the model's `output`, by the names that it has there."""
    scores, others = scores_in(output), other_outputs(output)
    if not others:
        return {_SCORES: scores}
    named = {}
    for name, tensor in output_tensors(output).items():
        if name in others:
            named[f"output_{name}" if name[0].isdigit() else name] = tensor
        elif tensor is scores:
            named[_SCORES if name[0].isdigit() else name] = tensor
    return named


def _expected(healed: Healed, inputs: _Inputs, detect: bool) -> dict[str, Tensor]:
    args, kwargs = _call(inputs)
    outputs = _named_outputs(healed(*args, **kwargs))
    if detect and P_VALUE in outputs:
        raise InputError(f"the model has an output {P_VALUE!r} of its own: export without detect")
    return outputs | ({P_VALUE: healed.detect(*args, **kwargs)} if detect else {})


def check_format(file: Path) -> None:
    if file.suffix.lower() not in _FORMATS:
        raise InputError(f"{file.name} must end in {' or '.join(_FORMATS)}")
    if file.suffix.lower() == ".onnx" and not all(map(find_spec, ("onnxscript", "onnxruntime"))):
        raise InputError(f"ONNX files need more packages: {extra('export')}")


def _check_exportable(healed: Healed) -> None:
    if not isinstance(healed, Healed):
        raise InputError(f"export takes what heal returned, not {type(healed).__name__}")
    if healed.outer is not None:
        raise InputError(healed.outer.why_no_graph)
    if healed.law.iterative:
        raise InputError(
            f"the controller {healed.recipe.controller['name']} can't be exported, since it runs "
            "a solver for each input: use a closed-form one, or fit against a threat"
        )


def _named(healed: Healed) -> str:
    return f"this model under the controller {healed.recipe.controller['name']}"


def _resized(inputs: _Inputs, size: int) -> _Inputs:
    return {key: batch[torch.arange(size) % len(batch)] for key, batch in inputs.items()}


def _call(inputs: _Inputs) -> tuple[tuple[Tensor, ...], _Inputs]:
    return ((inputs[_INPUT],), {}) if _INPUT in inputs else ((), inputs)


def _traced(module: nn.Module, inputs: _Inputs, free_axes: int) -> ExportedProgram:
    def trace(strict: bool) -> ExportedProgram:
        shapes = tuple(dict.fromkeys(range(free_axes), Dim.DYNAMIC) for _ in inputs)
        return torch.export.export(module, *_call(inputs), dynamic_shapes=shapes, strict=strict)

    try:
        return trace(strict=False)
    except Exception:  # the strict tracer follows less Python, but keeps `len(x)` a free size
        return trace(strict=True)


def _as_pt2(
    program: ExportedProgram, _inputs: list[str], _outputs: list[str]
) -> tuple[bytes, _Runner]:
    module = program.module()
    program.example_inputs = None  # which are the user's samples, and would be saved
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes if isinstance(graph, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # which has the user's paths and lines of code
    torch.export.save(program, content := io.BytesIO())

    def run(inputs: _Inputs) -> list[Tensor]:
        args, kwargs = _call(inputs)
        return list(output_tensors(module(*args, **kwargs)).values())

    return content.getvalue(), run


def _as_onnx(
    program: ExportedProgram, inputs: list[str], outputs: list[str]
) -> tuple[bytes, _Runner]:
    import onnxruntime

    converted = torch.onnx.export(
        program, (), dynamo=True, input_names=inputs, output_names=outputs, verbose=False
    )
    assert converted is not None
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()  # which have the user's paths and lines of code
    content = converted.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def run(given: _Inputs) -> list[Tensor]:
        feed = {port.name: given[port.name].cpu().numpy() for port in session.get_inputs()}
        return [torch.from_numpy(values) for values in session.run(outputs, feed)]

    return content, run


_FORMATS = {".onnx": _as_onnx, ".pt2": _as_pt2}


def _check_agrees(healed: Healed, expected: dict[str, Tensor], outputs: list[Tensor]) -> None:
    """Refuse a file whose `outputs` differ from those of the healed model."""
    for (name, wanted), given in zip(expected.items(), outputs, strict=True):
        gap = torch.inf
        if given.numel() == wanted.numel():
            gap = float((given.cpu().double().flatten() - wanted.cpu().flatten()).abs().max())
        if not gap <= _tolerance(name, wanted):
            what = "scores are" if name == _SCORES else f"output {name!r} is"
            raise InputError(
                f"{_named(healed)} can't be exported: the graph's {what} off by {gap:.3g} at batch "
                f"size {wanted.shape[0] if wanted.ndim else 1}, as happens for a random model or "
                "one that calls NumPy"
            )


def _tolerance(name: str, wanted: Tensor) -> float:
    if not wanted.is_floating_point():
        return 0.0
    if name == P_VALUE:
        return _P_TOLERANCE
    share = max(_TOLERANCE, _ROUNDINGS * torch.finfo(wanted.dtype).eps)
    return share * max(1.0, float(wanted.abs().max()))


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the pages that the exporters print about their workings. Errors still arrive."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
