"""Correcting the slips in a row of token ids, so that any caller's tokens will do."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from itertools import groupby
from math import inf, isfinite

from torch import Tensor

from selfhealing.api.words import WORD
from selfhealing.harness.text.slips.casing import Cased, Casing
from selfhealing.harness.text.slips.decoder import Decoder, Odds, Written
from selfhealing.harness.text.slips.word_model import WordModel
from selfhealing.harness.text.speller import Pieces, packed, unpacked

_MENDABLE = re.compile(r"(?!\d+\D{1,2}$|\D{1,3}\d+$)(?=.*\D.*\D)[^23478]+|\D+")
"""Letters, perhaps with digits that OCR makes of letters. 10am, 15th and mp5 are no words."""
_APOSTROPHES = ("'", "’")
_OF_ADDRESSES, _DOMAINS = tuple("@#/\\_"), (".com", ".org", ".net", ".edu", ".gov")
"""A word beside one of these marks, or before a domain, is part of an address or a handle."""
_SENTENCE_ENDS = ("", ".", "!", "?")
"""The empty mark is a special token, such as the one between the two texts of a pair."""
_LONGEST_ACRONYM = 4
"""A word of up to this many capitals among small words is never taken to be misspelt."""
_LONGEST_ENDING = 2
"""What follows an apostrophe is an ending, such as the "ll" of "we'll", up to this length."""
_MOST_CACHED = 2**12
"""The most texts whose reading is remembered. Attacks and checks ask for each several times."""


@dataclass(frozen=True)
class _Parsed:
    """A row of ids as runs of tokens, each of which is a word or not."""

    runs: list[tuple[int, int]]
    written: list[Written]
    """One for each run."""
    cased: dict[int, Cased]
    """The words that may change, by the number of their run."""
    marks: list[str | None]
    """For each run that is no word, how it is written."""

    def parts(self) -> Iterator[list[str]]:
        """Yield the words of each text of a pair apart, since one may recur with many others."""
        pairs = zip(self.marks, self.written, strict=True)
        for is_special, part in groupby(pairs, lambda pair: pair[0] == ""):
            if not is_special:
                yield ["" if word.fixed else word.spelling for _, word in part]


class Corrector:
    """Mends the spelling, the spaces and the letter case of a text that is outside the dead band.

    A text is inside while its log odds of being damaged are at most `edge`.
    """

    def __init__(self, pieces: Pieces, decoder: Decoder, casing: Casing, edge: float = 0.0) -> None:
        self.pieces, self.decoder, self.casing, self.edge = pieces, decoder, casing, edge
        self._mended = lru_cache(_MOST_CACHED)(self._mend)

    def __reduce__(self) -> tuple[type, tuple[Pieces, Decoder, Casing, float]]:
        return Corrector, (self.pieces, self.decoder, self.casing, self.edge)

    @classmethod
    def fitted(cls, pieces: Pieces, rows: Iterable[Sequence[int]]) -> "Corrector":
        """Learn the words and the letter case of the clean texts whose ids are `rows`."""
        texts, vocabulary = [_parsed(pieces, ids) for ids in rows], pieces.whole_words()
        spellings = (part for text in texts for part in text.parts())
        model = WordModel.fitted(spellings, list(dict.fromkeys(map(str.lower, vocabulary))))
        cased = list(dict.fromkeys(tuple(text.cased.values()) for text in texts))
        return cls(pieces, Decoder(model), Casing.fitted(cased, vocabulary, model.words))

    def with_edge(self, edge: float) -> "Corrector":
        return Corrector(self.pieces, self.decoder, self.casing, edge)

    def odds(self, ids: Sequence[int]) -> Odds:
        """Return the log odds of a text, by its spelling or its case, whichever says more."""
        text = _parsed(self.pieces, ids)
        by_case = self.casing.evidence(list(text.cased.values()))
        return Odds(*(max(odds, by_case) for odds in self.decoder.odds(text.written)))

    def __call__(self, ids: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
        """Return the new ids, and for each the position in `ids` that it comes from."""
        mended = self._mended(tuple(ids)) if isfinite(self.edge) else None
        return mended or (ids, range(len(ids)))

    def changes(self, ids: Sequence[int]) -> bool:
        return list(self(ids)[0]) != list(ids)

    def _mend(self, ids: tuple[int, ...]) -> tuple[list[int], list[int]] | None:
        text = _parsed(self.pieces, ids)
        cased = list(text.cased.values())
        damaged = self.decoder.odds(text.written).damaged
        if max(damaged, self.casing.evidence(cased)) <= self.edge:
            return None
        readings = [word.spelling for word in text.written]
        if damaged > 0:
            readings = self.decoder.read(text.written)
        restored = self.casing.restored(cased, [readings[run] for run in text.cased])
        meant = dict(zip(text.cased, restored, strict=True))
        new_ids: list[int] = []
        positions: list[int] = []
        for run, (start, end) in enumerate(text.runs):
            if run in meant and meant[run] != text.cased[run].word:
                tokens = self.pieces.encoded(meant[run], ids[start] in self.pieces.starts)
                new_ids += tokens
                positions += [start] * len(tokens)
            else:
                new_ids += ids[start:end]
                positions += range(start, end)
        return new_ids, positions

    def packed(self) -> Tensor:
        """Return the tokenizer and all that was fitted, in a tensor of bytes."""
        model, edge = self.decoder.model, self.edge if isfinite(self.edge) else None
        words = [model.words, model.pairs, model.unknown]
        return packed([self.pieces.definition, words, asdict(self.casing), edge])

    @classmethod
    def unpacked(cls, stored: Tensor) -> "Corrector":
        definition, words, casing, edge = unpacked(stored, parts=4)
        decoder = Decoder(WordModel(*words))
        return cls(Pieces(definition), decoder, Casing(**casing), inf if edge is None else edge)


def _parsed(pieces: Pieces, ids: Sequence[int]) -> _Parsed:
    runs = list(pieces.runs(ids))
    words = [pieces.spelling(ids[start:end]) for start, end in runs]
    marks = [
        None if word else pieces.mark(ids[start])
        for word, (start, _) in zip(words, runs, strict=True)
    ]
    shown = [mark or word for word, mark in zip(words, marks, strict=True)]
    # A word may go on in a token that isn't all letters, such as one with a vowel sign or a comma.
    joined = [False] * (len(runs) + 1)
    for run in range(1, len(runs)):
        meeting = shown[run - 1][-1:] + shown[run][:1]
        is_inside = len(meeting) == 2 and WORD.fullmatch(meeting) is not None
        joined[run] = is_inside and ids[runs[run][0]] not in pieces.starts
    # In a text that is all in capitals or in title case, a capital says nothing of names.
    has_small_words = any(map(str.islower, words))
    written, cased, opens = [], {}, True
    for run, (word, mark) in enumerate(zip(words, marks, strict=True)):
        if not _MENDABLE.fullmatch(word):
            written.append(Written(""))
        elif not pieces.foreign.isdisjoint(ids[slice(*runs[run])]):
            written.append(Written(word, fixed=True))
        else:
            like_a_name = has_small_words and word[0].isupper() and not opens
            fixed = joined[run] or joined[run + 1] or _is_no_word_by_itself(run, shown)
            is_acronym = has_small_words and word.isupper() and 1 < len(word) <= _LONGEST_ACRONYM
            written.append(Written(word.lower(), like_a_name, fixed or is_acronym))
            cased[run] = Cased(word, opens)
        opens = mark in _SENTENCE_ENDS or (opens and not word)
    return _Parsed(runs, written, cased, marks)


def _is_no_word_by_itself(run: int, shown: Sequence[str]) -> bool:
    """Return whether a run is part of an address, or of a contraction such as "didn't"."""
    before, after = shown[run - 1] if run else "", "".join(shown[run + 1 : run + 3]).lower()
    if before.endswith(_OF_ADDRESSES) or after.startswith(_OF_ADDRESSES) or after in _DOMAINS:
        return True
    is_ending = before in _APOSTROPHES and len(shown[run]) <= _LONGEST_ENDING
    return is_ending or (after[:1] in _APOSTROPHES and after[1:2] == "t")
