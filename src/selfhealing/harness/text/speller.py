"""Projecting the words in a row of token ids on a lexicon, so that any caller's tokens will do."""

import json
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from math import inf
from typing import Any

import torch
from torch import Tensor

from selfhealing.api.errors import InputError
from selfhealing.api.words import UNSPACED
from selfhealing.harness.text.lexicon import Lexicon

_MOST_CACHED = 2**17
"""The most words whose mended tokens are remembered."""
_MOST_BYTES = 2**28
"""The most that a saved lexicon is decompressed to."""
_MARK_BYTES = re.compile("[â\\u0100-\\u0120]")
"""How a byte-level token starts if it is a dash, a curly quote, a line break or the like."""


class Pieces:
    """A fast tokenizer's tokens, as parts of words."""

    def __init__(self, definition: str) -> None:
        """Sort the tokens of the tokenizer whose JSON is `definition`."""
        from tokenizers import Tokenizer

        self.definition, self._tokenizer = definition, Tokenizer.from_str(definition)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        continuation_prefix = getattr(self._tokenizer.model, "continuing_subword_prefix", None)
        vocabulary = self._tokenizer.get_vocab()
        in_bytes = "Ġ" in vocabulary
        if not (continuation_prefix or any(token[:1] in ("Ġ", "▁") for token in vocabulary)):
            raise InputError("this tokenizer doesn't mark where words start, so none can be mended")
        added = self._tokenizer.get_added_tokens_decoder()
        self._separators = set(self._tokenizer.encode("", "").ids)
        self.letters: dict[int, str] = {}
        """What each token adds to a word. Punctuation and special tokens aren't in it."""
        self.starts: set[int] = set()
        self.foreign: set[int] = set()
        """Bytes of other letters than English ones. A word that has any is left alone."""
        for token, number in vocabulary.items():
            if continuation_prefix:  # the tokens that continue a word are marked
                letters = token.removeprefix(continuation_prefix)
                starts_word = letters == token
            else:  # the tokens that start one are
                letters = token.lstrip("Ġ▁")
                starts_word = letters != token
            if starts_word:
                self.starts.add(number)
            if number in added or UNSPACED.search(letters):
                continue
            if in_bytes and not letters.isascii():
                if not _MARK_BYTES.match(letters):
                    self.foreign.add(number)
                    self.letters[number] = letters
            elif letters.isalnum() or not letters:  # a bare space starts the word after it
                self.letters[number] = letters

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Pieces, (self.definition,)

    @classmethod
    def of(cls, tokenizer: Any) -> "Pieces":
        if not getattr(tokenizer, "is_fast", False):
            raise InputError("mending words needs a fast tokenizer")
        settings = json.loads(tokenizer.backend_tokenizer.to_str())
        return cls(json.dumps({**settings, "truncation": None, "padding": None}))

    def tokenizer(self, longest: int) -> Any:
        """Return the tokenizer in transformers' form, cutting texts at `longest` tokens."""
        from tokenizers import Tokenizer
        from transformers import PreTrainedTokenizerFast

        tokenizer = Tokenizer.from_str(self.definition)
        return PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_max_length=longest)

    def runs(self, ids: Sequence[int]) -> Iterator[tuple[int, int]]:
        """Yield the start and the end of each word, and of each other token."""
        start, letters = 0, self.letters
        for index in range(1, len(ids)):
            if (
                ids[index] in self.starts
                or ids[index] not in letters
                or ids[index - 1] not in letters
            ):
                yield start, index
                start = index
        if len(ids):
            yield start, len(ids)

    def word(self, run: Sequence[int]) -> str:
        """Return the word that a run of tokens spells. It is empty for a number or a mark."""
        if run[0] not in self.letters or not self.foreign.isdisjoint(run):
            return ""
        word = self.spelling(run)
        has_stray_digit = len(word) > 3 and sum(map(str.isdigit, word)) == 1
        return word if word.isalpha() or has_stray_digit else ""

    def spelling(self, run: Sequence[int]) -> str:
        """Return the letters and digits of a run of tokens, which are none for a mark."""
        return "".join(self.letters.get(token, "") for token in run)

    def mark(self, token: int) -> str:
        """Return a token that is no part of a word, as it is written. A special one is empty."""
        if token in self._separators:
            return ""
        return self._tokenizer.decode([token]).strip().removeprefix("##")

    def words(self, ids: Sequence[int]) -> list[str]:
        """Return the words that `ids` spell, in lower case."""
        spelled = (self.word(ids[start:end]) for start, end in self.runs(ids))
        return [word.lower() for word in spelled if word]

    def whole_words(self) -> list[str]:
        """Return the words that are one token, in the tokenizer's order."""
        return [word for token in sorted(self.starts) if (word := self.word([token]))]

    def encoded(self, text: str, spaced: bool) -> list[int]:
        """Return the ids of `text`, as it is read after a space or at the very start."""
        lead, whole = ("a", f"a {text}") if spaced else ("", text)
        lead_ids = self._tokenizer.encode(lead, add_special_tokens=False).ids
        ids = self._tokenizer.encode(whole, add_special_tokens=False).ids
        return list(ids[len(lead_ids) :])


class Speller:
    """Mends the words in a row of ids. One that the lexicon reads as it stands keeps its tokens."""

    def __init__(self, pieces: Pieces, lexicon: Lexicon) -> None:
        self.pieces, self.lexicon = pieces, lexicon
        self._mended = lru_cache(_MOST_CACHED)(self._mend)
        self._encoded = lru_cache(_MOST_CACHED)(pieces.encoded)

    def __reduce__(self) -> tuple[type, tuple[Pieces, Lexicon]]:
        return Speller, (self.pieces, self.lexicon)

    def __call__(self, ids: Sequence[int]) -> tuple[list[int], list[int]]:
        """Return the new ids, and for each the position in `ids` that it comes from."""
        new_ids: list[int] = []
        positions: list[int] = []
        for start, end in self.pieces.runs(ids):
            run = tuple(ids[start:end])
            mended = self._mended(run)
            if mended is None:
                new_ids += run
                positions += range(start, end)
            else:
                new_ids += mended
                positions += [start] * len(mended)
        return new_ids, positions

    def _mend(self, run: tuple[int, ...]) -> list[int] | None:
        """Return the ids of what the run's word was meant to be, or None if it stands as it is."""
        word = self.pieces.word(run)
        if not word:
            return None
        meant = " ".join(self.lexicon.read(word.lower()))
        if not meant:
            return []
        usual_case = word.isupper() or word[1:] == word[1:].lower()
        if meant == word.lower() and usual_case:
            return None
        if word[0].isupper():
            meant = meant.upper() if len(word) > 1 and word.isupper() else meant.capitalize()
        return self._encoded(meant, run[0] in self.pieces.starts)

    def packed(self) -> Tensor:
        """Return the tokenizer and the lexicon, in a tensor of bytes."""
        lexicon = self.lexicon
        capture = None if lexicon.capture == inf else lexicon.capture
        settings = capture, lexicon.drop, lexicon.mend
        return packed([self.pieces.definition, lexicon.weights, *settings])

    @classmethod
    def unpacked(cls, stored: Tensor) -> "Speller":
        definition, weights, capture, drop, mend = unpacked(stored, parts=5)
        return cls(Pieces(definition), Lexicon(weights, capture or inf, drop, mend))


def packed(parts: list[Any]) -> Tensor:
    """Return `parts` as compressed JSON, in a tensor of bytes."""
    return torch.frombuffer(bytearray(zlib.compress(json.dumps(parts).encode())), dtype=torch.uint8)


def unpacked(stored: Tensor, parts: int) -> list[Any]:
    """Return the `parts` values that `packed` was given."""
    with suppress(zlib.error, ValueError):
        content = json.loads(zlib.decompressobj().decompress(stored.numpy().tobytes(), _MOST_BYTES))
        if isinstance(content, list) and len(content) == parts:
            return content
    raise InputError("the controller's lexicon is damaged")
