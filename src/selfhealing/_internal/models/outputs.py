"""The tensors that a model returns beside its scores, which healing must keep too."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from selfhealing.api.scores import is_map, main_tensor, score_tensor

_INNER_STATES = ("hidden_state", "attentions", "past_key_values")
"""transformers returns these under such names. They are what control is meant to change."""


def output_tensors(output: Any) -> dict[str, Tensor]:
    """Return every tensor in `output` by its key, field or position. Nested names have dots."""
    return {name or "0": tensor for name, tensor in _named_tensors(output, "")}


def scores_in(output: Any) -> Tensor:
    """Return the tensor that holds the model's scores, for the whole sample or for each pixel."""
    return score_tensor(main_tensor(output) if is_map(output) else output)


def other_outputs(output: Any) -> dict[str, Tensor]:
    """Return the outputs that have a row for each sample, apart from the scores."""
    if isinstance(output, Tensor):
        return {}
    scores = scores_in(output)
    return {
        name: tensor
        for name, tensor in output_tensors(output).items()
        if tensor is not scores
        and tensor.shape[:1] == scores.shape[:1]
        and not any(word in name for word in _INNER_STATES)
    }


def spread(values: Tensor) -> Tensor:
    """Return each column's standard deviation over the samples, or one for a map or a sequence."""
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    by_column = values.std(0, correction=0) if values.ndim <= 2 else values.std(correction=0)
    # A column that never varies is measured against the others.
    floor = max(1e-3 * float(by_column.mean()), 1e-6)
    return by_column.clamp(min=floor)


def _named_tensors(part: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor inside `part`, with its dotted name below `name`."""
    if isinstance(part, Tensor):
        yield name, part
        return
    if isinstance(part, Mapping):
        items = list(part.items())
    elif isinstance(part, tuple | list):
        items = list(zip(getattr(part, "_fields", range(len(part))), part, strict=True))
    else:  # an object with attributes, which is opened at the top alone
        items = [] if name else list(getattr(part, "__dict__", {}).items())
    for key, inner in items:
        yield from _named_tensors(inner, f"{name}.{key}" if name else str(key))
