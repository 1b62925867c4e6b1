"""Sentence embedding models: a transformers encoder without a head, or a `SentenceTransformer`."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from selfhealing._internal.torch.precision import at_least_single

SENTENCE_EMBEDDING = "sentence_embedding"
_POOLED = (SENTENCE_EMBEDDING, "text_embeds")
"""The outputs that a model was trained to give as a text's vector. `pooler_output` seldom is."""
_TOKEN_STATES = "last_hidden_state"


def sentence_transformer_in(model: object) -> Any:
    """Return the `SentenceTransformer` that `model` is or, as a healed model, holds. Else None."""
    if (library := sys.modules.get("sentence_transformers")) is None:
        return None
    parts = (model, getattr(model, "model", None))
    return next((part for part in parts if isinstance(part, library.SentenceTransformer)), None)


def network_of(model: Any) -> Any:
    """Return the transformers model inside a `SentenceTransformer`, or else `model` itself."""
    if (outer := sentence_transformer_in(model)) is None:
        return model
    networks = (part for part in outer.modules() if "main_input_name" in dir(type(part)))
    return next(networks, model)


def token_arguments(
    model: nn.Module, batch: Mapping[str, Any]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Return the arguments for a batch of tokens. A `SentenceTransformer` takes one mapping."""
    return ([], batch) if sentence_transformer_in(model) is None else ([dict(batch)], {})


def run_on_tokens(model: nn.Module, batch: Mapping[str, Any]) -> Any:
    args, kwargs = token_arguments(model, batch)
    return model(*args, **kwargs)


def can_generate(model: Any) -> bool:
    """Return whether `model` is one of transformers' models that generate text."""
    library = sys.modules.get("transformers")
    return library is not None and isinstance(model, library.GenerationMixin)


def is_embedding(output: Any) -> bool:
    """Return whether a language model's `output` holds vectors or token states, and no scores."""
    if not isinstance(output, Mapping) or "logits" in output:
        return False
    return any(name in output for name in (*_POOLED, _TOKEN_STATES))


def sentence_vectors(output: Mapping[str, Tensor], mask: Tensor) -> Tensor:
    """Return each text's vector: the model's own, or the mean over the tokens that `mask` marks."""
    vectors = next((output[name] for name in _POOLED if name in output), None)
    if vectors is not None:
        return vectors.to(at_least_single(vectors.dtype))
    return mean_over_tokens(output[_TOKEN_STATES], mask)


def mean_over_tokens(states: Tensor, mask: Tensor) -> Tensor:
    real = mask.bool()[..., None]
    total = states.where(real, 0).sum(1, dtype=at_least_single(states.dtype))
    return total / real.sum(1).clamp(min=1)
