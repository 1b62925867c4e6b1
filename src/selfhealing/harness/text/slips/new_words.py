"""How likely a spelling is for a word that is right, though no lexicon has it.

Without this, every name, compound and foreign word would be taken for a slip.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from math import prod

_COUNTED_WORDS = 20_000
"""Letters and endings are counted in this many of the commonest words."""
_NATIVE, _FOREIGN = (0.05, 0.2, 0.75), (0.45, 0.35, 0.2)
"""The weights of a letter's chance alone, after one letter and after two. Another language puts
the letters in other orders."""
_SMOOTHING = 30
"""The estimate from a shorter context counts as much as this many of the rarest words."""
_LETTERS = 40
"""About how many letters an alphabet has, for the chance of one that no known word holds."""
_COMPOUND, _DERIVED = 0.35, 0.25
"""The shares of new words that are two known ones, and a known one with an ending."""
_BORROWED, _COGNATE = 0.2, 0.1
"""The shares of another language's words that are known ones, and that look like slips of those."""
_SHORTEST_PART, _LONGEST_ENDING = 3, 4
_COMMONEST_PART = 1e-4
"""No word counts as commoner than this in a compound, since words such as "the" make none."""


class NewWords:
    """A model of the words outside `words`, which come from the commonest down."""

    def __init__(self, words: Mapping[str, float]) -> None:
        self._words, common = words, list(islice(words, _COUNTED_WORDS))
        self._parts_total = sum(min(chance, _COMMONEST_PART) for chance in words.values())
        self._endings = Counter(ending for word in common for ending in self._endings_of(word))
        self._derived_total = (1 + self._endings.total()) * (1 + len(words))
        triples = defaultdict[str, float](float)
        for word in common:
            # Commoner words count for more, so that the texts' own language sets the letters.
            padded, weight = f"  {word} ", min(words[word], _COMMONEST_PART) / words[common[-1]]
            for at in range(len(word) + 1):
                triples[padded[at : at + 3]] += weight
        self._letters = defaultdict[tuple[str, str], float](float)
        """How often each letter follows each context. The empty letter has the context's total."""
        for triple, count in triples.items():
            for context in (triple[:2], triple[1], ""):
                self._letters[context, triple[2]] += count
                self._letters[context, ""] += count

    def native(self, spelling: str) -> float:
        """Return the chance that a new word of the same language is spelt so."""
        cuts = range(_SHORTEST_PART, len(spelling) - _SHORTEST_PART + 1)
        compound = sum(self._as_part(spelling[:at]) * self._as_part(spelling[at:]) for at in cuts)
        derived = sum(self._endings[ending] for ending in self._endings_of(spelling))
        by_letters = (1 - _COMPOUND - _DERIVED) * self._by_letters(spelling, _NATIVE)
        return by_letters + _COMPOUND * compound + _DERIVED * derived / self._derived_total

    def foreign(self, spelling: str, likeness: float) -> float:
        """Return the chance that a word of another language is spelt so.

        `likeness` is the sum, over the known words, of the chance that a slip of each is spelt so.
        """
        related = _BORROWED * (spelling in self._words) + _COGNATE * likeness
        by_letters = (1 - _BORROWED - _COGNATE) * self._by_letters(spelling, _FOREIGN)
        return by_letters + related / (1 + len(self._words))

    def _as_part(self, word: str) -> float:
        if word not in self._words:
            return 0.0
        return min(self._words[word], _COMMONEST_PART) / self._parts_total

    def _endings_of(self, word: str) -> Iterator[str]:
        """Yield each ending that `word` adds to a known word."""
        cuts = range(max(_SHORTEST_PART + 1, len(word) - _LONGEST_ENDING), len(word))
        return (word[at:] for at in cuts if word[:at] in self._words)

    def _by_letters(self, word: str, weights: tuple[float, float, float]) -> float:
        counts, padded = self._letters, f"  {word} "

        def letter_chance(at: int) -> float:
            chance, mixed = 1 / _LETTERS, 0.0
            for length, weight in enumerate(weights):
                context = padded[at - length : at]
                # Each estimate is smoothed with the one for the next shorter context.
                count, total = (counts.get((context, end), 0) for end in (padded[at], ""))
                chance = (count + _SMOOTHING * chance) / (total + _SMOOTHING)
                mixed += weight * chance
            return mixed

        return prod(map(letter_chance, range(2, len(padded))))
