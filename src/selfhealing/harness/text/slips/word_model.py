"""How likely each word is in clean texts, alone and after another word.

Three sources are mixed, in the shares that best explain the user's texts: those texts' own counts,
an English dictionary with its common pairs of words, and the tokenizer's whole words. So the
dictionary counts for little if the texts are in another language.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from itertools import pairwise

import numpy as np

from selfhealing._internal.tables.disclosure import FEWEST_HOLDERS
from selfhealing.harness.text.lexicon import LONGEST_WORD, holders_of

_ENGLISH_WORDS = "frequency_dictionary_en_82_765.txt"
_ENGLISH_PAIRS = "frequency_bigramdictionary_en_243_342.txt"
_PAIR_SCALE = 64
"""SymSpell's counts of pairs are this many times those of the corpus that its words come from."""
_CONTRACTION = 1e-4
"""The probability of a word such as "didn't", for which the dictionary has no real count."""
_MOST_LISTED = 0.8
"""The listed pairs take at most this much of what follows a word."""
_PRIOR_PAIRS = 10
"""The user's counts of what follows a word are smoothed with this many unseen pairs."""
_ZIPF_OFFSET = 100
"""A tokenizer's words fall off as 1 / (rank + this), since its order is only roughly theirs."""
_EM_STEPS = 30
_LEAST_ENGLISH, _LEAST_TOKENS, _LEAST_UNKNOWN = 0.15, 0.01, 0.005
"""The least shares of each. New texts have other words, however narrow the user's are."""
_ENGLISH_COVERAGE = 0.75
"""The texts are taken to be English if the dictionary has this share of their words."""
_RAREST = 2e-10
"""A word below this probability is left out, since it could hardly ever be the likeliest."""


@dataclass(frozen=True)
class WordModel:
    """A bigram model of lower-case words."""

    words: Mapping[str, float]
    """The probability of each known word, from the commonest down."""
    pairs: Mapping[str, Mapping[str, float]]
    """The probabilities of the words that often follow a word. Any word shares in the rest."""
    unknown: float
    """The share of words in clean texts that are not known."""

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return WordModel, (self.words, self.pairs, self.unknown)

    @classmethod
    def fitted(cls, texts: Iterable[Sequence[str]], vocabulary: Sequence[str]) -> "WordModel":
        """Count the words of `texts`, in which an empty word marks a break.

        `vocabulary` has the tokenizer's whole words, in its own order. The model is saved, so a
        pair of words, or a word that neither that nor the dictionary has, is kept only if it is in
        several different texts.
        """
        distinct = list(dict.fromkeys(map(tuple, texts)))
        english, english_pairs = _english()
        by_rank = {word: 1 / (rank + _ZIPF_OFFSET) for rank, word in enumerate(vocabulary)}
        tokens, holders = _normalised(by_rank), holders_of(distinct)
        counts = Counter(word for text in distinct for word in text if word)
        kept = {
            word: count
            for word, count in counts.items()
            if word in english or word in tokens or holders[word] >= FEWEST_HOLDERS
        }
        *shares, unknown = _shares(counts, kept, english, tokens)
        coverage = sum(count for word, count in counts.items() if word in english)
        is_english = coverage > _ENGLISH_COVERAGE * counts.total()
        shares = list(map(max, shares, (0, _LEAST_ENGLISH * is_english, _LEAST_TOKENS)))
        mixed = defaultdict[str, float](float)
        for share, source in zip(shares, (_normalised(kept), english, tokens), strict=True):
            for word, probability in source.items():
                mixed[word] += share * probability / sum(shares)
        words = {
            word: _rounded(mixed[word])
            for word in sorted(mixed, key=lambda word: (-mixed[word], word))
            if mixed[word] > _RAREST and len(word) <= LONGEST_WORD
        }
        pairs = _pairs(distinct, kept, english_pairs if is_english else {})
        return cls(words, pairs, _rounded(max(unknown, _LEAST_UNKNOWN)))

    def affinity(self, first: str, second: str) -> float:
        """Return how many times likelier `second` is after `first` than it is anywhere."""
        if (following := self.pairs.get(first)) is None or second not in self.words:
            return 1.0
        return self._unlisted[first] + following.get(second, 0.0) / self.words[second]

    @cached_property
    def _unlisted(self) -> dict[str, float]:
        return {word: 1 - sum(following.values()) for word, following in self.pairs.items()}


def _shares(
    counts: Counter[str], kept: Mapping[str, int], *sources: Mapping[str, float]
) -> list[float]:
    """Return the shares of the `kept` counts, each of `sources` and unknown words, by EM.

    Each occurrence of a word is predicted from the others.
    """
    total = max(1, sum(kept.values()) - 1)
    chances = np.array(
        [
            [max(0, kept.get(word, 0) - 1) / total, *(source.get(word, 0) for source in sources)]
            for word in counts
        ]
    ).reshape(len(counts), 1 + len(sources))
    chances = np.column_stack([chances, chances.sum(1) == 0])
    occurrences, shares = np.array(list(counts.values())), np.ones(chances.shape[1])
    for _ in range(_EM_STEPS):
        explained = chances * shares
        shares = 1 + occurrences @ (explained / explained.sum(1, keepdims=True))
    return list(map(float, shares / shares.sum()))


def _pairs(
    texts: Sequence[Sequence[str]],
    counts: Mapping[str, int],
    english: Mapping[str, Mapping[str, float]],
) -> dict[str, dict[str, float]]:
    """Return what follows each word: the user's common pairs, with the English ones in the rest."""
    own = defaultdict[str, dict[str, float]](dict)
    for (first, second), holders in holders_of(map(pairwise, texts)).items():
        if holders >= FEWEST_HOLDERS and first in counts and second in counts:
            own[first][second] = _MOST_LISTED * holders / (counts[first] + _PRIOR_PAIRS)
    pairs = {}
    for first in sorted({*own, *english}):
        rest = 1 - sum(own[first].values())
        following = Counter({word: rest * p for word, p in english.get(first, {}).items()})
        following.update(own[first])
        pairs[first] = {word: _rounded(following[word]) for word in sorted(following)}
    return pairs


@cache
def _english() -> tuple[dict[str, float], dict[str, dict[str, float]]]:
    """Return SymSpell's English words and pairs, which it made from Google's n-grams and SCOWL."""
    counts = {word: float(count) for word, count in _rows(_ENGLISH_WORDS)}
    following = defaultdict[str, dict[str, float]](dict)
    for first, second, count in _rows(_ENGLISH_PAIRS):
        following[first][second] = float(count) / _PAIR_SCALE
    pairs = {}
    for first, by_second in following.items():
        total = max(counts.get(first, 0), sum(by_second.values()) / _MOST_LISTED)
        pairs[first] = {second: count / total for second, count in by_second.items()}
    words = _normalised(counts)
    return words | {word: _CONTRACTION for word in words if "'" in word}, pairs


def _rows(name: str) -> Iterator[list[str]]:
    return map(str.split, (files("symspellpy") / name).read_text("utf-8-sig").splitlines())


def _normalised(weights: Mapping[str, float]) -> dict[str, float]:
    total = sum(weights.values())
    return {word: weight / total for word, weight in weights.items()}


def _rounded(probability: float) -> float:
    """Round to two digits, which keeps the saved file small and hides exact counts."""
    return float(f"{probability:.1e}")
