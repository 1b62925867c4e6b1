"""Projecting the words in a row of token ids on a lexicon, so that any caller's tokens will do."""

import json
import re
import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import inf
from typing import Any

import torch
from torch import Tensor

from selfhealing.api.errors import InputError
from selfhealing.api.words import UNSPACED
from selfhealing.harness.text.lexicon import Lexicon

_MOST_CACHED, _MOST_BYTES = 2**17, 2**28
_MARK_BYTES = re.compile("[â\\u0100-\\u0120]")
"""How a byte-level token starts if it is a dash, a curly quote, a line break or the like."""


class Pieces:
    """A fast tokenizer's tokens, as parts of words."""

    def __init__(self, definition: str) -> None:
        """`definition` is the tokenizer's JSON."""
        from tokenizers import Tokenizer

        self.definition, self._tokenizer = definition, Tokenizer.from_str(definition)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        inner = getattr(self._tokenizer.model, "continuing_subword_prefix", None)
        vocabulary = self._tokenizer.get_vocab()
        in_bytes = "Ġ" in vocabulary
        if not (inner or any(token[:1] in ("Ġ", "▁") for token in vocabulary)):
            raise InputError("this tokenizer doesn't mark where words start, so none can be mended")
        added = self._tokenizer.get_added_tokens_decoder()
        self.letters: dict[int, str] = {}
        """What each token adds to a word. Punctuation and special tokens aren't in it."""
        self.starts: set[int] = set()
        self.foreign: set[int] = set()
        """Bytes of other letters than English ones. A word that has any is left alone."""
        for token, number in vocabulary.items():
            letters = token.removeprefix(inner) if inner else token.lstrip("Ġ▁")
            if (letters == token) == bool(inner):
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
            raise InputError("fitting against a threat needs a fast tokenizer")
        settings = json.loads(tokenizer.backend_tokenizer.to_str())
        return cls(json.dumps({**settings, "truncation": None, "padding": None}))

    def runs(self, ids: Sequence[int]) -> Iterator[tuple[int, int]]:
        """The start and end of each word, and of each other token."""
        start, letters = 0, self.letters
        for at in range(1, len(ids)):
            if ids[at] in self.starts or ids[at] not in letters or ids[at - 1] not in letters:
                yield start, at
                start = at
        if len(ids):
            yield start, len(ids)

    def word(self, run: Sequence[int]) -> str:
        """The word that a run spells. It is empty for a number or a mark."""
        if run[0] not in self.letters or not self.foreign.isdisjoint(run):
            return ""
        word = "".join(self.letters[each] for each in run)
        return word if word.isalpha() or sum(map(str.isdigit, word)) == 1 < len(word) - 2 else ""

    def words(self, ids: Sequence[int]) -> list[str]:
        return [word.lower() for a, b in self.runs(ids) if (word := self.word(ids[a:b]))]

    def whole_words(self) -> set[str]:
        return {word.lower() for each in self.starts if (word := self.word([each]))}

    def encoded(self, text: str, spaced: bool) -> list[int]:
        """The ids of `text`, after a space or not."""
        lead, whole = ("a", f"a {text}") if spaced else ("", text)
        before, ids = (
            self._tokenizer.encode(t, add_special_tokens=False).ids for t in (lead, whole)
        )
        return list(ids[len(before) :])


class Speller:
    """A word that the lexicon reads as it stands keeps its very tokens."""

    def __init__(self, pieces: Pieces, lexicon: Lexicon) -> None:
        self.pieces, self.lexicon = pieces, lexicon
        self._mended = lru_cache(_MOST_CACHED)(self._mend)
        self._encoded = lru_cache(_MOST_CACHED)(pieces.encoded)

    def __reduce__(self) -> tuple[type, tuple[Pieces, Lexicon]]:
        return Speller, (self.pieces, self.lexicon)

    def __call__(self, ids: Sequence[int]) -> tuple[list[int], list[int]]:
        """The new ids, and for each the position in `ids` that it comes from."""
        found, places = list[int](), list[int]()
        for start, end in self.pieces.runs(ids):
            new = self._mended(run := tuple(ids[start:end]))
            found += run if new is None else new
            places += range(start, end) if new is None else [start] * len(new)
        return found, places

    def _mend(self, run: tuple[int, ...]) -> list[int] | None:
        if not (word := self.pieces.word(run)):
            return None
        meant = " ".join(self.lexicon.read(word.lower()))
        if not meant:
            return []
        if meant == word.lower() and (word.isupper() or word[1:] == word[1:].lower()):
            return None
        if word[0].isupper():
            meant = meant.upper() if len(word) > 1 and word.isupper() else meant.capitalize()
        return self._encoded(meant, run[0] in self.pieces.starts)

    def packed(self) -> Tensor:
        """Compressed JSON, as bytes."""
        lexicon = self.lexicon
        capture = None if lexicon.capture == inf else lexicon.capture
        settings = capture, lexicon.drop, lexicon.mend
        content = json.dumps([self.pieces.definition, lexicon.weights, *settings])
        return torch.frombuffer(bytearray(zlib.compress(content.encode())), dtype=torch.uint8)

    @classmethod
    def unpacked(cls, packed: Tensor) -> "Speller":
        try:
            content = zlib.decompressobj().decompress(packed.numpy().tobytes(), _MOST_BYTES)
            definition, weights, capture, drop, mend = json.loads(content)
        except (zlib.error, ValueError):
            raise InputError("the controller's lexicon is damaged") from None
        return cls(Pieces(definition), Lexicon(weights, capture or inf, drop, mend))
