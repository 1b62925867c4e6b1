"""Class scores, whatever a model wraps them in, and the margin between classes.

`heal`, `evaluate` and `train` read each form of output in the same way:

- (batch, classes): Logits or probabilities.
- One number for each sample: The probability of class 1 if it comes from a sigmoid, and otherwise
  that class's logit.
- A mapping, named tuple or object: The entry called `logits`, or a lone one called `scores`,
  `probs` or the like. One called `p_value`, or whose name starts with `aux`, is passed over.
- Several tensors without such a name: The first, if it is narrower than all others that could be
  scores. Otherwise it is refused until `scores` names one.

Modules from TorchScript and `torch.export` run too, also when the export fixed the batch size.
"""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from selfhealing.api.errors import InputError
from selfhealing.api.labels import IGNORED

_SCORE_NAMES = ("logit", "scores", "class_scores", "probs", "probabilities", "log_probs")
P_VALUE = "p_value"
"""The output of an export with `detect=True`."""


def main_tensor(output: Any) -> Tensor | None:
    """The tensor that matters in a module's output: `logits`, or else the first one."""
    if isinstance(output, Tensor):
        return output
    if isinstance(logits := getattr(output, "logits", None), Tensor):
        return logits
    if isinstance(output, Mapping):
        names = ["logits"] if "logits" in output else sorted(output, key=_is_side_output)
        output = [output[name] for name in names]
    parts = output if isinstance(output, (tuple, list)) else ()
    tensors = [part for part in parts if isinstance(part, Tensor) and part.ndim]
    return tensors[0] if tensors else None


def score_tensor(output: Any) -> Tensor:
    """The class scores in a model's output. Where two tensors could be them, it refuses."""
    if isinstance(output, Tensor):
        return output
    parts = _parts(output)
    if isinstance(logits := parts.get("logits", getattr(output, "logits", None)), Tensor):
        return logits
    if "last_hidden_state" in parts:
        raise InputError(
            "the model returns hidden states and no class scores: load it with its classification "
            "head, as with AutoModelForSequenceClassification or AutoModelForImageClassification"
        )
    found: dict[Any, Tensor] = {key: each for key, each in parts.items() if _could_be_scores(each)}
    found = {key: each for key, each in found.items() if not _is_side_output(key)} or found
    if not found:
        kind = type(output).__name__
        raise InputError(f"the model must return class scores as (batch, classes), not {kind}")
    named = [key for key in found if str(key).lower() in _SCORE_NAMES]
    first, *others = (max(2, each.shape[1:].numel()) for each in found.values())
    # Scores usually come first and are the narrowest. Where both hold, nothing else is likely.
    if len(named) == 1 or all(first < width for width in others):
        return found[named[0] if len(named) == 1 else next(iter(found))]
    listed = " and ".join(f"{key!r} of shape {tuple(each.shape)}" for key, each in found.items())
    likeliest = min(found, key=lambda key: max(2, found[key].shape[1:].numel()))
    raise InputError(
        f"the model returns {listed}: say which holds the class scores, as in "
        f"sh.pretrained(model, scores={likeliest!r}), or with `scores` in the model's table"
    )


def named_output(output: Any, name: int | str | None) -> Any:
    """The part of `output` at that position, key or attribute."""
    if name is None:
        return output
    parts = _parts(output)
    if isinstance(name, int) and -len(parts) <= name < len(parts):
        return list(parts.values())[name]
    if name not in parts:
        has = ", ".join(map(repr, parts)) or "one tensor only"
        raise InputError(f"scores is {name!r}, but the model's output has {has}")
    return parts[name]


def _parts(output: Any) -> dict[Any, Any]:
    if isinstance(output, Mapping):
        return dict(output)
    if isinstance(output, tuple | list):
        return dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    return {} if isinstance(output, Tensor) else dict(getattr(output, "__dict__", {}))


def _is_side_output(name: object) -> bool:
    return name == P_VALUE or str(name).lower().startswith("aux")


def _could_be_scores(part: Any) -> bool:
    floating = isinstance(part, Tensor) and part.is_floating_point()
    return floating and part.ndim > 0 and all(size == 1 for size in part.shape[2:])


def class_scores(output: Any, threshold: float = 0.0) -> Tensor:
    """A model's output as (batch, classes). One score above `threshold` means class 1."""
    scores = score_tensor(output)
    if scores.ndim == 0 or any(size != 1 for size in scores.shape[2:]):
        found = f"shape {tuple(scores.shape)}"
        raise InputError(f"the model must return class scores as (batch, classes), not {found}")
    scores = scores.reshape(len(scores), -1)
    if scores.dtype != torch.float64:
        scores = scores.float()
    if scores.shape[1] == 1:
        return torch.cat([torch.full_like(scores, threshold), scores], dim=1)
    return scores


def amount_scores(output: Any) -> Tensor:
    """A regressor's outputs as (batch, amounts), followed by their negatives."""
    amounts = _single(output)
    amounts = amounts.reshape(len(amounts), -1)
    return torch.cat([amounts, -amounts], 1)


def is_map(output: Any) -> bool:
    """Whether `output` has scores for each pixel, and none for the whole sample."""
    parts = [output] if isinstance(output, Tensor) else _parts(output).values()
    main = main_tensor(output)
    if main is None or "last_hidden_state" in _parts(output) or any(map(_could_be_scores, parts)):
        return False
    return main.is_floating_point() and main.ndim > 2


def pixel_scores(output: Any, threshold: float = 0.0) -> Tensor:
    """A segmenter's output as (batch, classes, height, width), with one score read as above."""
    scores = _single(main_tensor(output))
    scores = scores[:, None] if scores.ndim == 3 else scores
    if scores.shape[1] > 1:
        return scores
    return torch.cat([torch.full_like(scores, threshold), scores], 1)


def _single(output: Any) -> Tensor:
    """The output's scores, in at least single precision."""
    scores = score_tensor(output)
    return scores if scores.dtype == torch.float64 else scores.float()


def margin(scores: Tensor, labels: Tensor) -> Tensor:
    """The best wrong score less the true class's: positive where the model is wrong."""
    own = labels[:, None]
    return scores.scatter(1, own, -torch.inf).amax(1) - scores.gather(1, own)[:, 0]


def task_loss(scores: Tensor, labels: Tensor, per_sample: bool = False) -> Tensor:
    """Cross-entropy; with a 0 or 1 per class as labels, the sum of the binary ones."""
    if labels.ndim == 1:
        losses = functional.cross_entropy(scores, labels, reduction="none")
    else:
        losses = (functional.softplus(scores) - labels * scores).where(labels != IGNORED, 0).sum(1)
    return losses if per_sample else losses.mean()


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype | None]:
    """Where a model's weights are, and their floating type if it has any."""
    tensors = list(chain(model.parameters(), model.buffers()))
    dtype = next((each.dtype for each in tensors if each.is_floating_point()), None)
    return (tensors[0].device if tensors else torch.device("cpu")), dtype
