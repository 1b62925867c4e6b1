"""The words of clean texts, and the projection of any other spelling on them.

A spelling is read as the likeliest word that it is one slip away from. Even a real word is, if
that neighbour is far likelier, since an attacker chooses the slips that land on real words.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from math import inf
from operator import itemgetter
from typing import TypeVar

import numpy as np
from rapidfuzz import process
from rapidfuzz.distance import OSA

from selfhealing._internal.tables.disclosure import FEWEST_HOLDERS

_Item = TypeVar("_Item")

_UNSEEN = 0.2
"""The count of a word that the tokenizer has and the training texts don't."""
_FIRST_LETTER = 0.01
"""How much less likely a slip in the first letter is."""
_TELLING, _PRIOR_TEXTS = 30.0, 2.0
"""A word that settles the class weighs up to this many times its count, since attacks go for it.
Its classes are smoothed with this many average texts."""
LONGEST_WORD = 40
"""A longer spelling is neither mended nor kept as a word."""


@dataclass(frozen=True)
class Lexicon:
    weights: Mapping[str, float]
    """How likely each lower-case word is to be the one that was meant."""
    capture: float = inf
    """A real word is read as a neighbour that weighs this many times as much."""
    drop: bool = False
    """Whether to leave out a spelling that is near no word."""
    mend: bool = True
    """Without it, every spelling stands."""

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Lexicon, (self.weights, self.capture, self.drop, self.mend)

    def read(self, spelling: str) -> list[str]:
        """Return the words that `spelling` stands for: one, or two if they ran together."""
        if not self.mend or len(spelling) > LONGEST_WORD:
            return [] if self.drop else [spelling]
        spelling_weight = self.weights.get(spelling)
        neighbour_weight, neighbour = max(self._neighbours(spelling), default=(0.0, ""))
        if spelling_weight is not None:
            return [neighbour if neighbour_weight > self.capture * spelling_weight else spelling]
        if neighbour:
            return self.read(neighbour)
        return self._split_in_two(spelling) or ([] if self.drop else [spelling])

    def reached(self, word: str, spellings: Sequence[str]) -> set[str]:
        """Return what `spellings` of `word` are read as. Only those near another word are read."""
        alike = self._by_letter.get(word[0], [])
        near = process.extract(word, alike, scorer=OSA.distance, score_cutoff=2, limit=None)
        others = [other for other, _, _ in near if other != word]
        close = process.cdist(spellings, others, scorer=OSA.distance, score_cutoff=1) <= 1
        unclear = [
            spelling
            for spelling, neighbours in zip(spellings, close.sum(1).tolist(), strict=True)
            if neighbours or spelling in self.weights
        ]
        return {next(iter(self.read(spelling)), "") for spelling in (*unclear, *spellings[:1])}

    def numbered(self, words: Iterable[str]) -> list[int]:
        """Return each word's place in the lexicon, from 1, or else 0."""
        return [self._numbers.get(word, 0) for word in words]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.weights, 1)}

    @cached_property
    def _by_letter(self) -> dict[str, list[str]]:
        return {first: list(words) for first, words in groupby(sorted(self.weights), itemgetter(0))}

    def _neighbours(self, spelling: str) -> Iterator[tuple[float, str]]:
        """Yield the weight and the word of each neighbour that is one slip from `spelling`."""
        for word in {
            candidate for key in _deletion_keys(spelling) for candidate in self._index.get(key, ())
        }:
            if OSA.distance(word, spelling) == 1:
                yield self.weights[word] * (1 if word[0] == spelling[0] else _FIRST_LETTER), word

    def _split_in_two(self, spelling: str) -> list[str]:
        """Split `spelling` into two words of the training texts, with at most a letter between."""
        cuts = [(at, at + gap) for at in range(2, len(spelling) - 2) for gap in (0, 1)]
        pairs = [[spelling[:end], spelling[start:]] for end, start in cuts]
        weighed = [(min(self.weights.get(word, 0) for word in pair), pair) for pair in pairs]
        weight, pair = max(weighed, default=(0, []))
        return pair if weight > _UNSEEN else []

    @cached_property
    def _index(self) -> dict[str, list[str]]:
        """The words by their keys. Two spellings within one slip share a key."""
        index = defaultdict(list)
        for word in self.weights:
            for key in _deletion_keys(word):
                index[key].append(word)
        return dict(index)


def word_weights(
    texts: Iterable[Iterable[str]], labels: Sequence[int], vocabulary: Iterable[str]
) -> dict[str, float]:
    """Weigh each word by its count, raised by how much it says about the class.

    The lexicon is saved, and a rare word may be a name or an id. So a word outside the tokenizer's
    `vocabulary` is kept only if it is in several different texts, or in an English dictionary.
    Without those, rare but real words would be mended into others.
    """
    from lemminflect import getAllLemmas  # it imports spaCy if it can, which takes seconds

    classes = max(labels) + 1
    counts = defaultdict[str, Counter[int]](Counter)
    word_sets = list(map(frozenset, texts))
    for words, label in zip(word_sets, labels, strict=True):
        for word in words:
            counts[word][label] += 1
    holders = holders_of(word_sets)
    prior = np.bincount(labels, minlength=classes) / len(labels)
    weights = dict.fromkeys(vocabulary, _UNSEEN)
    for word, class_counts in counts.items():
        if word not in weights and holders[word] < FEWEST_HOLDERS and not getAllLemmas(word):
            continue
        shares = _PRIOR_TEXTS * prior
        shares[list(class_counts)] += list(class_counts.values())
        informativeness = float(np.abs(shares / shares.sum() - prior).sum()) ** 2
        weights[word] = round(class_counts.total() * (1 + _TELLING * min(1, informativeness)), 2)
    return {word: weights[word] for word in sorted(weights) if len(word) <= LONGEST_WORD}


def holders_of(texts: Iterable[Iterable[_Item]]) -> Counter[_Item]:
    """Count the different texts that hold each word, or each pair of words."""
    return Counter(item for items in set(map(frozenset, texts)) for item in items)


def _deletion_keys(word: str) -> set[str]:
    """Return `word`, and each way to write it with one letter left out."""
    return {word, *(word[:at] + word[at + 1 :] for at in range(len(word)))}
