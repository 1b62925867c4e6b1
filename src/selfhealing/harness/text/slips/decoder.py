"""From the words of a text as they were written to the words that were meant.

A text is explained in several ways: as clean, as full of names, as being in another language, and
as having slips in a few words, many or nearly all. The odds of the slips against the others say how
damaged it is. Its words are then read in their context, at the rate of slips that explains it best.
So a real word is read as another only where the rest of the text is badly spelt too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from heapq import nlargest
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from selfhealing.harness.text.lexicon import LONGEST_WORD
from selfhealing.harness.text.slips.channel import chance_of
from selfhealing.harness.text.slips.neighbours import Neighbours
from selfhealing.harness.text.slips.new_words import NewWords
from selfhealing.harness.text.slips.word_model import WordModel

_SLIP_RATES = np.array([0.05, 0.2, 0.5, 0.85])
"""The shares of misspelt words that are tried for each text."""
_MANY_NAMES, _OTHER_LANGUAGE = 0.25, 0.75
"""The share of unknown words in each of the two kinds of unusual text that have no slips."""
_UNUSUAL = 0.1
"""How likely each of those is beforehand, beside a clean text. So is a text with slips."""
_NAME = 0.3
"""The share of unknown words among those that have a capital in the middle of a sentence."""
_UNREADABLE = 0.1
"""The share of misspelt words that are too far gone for their word to be found."""
_LOST_SPACE = 0.15
"""The share of slips that join two words."""
_KEPT = 8
"""So many other readings of a word are weighed in its context."""
_LONGEST_PART = 20
"""No word that has run into another is longer."""
_MOST_CACHED = 2**16


class Written(NamedTuple):
    """A word as it stands in a text. An empty spelling is a mark or a number."""

    spelling: str
    """In lower case."""
    like_a_name: bool = False
    fixed: bool = False
    """Whether it must stay as it is."""


@dataclass(frozen=True)
class _Candidates:
    """What one spelling may stand for."""

    known: float
    """Its probability as a known word."""
    native: float
    foreign: float
    """The chances of this spelling for an unknown word of the language, and of another."""
    meant: dict[str, float]
    """Other readings, with the chance that each is meant and comes out so. Words that ran together
    have spaces between them."""


class Odds(NamedTuple):
    """Log odds for a text."""

    damaged: float
    """That it has slips, against all the other explanations."""
    unlike: float
    """That it has slips or is unusual, against being like the clean texts."""


class Decoder:
    """A noisy-channel spelling corrector that first asks whether a text needs one."""

    def __init__(self, model: WordModel) -> None:
        self.model = model
        self._candidates = lru_cache(_MOST_CACHED)(self._find_candidates)

    def __reduce__(self) -> tuple[type, tuple[WordModel]]:
        return Decoder, (self.model,)

    def odds(self, text: Sequence[Written]) -> Odds:
        clean, unusual, slipped = self._explanations(text)
        damaged = np.logaddexp.reduce(slipped)
        return Odds(
            float(damaged - np.logaddexp(clean, unusual)),
            float(np.logaddexp(damaged, unusual) - clean),
        )

    def read(self, text: Sequence[Written]) -> list[str]:
        """Return the likeliest reading of each word of a text that has slips."""
        slipped = self._explanations(text)[2]
        weights = np.exp(slipped - slipped.max())
        rate = float(_SLIP_RATES @ weights / weights.sum())
        options = [self._readings(word, rate) for word in text]
        chances = [np.array(list(readings.values())) for readings in options]
        links = [self._affinities(list(first), list(second)) for first, second in pairwise(options)]
        # The forward and the backward recursion of a hidden Markov model.
        forward = chances[:1]
        for link, chance in zip(links, chances[1:], strict=True):
            forward.append(forward[-1] / forward[-1].sum() @ link * chance)
        backward = [np.ones(len(chance)) for chance in chances[-1:]]
        for link, chance in zip(links[::-1], chances[:0:-1], strict=True):
            later = link @ (backward[-1] * chance)
            backward.append(later / later.sum())
        return [
            list(readings)[int((before * after).argmax())]
            for readings, before, after in zip(options, forward, backward[::-1], strict=True)
        ]

    def _explanations(self, text: Sequence[Written]) -> tuple[float, float, np.ndarray]:
        """Return the log probability of `text` as clean, as unusual, and at each rate of slips."""
        rows = []
        for word in text:
            if word.spelling and not word.fixed:
                found = self._candidates(word.spelling)
                unknown = self._unknown_share(word)
                unread = max(unknown, _UNREADABLE)
                misspelt = (1 - unread) * sum(found.meant.values()) + unread * found.foreign
                rows.append([found.known, found.native, found.foreign, unknown, misspelt])
        known, native, foreign, unknowns, slips = np.array(rows).reshape(-1, 5).T
        as_written = (1 - unknowns) * known + unknowns * native
        names = (1 - _MANY_NAMES) * as_written + _MANY_NAMES * native
        other = (1 - _OTHER_LANGUAGE) * known + _OTHER_LANGUAGE * foreign
        unusual = np.logaddexp(np.log(names).sum(), np.log(other).sum()) + np.log(_UNUSUAL)
        by_rate = np.outer(1 - _SLIP_RATES, as_written) + np.outer(_SLIP_RATES, slips)
        slipped = np.log(by_rate).sum(1) + np.log(_UNUSUAL / len(_SLIP_RATES))
        return float(np.log(as_written).sum()), float(unusual), slipped

    def _unknown_share(self, word: Written) -> float:
        return max(self.model.unknown, _NAME if word.like_a_name else 0)

    def _readings(self, word: Written, rate: float) -> dict[str, float]:
        """Return each reading of `word` with its chance, at this `rate` of slips."""
        if word.fixed or not word.spelling:
            return {word.spelling: 1.0}
        found, unknown = self._candidates(word.spelling), self._unknown_share(word)
        unknown_word = unknown * ((1 - rate) * found.native + rate * found.foreign)
        as_written = (1 - rate) * (1 - unknown) * found.known + unknown_word
        others = {meant: rate * (1 - unknown) * chance for meant, chance in found.meant.items()}
        return {word.spelling: as_written, **others}

    def _affinities(self, firsts: Sequence[str], seconds: Sequence[str]) -> np.ndarray:
        ends = [reading.rpartition(" ")[2] for reading in firsts]
        starts = [reading.partition(" ")[0] for reading in seconds]
        return np.array([[self.model.affinity(end, start) for start in starts] for end in ends])

    def _find_candidates(self, spelling: str) -> _Candidates:
        model = self.model
        if len(spelling) > LONGEST_WORD:  # an id or an address, which says nothing either way
            return _Candidates(1.0, 1.0, 1.0, {})
        slips = {word: chance_of(spelling, word) for word in self._neighbours.of(spelling)}
        meant = {word: (1 - _LOST_SPACE) * model.words[word] * slips[word] for word in slips}
        meant |= self._run_together(spelling)
        return _Candidates(
            model.words.get(spelling, 0.0),
            self._new_words.native(spelling),
            self._new_words.foreign(spelling, sum(slips.values())),
            {word: meant[word] for word in nlargest(_KEPT, meant, meant.__getitem__)},
        )

    def _run_together(self, spelling: str) -> dict[str, float]:
        """Return the likeliest way to cut `spelling` into several known words, if there is one."""
        model = self.model
        best: dict[int, tuple[float, list[str]]] = {0: (1 / _LOST_SPACE, [""])}
        for end in range(1, len(spelling) + 1):
            cuts = []
            for start in range(max(0, end - _LONGEST_PART), end):
                word = spelling[start:end]
                if start in best and word in model.words and word != spelling:
                    chance, before = best[start]
                    chance *= _LOST_SPACE * model.words[word] * model.affinity(before[-1], word)
                    cuts.append((chance, [*before, word]))
            if cuts:
                best[end] = max(cuts)
        if len(spelling) not in best:
            return {}
        chance, words = best[len(spelling)]
        return {" ".join(words[1:]): chance}

    @cached_property
    def _new_words(self) -> NewWords:
        return NewWords(self.model.words)

    @cached_property
    def _neighbours(self) -> Neighbours:
        return Neighbours(self.model.words)
