"""Other ways to write a word that leave its meaning to a reader: slips, and its other forms."""

import random
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from string import ascii_lowercase

NEGATIONS = re.compile(r"no|not|nor|never|none|nothing|neither|without|cannot|\w*n['’]t|n", re.I)
"""Words that are left alone, since a slip in one can turn a text's meaning."""
_ENDINGS = re.compile(r"(ing|ed|es|e|s|ly|ness|ion|ive|er|est|al|y)+$")
_SHORTEST_STEM = 4


def slips(word: str) -> list[str]:
    """Every typing slip after the first letter, shuffled, with the four kinds taking turns."""
    inner, letters = range(1, len(word)), ascii_lowercase if word.isascii() else sorted(set(word))
    kinds = [
        [word[:at] + word[at + 1] + word[at] + word[at + 2 :] for at in inner[:-1]],
        [word[:at] + word[at + 1 :] for at in inner if len(word) > 2],
        [word[:at] + random.choice(letters) + word[at + 1 :] for at in inner for _ in range(3)],
        [
            word[:at] + random.choice(letters) + word[at:]
            for at in (*inner, len(word))
            for _ in range(3)
        ],
    ]
    turns: dict[str, int] = {}
    for kind in kinds:
        random.shuffle(kind)
        turns |= {each: turn for turn, each in enumerate(kind) if each not in turns}
    return sorted(turns, key=turns.__getitem__)


def families(vocabulary: Iterable[str]) -> Mapping[str, list[str]]:
    """The whole words of a tokenizer's vocabulary, by their stem."""
    found = defaultdict(list)
    for word in sorted({token.lstrip("Ġ▁") for token in vocabulary}):
        if word.isalpha() and word.islower() and len(own := stem(word)) >= _SHORTEST_STEM:
            found[own].append(word)
    return dict(found)


def stem(word: str) -> str:
    return word if "less" in word else _ENDINGS.sub("", word.lower())
