"""Finding the known words that a spelling may be a slip of."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping
from heapq import nlargest
from itertools import islice

import numpy as np
from rapidfuzz import process
from rapidfuzz.distance import OSA

from selfhealing.harness.text.slips.channel import skeleton

_COMMON_WORDS = 10_000
"""A known word is taken for a slip of these alone."""
_LONG_WORD = 7
"""From this many letters, a neighbour may be one more edit away."""
_PER_EDIT = 0.01
"""Roughly what an edit costs a neighbour, for choosing those that are worth scoring exactly."""
_NEGLIGIBLE = 1e-3
"""A context seldom makes up for being this much less likely than the best neighbour."""
_MOST = 24
"""The most neighbours of one spelling."""


class Neighbours:
    """An index of `words`, which are given with their probabilities, from the commonest down."""

    def __init__(self, words: Mapping[str, float]) -> None:
        self._words = words
        self._every, self._common = _ByLength(words), _ByLength(islice(words, _COMMON_WORDS))
        self._by_skeleton = defaultdict[str, list[str]](list)
        for word in words:
            if len(alike := self._by_skeleton[skeleton(word)]) < _MOST:
                alike.append(word)

    def of(self, spelling: str) -> list[str]:
        """Return the other words that are likeliest, by a rough count of edits, to be meant."""
        listed, most_edits = (self._common, 1) if spelling in self._words else (self._every, 2)
        edits = listed.within(most_edits + (len(spelling) >= _LONG_WORD), spelling)
        for word in self._by_skeleton.get(skeleton(spelling), ()):
            edits[word] = (1 + OSA.distance(spelling, word)) / 2  # such edits are likely ones
        edits[spelling] = 0
        rough = {word: self._words.get(word, 0) * _PER_EDIT**count for word, count in edits.items()}
        least = _NEGLIGIBLE * max(rough.values())
        best = nlargest(_MOST, rough, rough.__getitem__)
        return [word for word in best if rough[word] > least and word != spelling]


class _ByLength:
    """Words in the order of their lengths, each with the set of its letters as bits."""

    def __init__(self, words: Iterable[str]) -> None:
        self._words = sorted(words, key=len)
        self._letters = np.array(list(map(_letter_bits, self._words)), np.uint32)

    def within(self, edits: int, spelling: str) -> dict[str, float]:
        """Return the words that are at most `edits` from `spelling`, with their distances."""
        first = bisect_left(self._words, len(spelling) - edits, key=len)
        last = bisect_right(self._words, len(spelling) + edits, key=len)
        # An edit adds at most one letter to the set and removes at most one, which rules out most.
        theirs, own = self._letters[first:last], np.uint32(_letter_bits(spelling))
        differing = np.stack([theirs & ~own, own & ~theirs])
        for _ in range(edits):
            differing &= differing - np.uint32(1)  # clears the lowest bit
        rows = first + np.flatnonzero(~differing.any(0))
        possible = [self._words[row] for row in rows.tolist()]
        matches = process.extract(
            spelling, possible, scorer=OSA.distance, score_cutoff=edits, limit=None
        )
        return {word: distance for word, distance, _ in matches}


def _letter_bits(word: str) -> int:
    return sum({1 << ord(letter) % 32 for letter in word})
