"""The parts that the variants put in the place of TextAttack's own."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from textattack.constraints.semantics.sentence_encoders import SentenceEncoder
from textattack.transformations import WordSwap
from torch import Tensor
from transformers import AutoModel, AutoTokenizer


class Synonyms(WordSwap):  # type: ignore[misc]
    """Swaps a word for each of its `synonyms`."""

    def __init__(self, synonyms: Callable[[str], list[str]]) -> None:
        super().__init__()
        self._get_replacement_words = synonyms


class Similarity(SentenceEncoder):  # type: ignore[misc]
    """A sentence-transformers model with mean pooling, run by transformers alone."""

    def __init__(self, name: str, threshold: float) -> None:
        super().__init__(threshold, "cosine", window_size=15, skip_text_shorter_than_window=False)
        self._tokenizer, self._model = _encoder(name)

    @torch.no_grad()
    def encode(self, sentences: Sequence[str]) -> Tensor:
        distinct = list(dict.fromkeys(sentences))
        batch = self._tokenizer(distinct, padding=True, truncation=True, return_tensors="pt")
        summed: Tensor = (self._model(**batch)[0] * batch["attention_mask"][..., None]).sum(1)
        return summed[[distinct.index(sentence) for sentence in sentences]]


@cache
def _encoder(name: str) -> tuple[Any, Any]:
    return AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
