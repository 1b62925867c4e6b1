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

from selfhealing._torch.precision import without_autocast
from selfhealing.api.control import DetectingLaw
from selfhealing.api.errors import InputError, brief
from selfhealing.api.hooks import extra
from selfhealing.api.scores import placement, score_tensor
from selfhealing.harness.core.guard import frozen, without_tf32
from selfhealing.harness.core.storage import write_atomically
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.healer import healer_for
from selfhealing.harness.healing.traced import Traceable

_INPUT, _OUTPUT = "input", "scores"
_TRACED_BATCH, _CHECKED_BATCHES = 2, (1, 5)
"""Tracing takes a size of 1 for a constant. The file is then checked at other sizes."""
_TOLERANCE, _ROUNDINGS = 1e-3, 16
"""The file's scores may differ by this share of the largest, or by as many rounding errors."""
_P_TOLERANCE = 0.05

_Inputs = dict[str, Tensor]
_Runner = Callable[[_Inputs], Tensor]


def export(healed: Healed, path: str | PathLike[str], example: Any, detect: bool = False) -> None:
    """Write the model and its controller as one graph, which returns the class scores.

    The file is run before it is written, and must agree with `healed` at other batch sizes.

    For a language model, the example is `tokenizer(texts, padding=True)`. The file then takes
    `input_ids` and `attention_mask` by name, and `token_type_ids` if the example has them, at any
    length.

    An ONNX file has the input `input` and the output `scores`, and must be under 2 GB. `pmp` and
    smoothing are refused, since both loop for as long as each input needs, and so is a defence that
    mends words.

    Args:
        healed: What `heal` or `load` returned.
        path: A name that ends in `.onnx`, or in `.pt2` for `torch.export.load`.
        example: A batch of inputs of any size; for a language model, its tokenizer's output.
        detect: Add a last column to the scores, which holds the p-values of `healed.detect`.
    """
    file = Path(path).expanduser()
    check_format(file)
    _check_exportable(healed)
    if detect and not isinstance(healed.law, DetectingLaw):
        raise InputError("detect needs the feedback controller, which is heal's default")
    with frozen(healed, 0), without_autocast(placement(healed)[0]):
        healer = healer_for(healed.model, texts=healed.sites[0].tokens)
        traceable = Traceable(healed.model, healed.sites, healed.law, healed.folds)
        module, inputs, free_axes = healer.graph(
            _Detecting(traceable) if detect else traceable, example
        )
        module.training = traceable.training = False
        try:
            with _quiet(), without_tf32():  # the exporter fails on some settings of it
                program = _traced(module, _resized(inputs, _TRACED_BATCH), free_axes)
                content, run = _FORMATS[file.suffix.lower()](program, list(inputs))
            with without_tf32():
                for size in _CHECKED_BATCHES:
                    _check_agrees(healed, batch := _resized(inputs, size), run(batch), detect)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # the exporters' and the runtime's errors share no base
            raise InputError(f"{_named(healed)} can't be exported: {brief(error)}") from error
    write_atomically(file, content)


class _Detecting(nn.Module):
    def __init__(self, traceable: Traceable) -> None:
        super().__init__()
        self.traceable, self.training = traceable, False

    def forward(self, inputs: Tensor) -> Tensor:
        output, p_values = self.traceable.with_p_values(inputs)
        scores = score_tensor(output)
        return torch.cat([scores.reshape(scores.shape[0], -1), p_values[:, None].to(scores)], 1)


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
    return {key: each[torch.arange(size) % len(each)] for key, each in inputs.items()}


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


def _as_pt2(program: ExportedProgram, _names: list[str]) -> tuple[bytes, _Runner]:
    torch.export.save(program, content := io.BytesIO())
    module = program.module()

    def run(inputs: _Inputs) -> Tensor:
        args, kwargs = _call(inputs)
        scores: Tensor = module(*args, **kwargs)
        return scores

    return content.getvalue(), run


def _as_onnx(program: ExportedProgram, names: list[str]) -> tuple[bytes, _Runner]:
    import onnxruntime

    converted = torch.onnx.export(
        program, (), dynamo=True, input_names=names, output_names=[_OUTPUT], verbose=False
    )
    assert converted is not None
    content = converted.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def run(inputs: _Inputs) -> Tensor:
        feed = {each.name: inputs[each.name].cpu().numpy() for each in session.get_inputs()}
        return torch.from_numpy(session.run(None, feed)[0])

    return content, run


_FORMATS = {".onnx": _as_onnx, ".pt2": _as_pt2}


def _check_agrees(healed: Healed, inputs: _Inputs, found: Tensor, detect: bool) -> None:
    args, kwargs = _call(inputs)
    expected = score_tensor(healed(*args, **kwargs)).cpu()
    if detect:  # rounding can move a p-value by a step, so it isn't held to the scores' tolerance
        p_values, found = found[:, -1].cpu(), found[:, :-1]
        if not (p_values - healed.detect(*args, **kwargs).cpu()).abs().max() <= _P_TOLERANCE:
            raise InputError(f"{_named(healed)} can't be exported: the file's p-values differ")
    share = max(_TOLERANCE, _ROUNDINGS * torch.finfo(expected.dtype).eps)
    alike = found.numel() == expected.numel()
    gap = float((found.cpu().flatten() - expected.flatten()).abs().max()) if alike else torch.inf
    if not gap <= share * max(1.0, float(expected.abs().max())):
        raise InputError(
            f"{_named(healed)} can't be exported: the graph's scores are off by {gap:.3g} at "
            f"batch size {len(expected)}, as they are for a random model or one that calls NumPy"
        )


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters log and print pages about their own workings. Their errors still arrive."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
