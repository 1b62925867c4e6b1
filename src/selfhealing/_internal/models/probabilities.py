"""Telling a model that returns probabilities from one that returns logits."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.models.outside import is_black_box
from selfhealing._internal.models.prepared import Preparation, Prepared
from selfhealing._internal.torch.intercept import Intercept
from selfhealing._internal.torch.state import in_eval_mode, seeded
from selfhealing.api.errors import InputError
from selfhealing.api.scores import score_tensor
from selfhealing.api.tensors import AnyTensors, called, concatenated, parts_of, with_parts

_SQUASHING = ("sigmoid", "sigmoid_", "expit", "special_expit", "softmax")
"""The names of the torch operations that turn logits into probabilities."""
_ROUNDING = 0.01
"""A tolerance that is wide enough for probabilities in half precision."""
_FAR_FACTORS = (-1000.0, -10.0, 10.0, 1000.0)
"""Inputs are multiplied by these, to see whether the score ever leaves 0 to 1."""


class AsLogits(Prepared):
    """A model that returns probabilities, read as logits. Users' functions get the model itself."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network, Preparation(probabilities=True))


def gives_probabilities(model: Callable[..., Any], inputs: AnyTensors) -> bool:
    """Return whether the scores are a single probability, or a distribution over the classes.

    `inputs` are a few that the model takes. Its modes and the random state are kept.
    """
    if isinstance(model, Prepared) and model.preparation.probabilities:
        return False  # it has turned them into logits
    module = model if isinstance(model, nn.Module) else nn.Identity()
    inputs = inputs if len(inputs) > 1 else concatenated([inputs, inputs])

    def scores_at(factor: float) -> Tensor:
        floats = {key: x * factor for key, x in parts_of(inputs).items() if x.is_floating_point()}
        return score_tensor(called(model, with_parts(inputs, floats))).reshape(len(inputs), -1)

    with torch.no_grad(), seeded(0), in_eval_mode(module):
        with _Squashing(len(inputs)) as squashing:
            output, squashed = called(model, inputs.clone()), squashing.last
        try:
            scores = score_tensor(output).reshape(len(inputs), -1)
        except InputError:  # which is for the caller to raise, if it needs class scores
            return False
        if not _from_0_to_1(scores):
            return False
        if scores.shape[1] > 1:
            sums_to_1 = bool(((scores.float().sum(1) - 1).abs() < _ROUNDING).all())
            return sums_to_1 and (squashed is not None or _script_ends_squashed(module))
        if squashed is not None and (squashed == scores).all(0).any():
            return True
        # The last step can't be seen, but no input takes a probability outside 0 to 1.
        far_scores = [scores]
        for factor in _FAR_FACTORS:
            with suppress(Exception):  # a model may refuse such inputs, in any way
                far_scores.append(scores_at(factor))
    all_scores = torch.cat(far_scores).nan_to_num(0.5)
    saturates = bool(all_scores.min() < _ROUNDING and all_scores.max() > 1 - _ROUNDING)
    narrow = is_black_box(model) or (squashed is not None and squashed.shape[1] <= 2)
    return _from_0_to_1(all_scores) and (saturates or narrow or _script_ends_squashed(module))


class _Squashing(Intercept):
    """Keeps what the last sigmoid or softmax over the batch returned."""

    def __init__(self, samples: int) -> None:
        super().__init__()
        self._samples = samples
        self.last: Tensor | None = None

    def handle(self, name: str, run: Callable[..., Any], args: Sequence[Any]) -> Any:
        result = run(*args)
        if name in _SQUASHING and result.shape[:1] == (self._samples,):
            self.last = result.reshape(self._samples, -1)
        return result


def _from_0_to_1(scores: Tensor) -> bool:
    return bool(((scores >= 0) & (scores <= 1)).all())


def _script_ends_squashed(model: nn.Module) -> bool:
    """Return whether TorchScript in `model` has a sigmoid or softmax after its last weights."""
    model = model.unprepared if isinstance(model, Prepared) else model
    if not isinstance(model, torch.jit.ScriptModule):
        return any(map(_script_ends_squashed, model.children()))
    graph = str(getattr(model, "inlined_graph", ""))
    steps = re.findall(r"aten::(sigmoid|softmax|linear|addmm|matmul|conv\dd|_convolution)", graph)
    return steps[-1:] in (["sigmoid"], ["softmax"])
