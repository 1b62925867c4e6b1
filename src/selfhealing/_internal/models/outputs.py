"""The tensors that a model returns, all of which healing must keep."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from selfhealing.api.errors import InputError
from selfhealing.api.scores import is_map, main_tensor, score_tensor

_INNER_STATES = ("hidden_states", "attentions", "past_key_values")
"""transformers returns these under such names. They are what control is meant to change."""
_LAST_STATE = "last_hidden_state"
"""This is an inner state too in a model with logits, and else what the model is for."""
_EMBEDDINGS = (
    "sentence_embedding",
    "image_embeds",
    "text_embeds",
    "embedding",
    "embeddings",
    "pooler_output",
    _LAST_STATE,
)
"""The names under which models return an embedding, the likeliest first."""


def output_tensors(output: Any) -> dict[str, Tensor]:
    """Return every tensor in `output` by its key, field or position. Nested names have dots."""
    return {name or "0": tensor for name, tensor in _named_tensors(output, "")}


def sample_outputs(output: Any) -> dict[str, Tensor]:
    """Return the outputs that have a row for each sample, apart from inner states."""
    tensors, main = output_tensors(output), main_tensor(output)
    if isinstance(output, Tensor):
        return tensors
    if main is None:  # every tensor is nested, or an attribute
        main = next((tensor for tensor in tensors.values() if tensor.ndim), torch.zeros(()))
    inner = (*_INNER_STATES, _LAST_STATE) if "logits" in tensors else _INNER_STATES
    return {
        name: tensor
        for name, tensor in tensors.items()
        if tensor.shape[:1] == main.shape[:1] and not any(word in name for word in inner)
    }


def scores_in(output: Any) -> Tensor:
    """Return the tensor that holds the model's scores, for the whole sample or for each pixel."""
    return score_tensor(main_tensor(output) if is_map(output) else output)


def names_an_embedding(output: Any) -> bool:
    """Return whether the names in `output` say that it is an embedding, and has no scores."""
    names = output_tensors(output).keys()
    if "logits" in names:
        return False
    return _LAST_STATE in names or (bool(names) and names <= set(_EMBEDDINGS))


def embedding_in(output: Any) -> Tensor:
    """Return the tensor that holds the model's embedding: a named one, or else the first."""
    floats = {
        name: tensor
        for name, tensor in sample_outputs(output).items()
        if tensor.is_floating_point()
    }
    if not floats:
        raise InputError(f"the model must return an embedding, not {type(output).__name__}")
    return floats[next((name for name in _EMBEDDINGS if name in floats), next(iter(floats)))]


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
