"""The parts that the variants put in the place of TextAttack's own."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from lemminflect import getAllLemmas
from textattack.constraints.semantics.sentence_encoders import SentenceEncoder
from textattack.transformations import WordSwap
from torch import Tensor
from transformers import AutoModel, AutoTokenizer


class Synonyms(WordSwap):  # type: ignore[misc]
    """Every single word that shares a WordNet sense with a word, or with its base form."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._senses = _senses(folder)

    def _get_replacement_words(self, word: str) -> list[str]:
        plain = word.lower()
        forms = {plain, *(base for bases in getAllLemmas(plain).values() for base in bases)}
        found = {each for form in forms for sense in self._senses.get(form, ()) for each in sense}
        return sorted(each for each in found if each.isalpha() and each.lower() != plain)


@cache
def _senses(folder: Path) -> dict[str, list[list[str]]]:
    """NLTK's reader refuses Debian's copy, which lacks the `lexnames` file.

    A sense's line is: offset, file, type, the number of words in hex, then each word and an id.
    """
    found = defaultdict(list)
    for part in ("noun", "verb", "adj", "adv"):
        for line in (folder / f"data.{part}").read_text("utf-8").splitlines():
            if not line.startswith(" "):  # the licence
                fields = line.split()
                words = fields[4 : 4 + 2 * int(fields[3], 16) : 2]
                sense = [re.sub(r"\(\w+\)$", "", word) for word in words]
                for word in sense:
                    found[word.lower()].append(sense)
    return dict(found)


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
        return summed[[distinct.index(each) for each in sentences]]


@cache
def _encoder(name: str) -> tuple[Any, Any]:
    return AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
