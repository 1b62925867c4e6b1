"""Which edits of a word are worth a query: those that still differ after the model's defence.

An edit is read in its context, since a token may take in the characters around it.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise, takewhile, zip_longest
from math import log
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from selfhealing.api.reader import Reader, Text
from selfhealing.api.words import WORD
from selfhealing.plugins.attacks.text.spellings import NEGATIONS, families, slips, stem

Span = tuple[int, int]
_Item = TypeVar("_Item")
_LONGEST_WORD = 40
"""A longer run of letters is edited piece by piece."""
_SAMPLED = 80
"""Slips per word, beside those that are real words, where nothing undoes them."""
_COMMON_LETTERS = 32
_CONTEXT = 128
"""Characters on each side of a word. WordPiece gives up on a run of 100, which this covers."""
_SPANS_A_SPACE = re.compile(r"[^\sĠĊĉč▁][ Ġ▁]+[^\sĠĊĉč▁]")
"""A token with a space inside it, in any of the spellings that vocabularies have for one."""


class Place(NamedTuple):
    """A word, with as much of the text around it as bears on how it is read."""

    before: str
    word: str
    after: str


@dataclass(frozen=True)
class Outlook:
    """What is known about a text before any edit is tried."""

    text: Text
    slopes: dict[Span, Tensor | None]
    """The editable words, steepest first, with their gradients."""
    margin: Callable[[Tensor], Tensor]
    """Rates rows of class scores: higher is better for the attacker."""

    def word(self, span: Span) -> str:
        return self.text[-1][slice(*span)]


class Candidates:
    """The edits of each word, with no two that the model reads alike."""

    def __init__(
        self,
        reader: Reader,
        texts: Sequence[Text],
        typed: bool = True,
        forms: bool = True,
        every: bool | None = None,
        swaps: Callable[[str], Sequence[str]] = lambda _word: (),
    ) -> None:
        """Whether to look at `every` slip. By default it does if a defence may undo most."""
        self.reader, self.typed, self.swaps = reader, typed, swaps
        self.every = reader.opaque or reader.respells if every is None else every
        tokens = reader.tokenizer.get_vocab() if reader.tokenizer is not None else ()
        own = {word.lower() for text in texts for word in WORD.findall(" ".join(text))}
        vocabulary = {token.lstrip("Ġ▁") for token in tokens}
        self.known = vocabulary | own
        self.forms = families(vocabulary or own) if forms else {}
        letters = Counter(c for word in sorted(own) if not word.isascii() for c in word)
        self.alphabet = "".join(c for c, _ in letters.most_common(_COMMON_LETTERS))
        self._triples = Counter(
            chain.from_iterable(map(_triples, self.known if reader.opaque else ()))
        )
        self._joins_words = bool(_SPANS_A_SPACE.search("\n".join(tokens)))
        self._distinct: dict[Place, dict[str, tuple[int, ...]]] = {}
        self._unedited: dict[Place, tuple[int, ...]] = {}

    def exist(self, word: str) -> bool:
        """Whether `word` has any edit, be it one that the defence undoes."""
        return self.typed or bool(self.spellings(word))

    def spellings(self, word: str) -> list[str]:
        """Every edit of `word`, however the model reads it."""
        typed = slips(word, self.alphabet) if self.typed else []
        edits = self._allowed(word, [*typed, *self._whole_words(word)])
        return [] if NEGATIONS.fullmatch(word) else edits

    def place(self, outlook: Outlook, span: Span) -> Place:
        """Return the word at `span` in its context, which most tokenizers end at a space."""
        text, (start, end) = outlook.text[-1], span
        before, after = text[max(0, start - _CONTEXT) : start], text[end : end + _CONTEXT]
        if self.reader.opaque:
            before = after = ""
        elif not self._joins_words:
            before, after = before[max(0, before.rfind(" ")) :], after.partition(" ")[0]
        return Place(before, text[start:end], after)

    def distinct(self, place: Place) -> Mapping[str, tuple[int, ...]]:
        """Each edit with the ids that the model gets for its place, which are not the word's."""
        if place not in self._distinct:
            typed = slips(place.word, self.alphabet) if self.typed else []
            real = [each for each in typed if each.lower() in self.known]
            forms = self._whole_words(place.word)
            some = typed if self.every else typed[:_SAMPLED]
            found = self._read(place, in_turns(some[::2], some[1::2], forms, real))
            if len(found) < len(some) / 2 and not (self.every or self.reader.respells):
                found = self._read(place, in_turns(typed, forms, real))  # the tokenizer corrects
            self._distinct[place] = found
        return self._distinct[place]

    def estimates(self, place: Place, slope: Tensor) -> Tensor:
        """For each distinct edit, the margin's rise to first order, from the word's gradient."""
        readings = _without_context([*self.distinct(place).values(), self._unedited[place]])
        weight = self.reader.embeddings.weight.detach()
        ids = torch.tensor([*chain.from_iterable(readings)], device=weight.device).long()
        starts = ids.new_tensor([0, *accumulate(map(len, readings[:-1]))])
        along = torch.nn.functional.embedding_bag(ids, weight, starts).float().cpu() @ slope
        return along[:-1] - along[-1]

    def vote_gains(self, outlook: Outlook, span: Span) -> Tensor | None:
        """For each distinct edit, exactly what it gains from a defence whose words vote."""
        edits = self.distinct(place := self.place(outlook, span))
        votes = self.reader.votes([self._unedited[place], *edits.values()])
        return None if votes is None else outlook.margin(votes[1:] - votes[0])

    def ordered(self, outlook: Outlook, span: Span, corrected: bool = False) -> list[str]:
        """The likeliest edits first. Others take turns with them, since the estimate is rough.

        Where slips are `corrected` out of sight, those most like real words go first.
        """
        place, slope = self.place(outlook, span), outlook.slopes[span]
        edits = list(self.distinct(place))

        def by(values: Tensor) -> list[str]:
            return [edits[at] for at in values.argsort(descending=True, stable=True).tolist()]

        if slope is None or not edits:
            return sorted(edits, key=self._likeness, reverse=True) if corrected else edits
        estimates = self.estimates(place, slope)
        if (gains := self.vote_gains(outlook, span)) is not None:
            return in_turns(by(estimates + gains), by(gains), by(estimates))
        best = by(estimates)
        return in_turns(best[::2], edits, best[1::2])

    def _whole_words(self, word: str) -> list[str]:
        return in_turns(self.forms.get(stem(word), []), self.swaps(word))

    def _likeness(self, edit: str) -> tuple[bool, float]:
        counts = [log(0.1 + self._triples[each]) for each in _triples(edit.lower())]
        return edit.lower() in self.known, min(counts, default=0) + sum(counts) / (len(counts) or 1)

    def _allowed(self, word: str, edits: Iterable[str]) -> list[str]:
        return [e for e in edits if e.lower() != word.lower() and not NEGATIONS.fullmatch(e)]

    def _read(self, place: Place, edits: list[str]) -> dict[str, tuple[int, ...]]:
        edits = [place.word, *self._allowed(place.word, edits)]
        readings = self.reader.readings([place.before + edit + place.after for edit in edits])
        self._unedited[place] = readings[0]
        first: dict[tuple[int, ...], str] = {}
        for edit, ids in zip(edits, readings, strict=True):
            first.setdefault(ids, edit)
        return {edit: ids for ids, edit in first.items() if edit != place.word}


def _without_context(readings: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Return `readings` without the ids that all of them start with, or all end with."""

    def shared_start(rows: Sequence[tuple[int, ...]]) -> int:
        return len([*takewhile(lambda ids: len(set(ids)) == 1, zip(*rows, strict=False))])

    start = shared_start(readings)
    backwards = [ids[start:][::-1] for ids in readings]
    end = shared_start(backwards)
    return [ids[end:][::-1] for ids in backwards]


def word_slopes(reader: Reader, text: Text, slope: Tensor | None) -> dict[Span, Tensor | None]:
    """The last text's editable words with their gradients: the steepest first, else the longest."""
    spans = [
        span
        for found in WORD.finditer(text[-1])
        if not found[0].isdigit() and not NEGATIONS.fullmatch(found[0])
        for span in pairwise([*range(*found.span(), _LONGEST_WORD), found.end()])
    ]
    if not spans or slope is None or not (places := reader.spans(text)):
        return dict.fromkeys(sorted(spans, key=lambda span: span[0] - span[1]))
    first, last = torch.tensor(places).T
    own = {s: slope[(first < s[1]) & (last > s[0])] for s in spans if s[0] < last.max()}
    return {span: own[span].sum(0) for span in sorted(own, key=lambda s: -float(own[s].norm()))}


def edited(text: Text, edits: Mapping[Span, str]) -> Text:
    pieces, done = [], 0
    for (start, end), word in sorted(edits.items()):
        pieces += [text[-1][done:start], word]
        done = end
    return (*text[:-1], "".join(pieces) + text[-1][done:])


def in_turns(*lists: Sequence[_Item]) -> list[_Item]:
    mixed = chain.from_iterable(zip_longest(*lists))
    return list(dict.fromkeys(each for each in mixed if each is not None))


def _triples(word: str) -> list[str]:
    return [f" {word} "[at : at + 3] for at in range(len(word))]
