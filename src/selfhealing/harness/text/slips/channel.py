"""How a word comes to be misspelt. One table of rates both draws slips and scores them.

A slip replaces a short piece of a word by another: a typing error, a spelling by ear, or an OCR
confusion. The rates are relative, and count for each place where the slip can happen. They are
round estimates that were fitted to no corpus of errors.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import permutations, product
from random import Random
from string import ascii_lowercase

from rapidfuzz.distance import Postfix, Prefix

_KEYBOARD = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
_VOWELS = "aeiouy"
_SOUND_ALIKE = (
    "c k ck ch", "c s ss sc", "s z", "f ph gh", "g j dg", "qu kw", "x ks cs", "w wh", "n kn gn",
    "r wr", "m mb", "m n", "t d ed", "t ght", "sh ti ci si ch", "ch tch", "le el al", "ee ea ie ei",
    "y ey ie", "ai ay ei", "oo ou ew ue", "ou ow", "oa ow", "au aw", "igh i y", "th f", "v f",
)  # fmt: skip
"""Groups of spellings that English writers take for each other."""
_LOOK_ALIKE = (
    "m rn", "d cl", "w vv", "h li", "u ii", "l i 1", "o 0", "s 5", "b 6", "g 9", "e c", "h b",
    "n u", "t f", "a o", "u v",
)  # fmt: skip
"""Groups of glyphs that OCR takes for each other."""

_DROPPED, _DROPPED_VOWEL, _UNDOUBLED, _DOUBLED, _SWAPPED = 0.5, 0.8, 3.0, 0.3, 0.5
_NEXT_KEY, _EXTRA_NEXT_KEY, _OTHER_VOWEL, _EXTRA_VOWEL = 0.08, 0.03, 0.2, 0.05
_BY_EAR, _MISREAD, _ANY_LETTER = 0.3, 0.25, 0.008
_AT_THE_START = 0.3
"""People seldom get a word's first letter wrong."""
_RATES_PER_LETTER = 3.0
"""About the sum of the rates at one place, which turns a rate into a probability."""
_ANOTHER_SLIP = 0.3
"""The chance that a misspelt word has one more slip."""
_LONGEST_PIECE = 3
_MOST_CACHED = 2**16


def _next_keys() -> Iterator[tuple[str, str]]:
    """Yield each ordered pair of keys that touch."""
    places = {
        key: (row, column + row / 2)
        for row, keys in enumerate(_KEYBOARD)
        for column, key in enumerate(keys)
    }
    for first, second in permutations(places, 2):
        if all(abs(a - b) <= 1 for a, b in zip(places[first], places[second], strict=True)):
            yield first, second


def _listed_rates() -> dict[str, dict[str, float]]:
    """Return the rates of the slips that depend on the letters, by meant and by written piece."""
    rates = defaultdict[str, dict[str, float]](lambda: defaultdict(float))
    for key, neighbour in _next_keys():
        rates[key][neighbour] += _NEXT_KEY
        rates[key][key + neighbour] += _EXTRA_NEXT_KEY
        rates[key][neighbour + key] += _EXTRA_NEXT_KEY
    for vowel in _VOWELS:
        rates[""][vowel] += _EXTRA_VOWEL
        rates[vowel][""] += _DROPPED_VOWEL - _DROPPED
    rates["'"][""] += _UNDOUBLED
    for groups, rate in (
        ([" ".join(_VOWELS)], _OTHER_VOWEL),
        (_SOUND_ALIKE, _BY_EAR),
        (_LOOK_ALIKE, _MISREAD),
    ):
        for group in groups:
            for meant, written in permutations(group.split(), 2):
                rates[meant][written] += rate
    return {meant: dict(by_written) for meant, by_written in rates.items()}


_LISTED = _listed_rates()


@lru_cache(_MOST_CACHED)
def _rate(meant: str, written: str) -> float:
    """Return the rate of the one slip that turns the piece `meant` into another, `written`."""
    rate = _LISTED.get(meant, {}).get(written, 0.0)
    if len(meant) == 1 and not written:
        return rate + _DROPPED
    if len(meant) <= 1 and len(written) == 1:
        return rate + _ANY_LETTER
    if meant == 2 * written and len(written) == 1:
        return rate + _UNDOUBLED
    if written == 2 * meant and len(meant) == 1:
        return rate + _DOUBLED
    if len(meant) == 2 and written == meant[::-1]:
        return rate + _SWAPPED
    return rate


def misspelt(word: str, draw: Random) -> str:
    """Return the lower-case `word` with one slip or, less often, several."""
    letters = ascii_lowercase if word.isascii() else "".join(sorted(set(word)))
    spellings, rates = [], []
    for start, length in product(range(len(word) + 1), range(_LONGEST_PIECE + 1)):
        if start + length > len(word):
            continue
        piece = word[start : start + length]
        listed = _LISTED.get(piece, {}) if word.isascii() else {}
        others = {*listed, "", 2 * piece, piece[:1], piece[::-1], *(letters if length < 2 else "")}
        for written in sorted(others - {piece}):
            if spelling := word[:start] + written + word[start + length :]:
                spellings.append(spelling)
                rates.append(_rate(piece, written) * (1 if start else _AT_THE_START))
    (spelling,) = draw.choices(spellings, rates)
    return misspelt(spelling, draw) if draw.random() < _ANOTHER_SLIP else spelling


def chance_of(written: str, meant: str) -> float:
    """Return the chance that `meant`, given that it is misspelt, comes out as `written`.

    It is that of the likeliest series of slips, as in Brill and Moore's (2000) channel model.
    """
    per_slip = _ANOTHER_SLIP / (_RATES_PER_LETTER * len(meant))
    # Only the part that differs is aligned, with a letter on each side for the longer pieces.
    head = max(0, Prefix.similarity(meant, written) - 1)
    meant, written = meant[head:], written[head:]
    tail = max(0, Postfix.similarity(meant, written) - 1)
    meant, written = meant[: len(meant) - tail], written[: len(written) - tail]
    surplus = len(written) - len(meant)
    best = [[0.0] * (len(written) + 1) for _ in range(len(meant) + 1)]
    best[0][0] = 1.0
    for at, row in enumerate(best):
        weight = per_slip * (1 if head + at else _AT_THE_START)
        # Slips that shift the letters further than this are too unlikely to count.
        first, last = at + min(0, surplus) - 1, at + max(0, surplus) + 1
        for written_at in range(max(0, first), min(last, len(written)) + 1):
            chance = row[written_at]
            for length, written_length, rate in _steps(
                meant[at : at + _LONGEST_PIECE], written[written_at : written_at + _LONGEST_PIECE]
            ):
                reached = chance if rate is None else chance * rate * weight
                if reached > best[at + length][written_at + written_length]:
                    best[at + length][written_at + written_length] = reached
    return best[-1][-1] * (1 - _ANOTHER_SLIP) / _ANOTHER_SLIP


@lru_cache(_MOST_CACHED)
def _steps(meant: str, written: str) -> list[tuple[int, int, float | None]]:
    """Return the lengths and the rate of each slip at the start of both. A match has no rate."""
    steps: list[tuple[int, int, float | None]] = []
    if meant and meant[:1] == written[:1]:
        steps.append((1, 1, None))
    for length, written_length in product(range(len(meant) + 1), range(len(written) + 1)):
        pieces = meant[:length], written[:written_length]
        if pieces[0] != pieces[1] and (rate := _rate(*pieces)):
            steps.append((length, written_length, rate))
    return steps


_SOUNDS = {"ph": "f", "ght": "t", "rn": "m", "ti": "s", "sh": "s", "ch": "s", "dg": "g", "x": "s"}
_SOUNDS |= {"c": "s", "k": "s", "q": "s", "z": "s", "5": "s", "j": "g", "1": "l", "0": ""}
_SOUND = re.compile("|".join(_SOUNDS))
_SILENT, _REPEATED = re.compile(f"[{_VOWELS}hw']"), re.compile(r"(.)\1+")


def skeleton(word: str) -> str:
    """Return the consonant sounds of `word`, which even a wild spelling by ear tends to keep."""
    sounds = _SOUND.sub(lambda match: _SOUNDS[match[0]], word)
    return _REPEATED.sub(r"\1", _SILENT.sub("", sounds))
