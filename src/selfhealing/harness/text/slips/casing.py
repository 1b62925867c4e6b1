"""Noticing letter case that clean texts don't have, and putting the usual case back.

A capital at the start of a word is never a fault by itself, since any word may be part of a name.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import log
from typing import NamedTuple

from selfhealing._internal.tables.disclosure import FEWEST_HOLDERS

_WHOLE_TEXT = {"capitals": str.isupper, "title": str.istitle, "small": str.islower}
"""The cases that all words of a text may be in."""
_MIXED_WORD, _WORD_IN_CAPITALS = "mixed word", "word in capitals"
_FEWEST_WORDS = 4
"""A shorter text may be one name, so its words may all be in one case."""
_NEARLY_ALL = 0.9
"""A text is in one case if this share of its words is."""
_LONGEST_ACRONYM = 3
"""A word of up to this length, such as US or WHO, may rightly be in capitals."""
_COMMON = 0.05
"""What this share of the clean texts shows is their style, and no fault."""


class Cased(NamedTuple):
    """A word in its own letter case."""

    word: str
    opens: bool
    """Whether it may be the first of a sentence."""


@dataclass(frozen=True)
class Casing:
    """The letter case of clean texts."""

    forms: Mapping[str, str]
    """How each lower-case word is written in the middle of a sentence, where that is known."""
    shares: Mapping[str, float]
    """The share of clean texts that show each irregularity."""

    @classmethod
    def fitted(
        cls, texts: Sequence[Sequence[Cased]], vocabulary: Iterable[str], known: Container[str]
    ) -> "Casing":
        """Take the forms of `known` words from `texts`, and others from the tokenizer's words."""
        forms: dict[str, str] = {}
        for word in vocabulary:
            if word.islower() or word.lower() not in forms:
                forms[word.lower()] = word
        if all(map(str.islower, forms.values())):  # the tokenizer ignores case
            return cls({}, {"small": 1.0})
        seen = defaultdict[str, Counter[str]](Counter)
        for text in texts:
            for word in {word for word, opens in text if not opens and word.lower() in known}:
                seen[word.lower()][word] += 1
        for lower, counts in seen.items():
            form, holders = max(sorted(counts.items()), key=lambda pair: pair[1])
            if holders >= FEWEST_HOLDERS:
                forms[lower] = form
        unmeasured = cls(forms, {})
        shown = Counter(kind for text in texts for kind in set(unmeasured._irregular(text)))
        kinds = (*_WHOLE_TEXT, _MIXED_WORD, _WORD_IN_CAPITALS)
        return cls(forms, {kind: (shown[kind] + 1) / (len(texts) + 2) for kind in kinds})

    def evidence(self, text: Sequence[Cased]) -> float:
        """Return the log odds that the case of `text` is damaged, or −∞ if it shows no fault."""
        faults = [fault for fault in self._faults(text) if fault]
        return sum(log(_COMMON / self.shares[fault]) for fault in faults) or float("-inf")

    def restored(self, text: Sequence[Cased], readings: Sequence[str]) -> list[str]:
        """Return the lower-case `readings` of the words of `text`, each in its proper case."""
        faults, words = self._faults(text), []
        is_damaged = any(faults)
        for (word, opens), reading, fault in zip(text, readings, faults, strict=True):
            # Beside other faults, a short word in capitals is likelier a slip than an acronym.
            if fault or (is_damaged and word.isupper() and self._has_other_form(word)):
                words.append(self._usual(reading, opens))
            else:
                words.append(self._as_written(reading, word))
        return words

    def _usual(self, reading: str, opens: bool) -> str:
        if self.shares["small"] > 0.5:
            return reading
        usual = " ".join(self.forms.get(word, word) for word in reading.split())
        return usual[0].upper() + usual[1:] if opens else usual

    def _as_written(self, reading: str, word: str) -> str:
        if reading == word.lower():
            return word
        if len(word) > 1 and word.isupper():
            return reading.upper()
        if reading.replace(" ", "") == word.lower():  # only spaces were lost
            letters = iter(word)
            return "".join(letter if letter == " " else next(letters) for letter in reading)
        return reading[0].upper() + reading[1:] if word[0].isupper() else reading

    def _faults(self, text: Sequence[Cased]) -> list[str]:
        """Name what is wrong with each word's case. For most words the name is empty."""
        rare = {kind for kind, share in self.shares.items() if share < _COMMON}
        faults = [kind if kind in rare else "" for kind in self._irregular(text)]
        if [fault for fault in faults if fault] == [_WORD_IN_CAPITALS]:  # an acronym, or stress
            return [""] * len(text)
        return faults

    def _irregular(self, text: Sequence[Cased]) -> list[str]:
        if len(text) >= _FEWEST_WORDS:
            for kind, is_in_case in _WHOLE_TEXT.items():
                share = sum(is_in_case(word) for word, _ in text) / len(text)
                # Most words of any text are small, so there one capital shows that case was kept.
                if share >= (1 if kind == "small" else _NEARLY_ALL):
                    return [kind] * len(text)
        return [self._irregular_word(word) for word, _ in text]

    def _irregular_word(self, word: str) -> str:
        if not self._has_other_form(word) or word[1:] == word[1:].lower():
            return ""
        if not word.isupper():
            return _MIXED_WORD
        return _WORD_IN_CAPITALS if len(word) > _LONGEST_ACRONYM else ""

    def _has_other_form(self, word: str) -> bool:
        return self.forms.get(word.lower(), word) != word
