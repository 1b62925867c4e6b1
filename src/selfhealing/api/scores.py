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
"""The names, other than `logits`, under which models return their class scores."""
P_VALUE = "p_value"
"""The output of an export with `detect=True`."""


def main_tensor(output: Any) -> Tensor | None:
    """Return the tensor that matters in a module's output: `logits`, or else the first one."""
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
    """Return the class scores in a model's output. Refuse if two tensors could be them."""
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
    candidates: dict[Any, Tensor] = {
        key: part for key, part in parts.items() if _could_be_scores(part)
    }
    if not all(map(_is_side_output, candidates)):
        candidates = {key: part for key, part in candidates.items() if not _is_side_output(key)}
    if not candidates:
        kind = type(output).__name__
        raise InputError(f"the model must return class scores as (batch, classes), not {kind}")
    named = [key for key in candidates if str(key).lower() in _SCORE_NAMES]
    if len(named) == 1:
        return candidates[named[0]]
    # A single score stands for two classes.
    widths = {key: max(2, part.shape[1:].numel()) for key, part in candidates.items()}
    first, *others = candidates
    # Scores usually come first and are the narrowest. Where both hold, nothing else is likely.
    if all(widths[first] < widths[other] for other in others):
        return candidates[first]
    listed = " and ".join(
        f"{key!r} of shape {tuple(part.shape)}" for key, part in candidates.items()
    )
    likeliest = min(widths, key=lambda key: widths[key])
    raise InputError(
        f"the model returns {listed}: say which holds the class scores, as in "
        f"sh.pretrained(model, scores={likeliest!r}), or with `scores` in the model's table"
    )


def named_output(output: Any, name: int | str | None) -> Any:
    """Return the part of `output` at that position, key or attribute."""
    if name is None:
        return output
    parts = _parts(output)
    if isinstance(name, int) and -len(parts) <= name < len(parts):
        return list(parts.values())[name]
    if name not in parts:
        available = ", ".join(map(repr, parts)) or "one tensor only"
        raise InputError(f"scores is {name!r}, but the model's output has {available}")
    return parts[name]


def _parts(output: Any) -> dict[Any, Any]:
    """Return the entries of a mapping, a sequence or an object, by key, position or name."""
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
    """Return a model's output as (batch, classes). One score above `threshold` means class 1."""
    scores = score_tensor(output)
    if scores.ndim == 0 or any(size != 1 for size in scores.shape[2:]):
        shape = f"shape {tuple(scores.shape)}"
        raise InputError(f"the model must return class scores as (batch, classes), not {shape}")
    scores = scores.reshape(len(scores), -1)
    if scores.dtype != torch.float64:
        scores = scores.float()
    if scores.shape[1] == 1:
        return torch.cat([torch.full_like(scores, threshold), scores], dim=1)
    return scores


def amount_scores(output: Any) -> Tensor:
    """Return a regressor's outputs as (batch, amounts), followed by their negatives."""
    amounts = _float_scores(output)
    amounts = amounts.reshape(len(amounts), -1)
    return torch.cat([amounts, -amounts], 1)


def is_map(output: Any) -> bool:
    """Return whether `output` has scores for each pixel, and none for the whole sample."""
    parts = [output] if isinstance(output, Tensor) else _parts(output).values()
    main = main_tensor(output)
    if main is None or "last_hidden_state" in _parts(output) or any(map(_could_be_scores, parts)):
        return False
    return main.is_floating_point() and main.ndim > 2


def pixel_scores(output: Any, threshold: float = 0.0) -> Tensor:
    """Return a segmenter's output as (batch, classes, height, width).

    One score above `threshold` means class 1.
    """
    scores = _float_scores(main_tensor(output))
    scores = scores[:, None] if scores.ndim == 3 else scores
    if scores.shape[1] > 1:
        return scores
    return torch.cat([torch.full_like(scores, threshold), scores], 1)


def _float_scores(output: Any) -> Tensor:
    """Return the output's scores, in at least single precision."""
    scores = score_tensor(output)
    return scores if scores.dtype == torch.float64 else scores.float()


def margin(scores: Tensor, labels: Tensor) -> Tensor:
    """Return the best wrong score less the true class's: positive where the model is wrong."""
    true_class = labels[:, None]
    best_wrong = scores.scatter(1, true_class, -torch.inf).amax(1)
    return best_wrong - scores.gather(1, true_class)[:, 0]


def task_loss(scores: Tensor, labels: Tensor, per_sample: bool = False) -> Tensor:
    """Return the cross-entropy or, with a 0 or 1 per class as labels, the summed binary ones."""
    if labels.ndim == 1:
        losses = functional.cross_entropy(scores, labels, reduction="none")
    else:
        losses = (functional.softplus(scores) - labels * scores).where(labels != IGNORED, 0).sum(1)
    return losses if per_sample else losses.mean()


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype | None]:
    """Return the device of a model's weights, and their floating type if it has any."""
    tensors = list(chain(model.parameters(), model.buffers()))
    dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)
    return (tensors[0].device if tensors else torch.device("cpu")), dtype
