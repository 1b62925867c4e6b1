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
    """Every typing slip after the first letter, shuffled, with the four kinds taking turns.

    `alphabet` has the letters for a word that isn't in English ones. A character of a script
    without spaces is left out, typed twice, or followed by a stray space or mark.
    """
    if UNSPACED.match(word):
        return ["", word * 2, *(word + each for each in " .,")]
    inner = range(1, len(word))
    letters = ascii_lowercase if word.isascii() else sorted({*word.lower(), *alphabet})
    kinds = [
        [word[:at] + word[at + 1] + word[at] + word[at + 2 :] for at in inner[:-1]],
        [word[:at] + word[at + 1 :] for at in inner if len(word) > 2],
        [word[:at] + letter + word[at + 1 :] for at in inner for letter in letters],
        [word[:at] + letter + word[at:] for at in (*inner, len(word)) for letter in letters],
    ]
    turns: dict[str, int] = {}
    for kind in kinds:
        random.shuffle(kind)
        turns |= {each: turn for turn, each in enumerate(kind) if each not in turns}
    turns.pop(word, None)
    return sorted(turns, key=turns.__getitem__)


def families(words: Iterable[str]) -> Mapping[str, list[str]]:
    """The lower-case ones of `words`, by their stem."""
    found = defaultdict(list)
    for word in sorted(words):
        if word.isalpha() and word.islower() and len(own := stem(word)) >= _SHORTEST_STEM:
            found[own].append(word)
    return dict(found)


def stem(word: str) -> str:
    return word if "less" in word else _ENDINGS.sub("", word.lower())
