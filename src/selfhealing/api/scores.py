"""Class scores, whatever a model wraps them in, and the margin between classes."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from selfhealing.api.errors import InputError


def main_tensor(output: Any) -> Tensor | None:
    """The tensor that matters in a module's output: `logits`, or else the first one."""
    if isinstance(output, Tensor):
        return output
    if isinstance(logits := getattr(output, "logits", None), Tensor):
        return logits
    if isinstance(output, Mapping):
        output = [output["logits"]] if "logits" in output else list(output.values())
    parts = output if isinstance(output, tuple | list) else ()
    return next((part for part in parts if isinstance(part, Tensor) and part.ndim), None)


def class_scores(output: Any, threshold: float = 0.0) -> Tensor:
    """A model's output as (batch, classes). One score above `threshold` means class 1."""
    scores = main_tensor(output)
    if scores is None or scores.ndim == 0 or any(size != 1 for size in scores.shape[2:]):
        found = type(output).__name__ if scores is None else f"shape {tuple(scores.shape)}"
        raise InputError(f"the model must return class scores as (batch, classes), not {found}")
    scores = scores.reshape(len(scores), -1)
    if scores.dtype != torch.float64:
        scores = scores.float()
    if scores.shape[1] == 1:
        return torch.cat([torch.full_like(scores, threshold), scores], dim=1)
    return scores


def margin(scores: Tensor, labels: Tensor) -> Tensor:
    """The best wrong score less the true class's: positive where the model is wrong."""
    own = labels[:, None]
    return scores.scatter(1, own, -torch.inf).amax(1) - scores.gather(1, own)[:, 0]


def task_loss(scores: Tensor, labels: Tensor, per_sample: bool = False) -> Tensor:
    """Cross-entropy; with a 0 or 1 per class as labels, the sum of the binary ones."""
    if labels.ndim == 1:
        losses = functional.cross_entropy(scores, labels, reduction="none")
    else:
        losses = (functional.softplus(scores) - labels * scores).sum(1)
    return losses if per_sample else losses.mean()


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype | None]:
    """Where a model's weights are, and their floating type if it has any."""
    tensors = list(chain(model.parameters(), model.buffers()))
    dtype = next((each.dtype for each in tensors if each.is_floating_point()), None)
    return (tensors[0].device if tensors else torch.device("cpu")), dtype


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16 natively, and so gains by it."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    # Older releases of torch have no public way to ask, and so search in float32.
    features: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return device.type == "cpu" and bool(features.get("avx512_bf16"))
