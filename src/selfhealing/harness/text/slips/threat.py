"""Random slips as a threat to texts. They are a corruption: nobody chooses them."""

from collections.abc import Sequence
from random import Random
from typing import ClassVar, Literal, get_args

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from selfhealing.api.options import Number, Plugin
from selfhealing.api.reader import Text, TextTarget
from selfhealing.api.words import UNSPACED, WORD
from selfhealing.harness.text.slips.channel import misspelt

Kind = Literal["spelling", "spaces", "case"]
_SHARES = {"spelling": 0.7, "spaces": 0.15, "case": 0.15}
"""How often each kind is drawn for a word."""
_WHOLE_TEXT_RECASED = 0.1
"""The chance that a text is all in capitals, in small letters or in title case."""
_LONGEST = 40
"""A longer run of letters is no word that anyone typed."""


class Slips(Plugin):
    """Random typing errors, spellings by ear, OCR confusions, lost spaces and wrong letter case.

    The slips depend on the text and `seed` alone, so every model meets the same ones. `robust` is
    the share of texts that are right both as they are and with slips, which no attacker chose.
    """

    rate: Number = Field(default=0.3, gt=0, le=1)
    """The chance that a word has a slip."""
    kinds: tuple[Kind, ...] = Field(default=get_args(Kind), min_length=1)
    """`spelling` stands for typing errors, spellings by ear and OCR confusions."""
    draws: PositiveInt = 1
    """A text must survive this many draws of slips."""
    seed: int = 0
    """Another seed gives other slips."""
    words: ClassVar[float] = 1.0

    def check(self) -> None:
        """Do nothing, since slips need no resource."""

    def rewrite(self, target: TextTarget, texts: Sequence[Text], labels: Tensor) -> list[Text]:
        target.reached.update(texts)  # a text that chance spared was drawn for like any other
        generators = [Random(repr((self.seed, *text))) for text in texts]
        versions = [
            [self.slipped_text(text, draw) for text, draw in zip(texts, generators, strict=True)]
            for _ in range(self.draws)
        ]
        worst = torch.stack([target.margins(version, labels) for version in versions]).argmax(0)
        return [versions[number][row] for row, number in enumerate(worst.tolist())]

    def slipped_text(self, text: Text, draw: Random) -> Text:
        """Return a text, or both texts of a pair, with slips."""
        return tuple(self.slipped(part, draw) for part in text)

    def slipped(self, text: str, draw: Random) -> str:
        """Return `text` with slips."""
        parts, end, lose_space = [], 0, False
        for match in WORD.finditer(text):
            gap, word, end = text[end : match.start()], match[0], match.end()
            parts.append("" if lose_space and gap == " " else gap)
            kind = None
            if draw.random() < self.rate and _is_spelt(word):
                (kind,) = draw.choices(self.kinds, [_SHARES[kind] for kind in self.kinds])
            lose_space = kind == "spaces"
            if kind == "spelling":
                word = _in_case_of(word, misspelt(word.lower(), draw))
            elif kind == "case":
                word = draw.choice([str.upper, str.swapcase, _first_letter_swapped])(word)
            parts.append(word)
        text = "".join(parts) + text[end:]
        if "case" in self.kinds and draw.random() < _WHOLE_TEXT_RECASED:
            return draw.choice([str.upper, str.lower, str.title])(text)
        return text


def _is_spelt(word: str) -> bool:
    """Return whether `word` is made of letters, and so isn't a number or a character by itself."""
    return len(word) <= _LONGEST and word[0].isalpha() and not UNSPACED.match(word)


def _in_case_of(word: str, spelling: str) -> str:
    if len(word) > 1 and word.isupper():
        return spelling.upper()
    return spelling.capitalize() if word[0].isupper() else spelling


def _first_letter_swapped(word: str) -> str:
    return word[0].swapcase() + word[1:]
