"""A greedy search over small edits, for all texts at once. It needs no download.

One gradient ranks each text's words. Then, in rounds, every unbroken text tries a few edits of its
next word, and all of a round's candidates go through the model together.
"""

from collections.abc import Generator, Mapping, Sequence
from itertools import zip_longest

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from selfhealing.api.options import Number, Plugin
from selfhealing.api.reader import Text, TextTarget
from selfhealing.api.text import WORD, most_edits
from selfhealing.plugins.attacks.text.spellings import NEGATIONS, families, slips, stem

_Span = tuple[int, int]
_Search = Generator[list[Text], list[float], Text]
_LONGEST_WORD = 40


class Edits(Plugin):
    """Typing slips, and other forms of the same word. Of a pair, only the second text changes."""

    queries: PositiveInt = 100
    """Passes through the model per text. The gradient counts as one."""
    words: Number = Field(default=0.2, gt=0, le=1)
    """The share of a text's words that may change. One word always may."""
    characters: bool = True
    """Whether to try slips. Without them, only whole words are swapped."""

    def check(self) -> None:
        """It needs nothing."""

    def rewrite(self, target: TextTarget, texts: Sequence[Text], labels: Tensor) -> list[Text]:
        forms = families(target.reader.tokenizer.get_vocab())
        searches = {
            row: self._search(texts[row], _ranked(target, texts[row], slope), forms)
            for row, slope in target.gradients(texts, labels)
        }
        found, answers = list(texts), dict.fromkeys(searches)
        while answers:
            asked = {}
            for row, margins in answers.items():
                try:
                    asked[row] = searches[row].send(margins)  # type: ignore[arg-type]
                except StopIteration as finished:
                    found[row] = finished.value
            answers = _answered(target, asked, labels)  # type: ignore[assignment]
        return found

    def _search(self, text: Text, spans: list[_Span], forms: Mapping[str, list[str]]) -> _Search:
        """Yields candidates, and is sent their margins. Returns the worst text for the model."""
        most, left = most_edits(text, self.words), self.queries - 1
        # Words get few tries at first, since most texts fall to those, and then twice as many.
        tries = max(1, min(3, left // (2 * most)))
        waiting = {
            span: self._edits(text[-1][slice(*span)], forms) for span in spans[: 3 * most + 2]
        }
        edits: dict[_Span, str] = {}
        gains: dict[_Span, float] = {}
        best = None
        while left and any(waiting.values()):
            for span in sorted(waiting, key=lambda each: each not in edits):
                words, waiting[span] = waiting[span][: min(tries, left)], waiting[span][tries:]
                kept = dict(edits)
                if span not in edits and len(edits) == most:
                    del kept[min(edits, key=gains.__getitem__)]
                if not words:
                    continue
                margins = yield [_edited(text, {**kept, span: word}) for word in words]
                left, (reached, word) = left - len(words), max(zip(margins, words, strict=True))
                if best is None or reached > best:
                    rise = torch.inf if best is None else reached - best
                    replaced = sum(
                        gains[each] for each in edits if each not in kept or each == span
                    )
                    edits, gains[span], best = {**kept, span: word}, rise + replaced, reached
                if reached > 0:
                    return _edited(text, edits)
            tries *= 2
        return _edited(text, edits)

    def _edits(self, word: str, forms: Mapping[str, list[str]]) -> list[str]:
        typed, others = slips(word) if self.characters else [], forms.get(stem(word), [])
        mixed = [each for trio in zip_longest(typed[::2], typed[1::2], others) for each in trio]
        return [e for e in mixed if e and e.lower() != word.lower() and not NEGATIONS.fullmatch(e)]


def _answered(
    target: TextTarget, asked: dict[int, list[Text]], labels: Tensor
) -> dict[int, list[float]]:
    if not asked:
        return {}
    rows = [row for row, texts in asked.items() for _ in texts]
    margins = target.margins([text for texts in asked.values() for text in texts], labels[rows])
    parts = margins.nan_to_num(torch.inf).split([len(texts) for texts in asked.values()])
    return {row: part.tolist() for row, part in zip(asked, parts, strict=True)}


def _ranked(target: TextTarget, text: Text, slope: Tensor) -> list[_Span]:
    """The spans of the last text's words, by the size of their tokens' gradient."""
    spans = [
        found.span()
        for found in WORD.finditer(text[-1])
        if len(found[0]) <= _LONGEST_WORD
        and not found[0].isdigit()
        and not NEGATIONS.fullmatch(found[0])
    ]
    if not spans or not target.reader.tokenizer.is_fast:  # only a fast one knows tokens' places
        return sorted(spans, key=lambda span: span[0] - span[1])
    found = target.reader.tokenized([text], return_offsets_mapping=True)
    own = torch.tensor([part == len(text) - 1 for part in found.sequence_ids(0)])
    (first, last), sizes = torch.tensor(found["offset_mapping"][0]).T, slope.norm(dim=1) * own
    spans = [span for span in spans if span[0] < (last * own).max()]
    weights = {span: float(sizes[(first < span[1]) & (last > span[0])].norm()) for span in spans}
    return sorted(spans, key=weights.__getitem__, reverse=True)


def _edited(text: Text, edits: Mapping[_Span, str]) -> Text:
    changed = text[-1]
    for (start, end), word in sorted(edits.items(), reverse=True):
        changed = changed[:start] + word + changed[end:]
    return (*text[:-1], changed)
