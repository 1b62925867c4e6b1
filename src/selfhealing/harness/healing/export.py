"""`export`: a healed model as one file that runs without this package, at any size."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from functools import partial
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from selfhealing._internal.models.outputs import output_tensors, sample_outputs, scores_in
from selfhealing._internal.torch.precision import without_autocast
from selfhealing.api.control import INPUT
from selfhealing.api.errors import InputError, brief
from selfhealing.api.hooks import extra
from selfhealing.api.scores import P_VALUE, placement
from selfhealing.api.tensors import Key, Tensors, as_arguments, called
from selfhealing.harness.core.guard import frozen, without_tf32
from selfhealing.harness.core.storage import write_atomically
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.healer import healer_for
from selfhealing.harness.healing.sizes import FreeAxes, doubled, free_axes
from selfhealing.harness.healing.traced import Traceable

_SCORES = "scores"
_TRACED_BATCH, _CHECKED_BATCHES = 2, (1, 5)
"""Tracing takes a size of 1 for a constant. The file is then checked at other sizes."""
_TOLERANCE, _ROUNDINGS = 1e-3, 16
"""The file's scores may differ by this share of the largest, or by as many rounding errors."""
_P_TOLERANCE = 0.05
"""Rounding can move a p-value by a step, so it isn't held to the scores' tolerance."""

_Inputs = Mapping[Key, Tensor]
_Runner = Callable[[_Inputs], list[Tensor]]


def export(healed: Healed, path: str | PathLike[str], example: Any, detect: bool = False) -> None:
    """Write the model and its controller as one graph.

    The file returns the scores alone if that is the model's only output. Otherwise it returns every
    output, in a tuple if the model does, and else in a dict with the model's own names. It holds no
    value of `example`.

    The file takes any batch size, and any picture size or signal length that `healed` takes. It is
    run before it is written, and must agree with `healed` at other sizes than the example's.

    For a language model, the example is `tokenizer(texts, padding=True)`. The file then takes
    `input_ids` and `attention_mask` by name, and `token_type_ids` if the example has them, at any
    length.

    An ONNX file must be under 2 GB. Its input is `input`. Several have the example's names, or are
    `input_0` and so on. Its outputs have the model's names. Where it gives none, they are `scores`,
    and `output_1` and so on by position. `pmp` and smoothing are refused, since both loop for as
    long as each input needs, and so is a defence that mends words.

    Args:
        healed: What `heal` or `load` returned.
        path: A name that ends in `.onnx`, or in `.pt2` for `torch.export.load`.
        example: A batch of inputs, of which several come as a tuple or a mapping; for a language
            model, its tokenizer's output.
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
        if isinstance(example, tuple) and healed.sites[0].name.startswith(f"{INPUT}:"):
            example = (example,)  # several inputs, and no pair of inputs and labels
        module, inputs, first_axes = healer.graph(_PlainOutputs(traceable, detect), example)
        sizes = free_axes(partial(called, healed), Tensors(inputs)) if first_axes == 1 else {}
        for part in module.modules():
            part.training = False
        try:
            content = _at_any_size_if_possible(
                partial(_checked_file, healed, module, inputs, first_axes, file, detect), sizes
            )
        except (InputError, MemoryError):
            raise
        except Exception as error:  # the exporters' and the runtime's errors share no base
            raise InputError(f"{_named(healed)} can't be exported: {brief(error)}") from error
    write_atomically(file, content)


def _at_any_size_if_possible(make: Callable[[FreeAxes], bytes], sizes: FreeAxes) -> bytes:
    """Return the file with `sizes` free or, if the exporter can't follow them, fixed."""
    try:
        return make(sizes)
    except Exception as error:
        if not sizes or isinstance(error, MemoryError):
            raise
        content = make({})
        warnings.warn(
            "the file takes only the example's size, since torch's exporter can't follow this "
            "model at others. An average over a window of the input's own size is one cause, and "
            "in ONNX a Fourier transform, as the corrections of large pictures have, is another",
            stacklevel=1,
        )
        return content


def _checked_file(
    healed: Healed,
    module: nn.Module,
    inputs: _Inputs,
    first_axes: int,
    file: Path,
    detect: bool,
    sizes: FreeAxes,
) -> bytes:
    """Return the file's content, having run it at other batch sizes and along the free `sizes`."""
    traced = _resized(inputs, _TRACED_BATCH)
    names = list(_expected(healed, traced, detect))
    with _quiet(), without_tf32():  # the exporter fails on some settings of it
        program = _traced(module, traced, first_axes, sizes)
        content, run = _FORMATS[file.suffix.lower()](program, _port_names(inputs), names)
    batches = [_resized(inputs, size) for size in _CHECKED_BATCHES]
    batches += [doubled(Tensors(traced), sizes).parts] if sizes else []
    with without_tf32():
        for batch in batches:
            _check_agrees(healed, _expected(healed, batch, detect), run(batch))
    return content


def _port_names(inputs: _Inputs) -> list[str]:
    if list(inputs) == [0]:
        return [INPUT]
    return [key if isinstance(key, str) else f"{INPUT}_{key}" for key in inputs]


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
    outputs = sample_outputs(output)
    if len(outputs) == 1:
        return {_SCORES: next(iter(outputs.values()))}
    try:
        scores = scores_in(output)
    except InputError:  # none of them stands out as the scores
        scores = None
    named = {}
    for name, tensor in outputs.items():
        by_position = _SCORES if tensor is scores else f"output_{name}"
        named[by_position if name[0].isdigit() else name] = tensor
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


def _call(inputs: _Inputs) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
    args, kwargs = as_arguments(Tensors(inputs))
    return tuple(args), kwargs


def _traced(
    module: nn.Module, inputs: _Inputs, first_axes: int, sizes: FreeAxes
) -> ExportedProgram:
    def trace(strict: bool) -> ExportedProgram:
        axes = ([*range(first_axes), *sizes.get(key, ())] for key in inputs)
        shapes = tuple(dict.fromkeys(free, Dim.DYNAMIC) for free in axes)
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
        program, (), input_names=inputs, output_names=outputs, optimize=False, verbose=False
    )
    assert converted is not None
    _simplify(converted.model)
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()  # which have the user's paths and lines of code
    content = converted.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def run(given: _Inputs) -> list[Tensor]:
        by_port = dict(zip(inputs, given.values(), strict=True))
        feed = {port.name: by_port[port.name].cpu().numpy() for port in session.get_inputs()}
        return [torch.from_numpy(values) for values in session.run(outputs, feed)]

    return content, run


def _simplify(model: Any) -> None:
    """Do what the exporter's optimiser does to an ONNX model, with only two of its patterns.

    One of the others compares every slice with every other, which takes most of a minute for the
    corrections of pictures. These two remove the transposes that change nothing, which ONNX
    Runtime 1.20 fuses into a following Gemm as if they were real ones.
    """
    from onnxscript import optimizer, rewriter
    from onnxscript.rewriter.rules import common

    optimizer.inline(model)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    rewriter.rewrite(model, [common.transpose_transpose_rule, common.no_op_transpose_rule])
    optimizer.optimize_ir(model, num_iterations=0)  # its closing passes, with no round of rewriting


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
