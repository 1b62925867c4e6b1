"""Other ways to write a word that leave its meaning to a reader: slips, and its other forms."""

import random
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from string import ascii_lowercase

from selfhealing.api.words import UNSPACED

NEGATIONS = re.compile(
    r"no|not|nor|never|none|nothing|neither|without|cannot|\w*n['’]t|n|[不没沒无無非未别別]", re.I
)
"""Words that are left alone, since a slip in one can turn a text's meaning."""
_ENDINGS = re.compile(r"(ing|ed|es|e|s|ly|ness|ion|ive|er|est|al|y)+$")
_SHORTEST_STEM = 4


def slips(word: str, alphabet: str = "") -> list[str]:
    """Return every typing slip after the first letter, shuffled, with the four kinds in turns.

    `alphabet` has the letters for a word that isn't in English ones. A character of a script
    without spaces is left out, typed twice, or followed by a stray space or mark.
    """
    if UNSPACED.match(word):
        return ["", word * 2, *(word + mark for mark in " .,")]
    inner = range(1, len(word))
    letters = ascii_lowercase if word.isascii() else sorted({*word.lower(), *alphabet})
    swaps = [word[:at] + word[at + 1] + word[at] + word[at + 2 :] for at in inner[:-1]]
    deletions = [word[:at] + word[at + 1 :] for at in inner if len(word) > 2]
    substitutions = [word[:at] + letter + word[at + 1 :] for at in inner for letter in letters]
    insertions = [
        word[:at] + letter + word[at:] for at in (*inner, len(word)) for letter in letters
    ]
    turns: dict[str, int] = {}
    for kind in (swaps, deletions, substitutions, insertions):
        random.shuffle(kind)
        turns |= {slip: turn for turn, slip in enumerate(kind) if slip not in turns}
    turns.pop(word, None)
    return sorted(turns, key=turns.__getitem__)


def families(words: Iterable[str]) -> Mapping[str, list[str]]:
    """Group the lower-case ones of `words` by their stem."""
    by_stem = defaultdict(list)
    for word in sorted(words):
        if word.isalpha() and word.islower():
            by_stem[stem(word)].append(word)
    return {key: forms for key, forms in by_stem.items() if len(key) >= _SHORTEST_STEM}


def stem(word: str) -> str:
    """Return `word` without its endings. A word that has "less" in it stays whole."""
    return word if "less" in word else _ENDINGS.sub("", word.lower())
