"""What a word is, in scripts with spaces and without, and the limit on changing words."""

import re
import unicodedata
from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein

_UNSPACED = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf\u1b00-\u1b7f\u3005-\u3007"
    "\u3040-\u30ff\u3100-\u312f\u3400-\u9fff\ua000-\ua4cf\ua980-\ua9df\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U0003ffff"
)
"""Chinese, Japanese, Thai, Lao, Tibetan, Burmese, Khmer and their like."""
_MARKS = "".join(c for c in map(chr, range(0x300, 0x2000)) if unicodedata.category(c)[0] == "M")
"""Accents and vowel signs, which `\\w` leaves out."""
_LETTER = rf"(?:(?![{_UNSPACED}])[\w{_MARKS}])"

UNSPACED = re.compile(f"[{_UNSPACED}]")
WORD = re.compile(rf"[{_UNSPACED}]|{_LETTER}+(?:['’-]{_LETTER}+)*")
"""What an attack edits. In a script without spaces, each character is a word."""
_COUNTED = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
"""What the limit counts as a word: what stands between spaces, or an unspaced character."""


def within_share(original: Sequence[str], changed: Sequence[str], share: float) -> bool:
    """Return whether at most `share` of the words, or else one, were replaced, added or removed.

    A word is what stands between spaces, or one character of a script that has none. In a pair,
    both texts' words count.
    """
    edits = sum(
        Levenshtein.distance(_COUNTED.findall(before), _COUNTED.findall(after))
        for before, after in zip(original, changed, strict=True)
    )
    return share >= 1 or edits <= most_edits(original, share)


def most_edits(text: Sequence[str], share: float) -> int:
    """Return how many words of a text or a pair may change, which is at least one."""
    return max(1, int(share * sum(len(_COUNTED.findall(part)) for part in text) + 1e-9))
