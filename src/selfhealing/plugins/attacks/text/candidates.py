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
"""Slips in a word outside ASCII use this many of the commonest letters of such words."""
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
    gradients: dict[Span, Tensor | None]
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
        exhaustive: bool = False,
    ) -> None:
        """Collect the known words.

        `typed` and `forms` say whether slips and other forms of a word count as edits. `every` says
        whether to look at every slip. By default it does if a defence may undo most.
        An `exhaustive` search passes over an edit only if the model is sure to read it as another.
        """
        self.reader, self.typed, self.swaps = reader, typed, swaps
        self.every = (reader.opaque or reader.respells) if every is None else every
        self._defended = not (exhaustive and reader.reads_in_context)
        tokens = reader.tokenizer.get_vocab() if reader.tokenizer is not None else ()
        text_words = {word.lower() for text in texts for word in WORD.findall(" ".join(text))}
        vocabulary = {token.lstrip("Ġ▁") for token in tokens}
        self.known = vocabulary | text_words
        self.forms = families(vocabulary or text_words) if forms else {}
        letters = Counter(
            letter for word in sorted(text_words) if not word.isascii() for letter in word
        )
        self.alphabet = "".join(letter for letter, _ in letters.most_common(_COMMON_LETTERS))
        self._trigram_counts = Counter[str]()
        if reader.opaque:
            self._trigram_counts.update(chain.from_iterable(map(_trigrams, self.known)))
        self._joins_words = bool(_SPANS_A_SPACE.search("\n".join(tokens)))
        self._distinct: dict[Place, dict[str, tuple[int, ...]]] = {}
        self._unedited: dict[Place, tuple[int, ...]] = {}

    def exist(self, word: str) -> bool:
        """Return whether `word` has any edit, be it one that the defence undoes."""
        return self.typed or bool(self.spellings(word))

    def spellings(self, word: str) -> list[str]:
        """Return every edit of `word`, however the model reads it."""
        typed = slips(word, self.alphabet) if self.typed else []
        edits = self._allowed(word, [*typed, *self._whole_words(word)])
        return [] if NEGATIONS.fullmatch(word) else edits

    def place(self, outlook: Outlook, span: Span) -> Place:
        """Return the word at `span` in its context, which most tokenizers end at a space."""
        text = outlook.text[-1]
        start, end = span
        before, after = text[max(0, start - _CONTEXT) : start], text[end : end + _CONTEXT]
        if self.reader.opaque:
            before = after = ""
        elif not self._joins_words:
            before, after = before[max(0, before.rfind(" ")) :], after.partition(" ")[0]
        return Place(before, text[start:end], after)

    def distinct(self, place: Place) -> Mapping[str, tuple[int, ...]]:
        """Return the edits that the model reads differently from the word, each with its ids."""
        if place not in self._distinct:
            typed = slips(place.word, self.alphabet) if self.typed else []
            real_words = [slip for slip in typed if slip.lower() in self.known]
            forms = self._whole_words(place.word)
            sampled = typed if self.every else typed[:_SAMPLED]
            readings = self._distinct_readings(
                place, in_turns(sampled[::2], sampled[1::2], forms, real_words)
            )
            if len(readings) < len(sampled) / 2 and not (self.every or self.reader.respells):
                readings = self._distinct_readings(
                    place, in_turns(typed, forms, real_words)
                )  # the tokenizer corrects
            self._distinct[place] = readings
        return self._distinct[place]

    def estimates(self, place: Place, gradient: Tensor) -> Tensor:
        """Estimate the margin's rise for each distinct edit, to first order in the embeddings."""
        readings = _without_context([*self.distinct(place).values(), self._unedited[place]])
        weight = self.reader.embeddings.weight.detach()
        ids = torch.tensor([*chain.from_iterable(readings)], device=weight.device).long()
        starts = ids.new_tensor([0, *accumulate(map(len, readings[:-1]))])
        projections = (
            torch.nn.functional.embedding_bag(ids, weight, starts).float().cpu() @ gradient
        )
        return projections[:-1] - projections[-1]

    def vote_gains(self, outlook: Outlook, span: Span) -> Tensor | None:
        """Return exactly what each distinct edit gains from a defence whose words vote."""
        place = self.place(outlook, span)
        edits = self.distinct(place)
        votes = self.reader.votes([self._unedited[place], *edits.values()])
        return None if votes is None else outlook.margin(votes[1:] - votes[0])

    def ordered(self, outlook: Outlook, span: Span, corrected: bool = False) -> list[str]:
        """Return the edits, the likeliest first, in turns with others since the estimate is rough.

        Where slips are `corrected` out of sight, those most like real words go first.
        """
        place, gradient = self.place(outlook, span), outlook.gradients[span]
        edits = list(self.distinct(place))

        def ranked_by(values: Tensor) -> list[str]:
            return [edits[index] for index in values.argsort(descending=True, stable=True).tolist()]

        if gradient is None or not edits:
            return sorted(edits, key=self._likeness, reverse=True) if corrected else edits
        estimates = self.estimates(place, gradient)
        gains = self.vote_gains(outlook, span)
        if gains is not None:
            return in_turns(ranked_by(estimates + gains), ranked_by(gains), ranked_by(estimates))
        best = ranked_by(estimates)
        return in_turns(best[::2], edits, best[1::2])

    def _whole_words(self, word: str) -> list[str]:
        """Return the other forms of `word`, in turns with the words that may replace it."""
        return in_turns(self.forms.get(stem(word), []), self.swaps(word))

    def _likeness(self, edit: str) -> tuple[bool, float]:
        """Rate how like a real word `edit` is: by being one, then by its trigrams' counts."""
        log_counts = [log(0.1 + self._trigram_counts[gram]) for gram in _trigrams(edit.lower())]
        rarest = min(log_counts, default=0)
        mean = sum(log_counts) / (len(log_counts) or 1)
        return edit.lower() in self.known, rarest + mean

    def _allowed(self, word: str, edits: Iterable[str]) -> list[str]:
        """Drop the edits that change only the case, or that make a negation."""
        return [
            edit for edit in edits if edit.lower() != word.lower() and not NEGATIONS.fullmatch(edit)
        ]

    def _distinct_readings(self, place: Place, edits: list[str]) -> dict[str, tuple[int, ...]]:
        """Return the first of `edits` for each new way that the model reads the place."""
        edits = [place.word, *self._allowed(place.word, edits)]
        passages = [place.before + edit + place.after for edit in edits]
        readings = self.reader.readings(passages, self._defended)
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


def word_gradients(
    reader: Reader, text: Text, gradient: Tensor | None
) -> dict[Span, Tensor | None]:
    """Return the last text's editable words with their gradients, the steepest first.

    Without a gradient, the longest words come first.
    """
    spans = [
        span
        for match in WORD.finditer(text[-1])
        if not match[0].isdigit() and not NEGATIONS.fullmatch(match[0])
        for span in pairwise([*range(*match.span(), _LONGEST_WORD), match.end()])
    ]
    token_spans = reader.spans(text) if spans and gradient is not None else None
    if gradient is None or not token_spans:
        return dict.fromkeys(sorted(spans, key=lambda span: span[0] - span[1]))
    token_starts, token_ends = torch.tensor(token_spans).T
    by_word = {
        (start, end): gradient[(token_starts < end) & (token_ends > start)]
        for start, end in spans
        if start < token_ends.max()  # the model reads no further
    }
    steepest_first = sorted(by_word, key=lambda span: -float(by_word[span].norm()))
    return {span: by_word[span].sum(0) for span in steepest_first}


def edited(text: Text, edits: Mapping[Span, str]) -> Text:
    """Return `text` with each span of its last part replaced by its edit."""
    pieces, done = [], 0
    for (start, end), word in sorted(edits.items()):
        pieces += [text[-1][done:start], word]
        done = end
    return (*text[:-1], "".join(pieces) + text[-1][done:])


def in_turns(*lists: Sequence[_Item]) -> list[_Item]:
    """Interleave the lists, and drop any item that came before."""
    mixed = chain.from_iterable(zip_longest(*lists))
    return list(dict.fromkeys(item for item in mixed if item is not None))


def _trigrams(word: str) -> list[str]:
    return [f" {word} "[start : start + 3] for start in range(len(word))]
