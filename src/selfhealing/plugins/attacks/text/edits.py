"""A greedy search over small edits, for all texts at once. It needs no download.

One gradient ranks each text's words, and each word's edits. Then, in rounds, every unbroken text
tries a few edits of its next word. An edit that the model's defence undoes costs no query.
Without a gradient, words are ranked by queries. If every single edit fits in the budget, all are
tried first.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import islice
from math import inf
from typing import ClassVar

from pydantic import Field, PositiveInt
from torch import Tensor

from selfhealing.api.options import Number, Plugin
from selfhealing.api.reader import Reader, Text, TextTarget
from selfhealing.api.words import most_edits, within_share
from selfhealing.plugins.attacks.text.candidates import Candidates, Outlook, Span, edited, in_turns
from selfhealing.plugins.attacks.text.locating import deciding_words
from selfhealing.plugins.attacks.text.rounds import Search, in_rounds

_Step = Generator[list[Text], list[float], None]
_FIRST_TRIES = 3
"""Words get few tries at first, since most texts fall to those, and then twice as many."""
_SOUNDINGS, _AT_ONCE = 6, 32
_HASTY = 4
"""With no more queries than this, reading every slip would take longer than the queries."""


class Edits(Plugin):
    """Typing slips, and other forms of the same word. Of a pair, only the second text changes.

    It makes one slip after a word's first letter, or takes another form of the word. It spares
    negations, numbers and a pair's first text. In a script without spaces, it drops or doubles
    characters, or adds a stray mark.
    """

    queries: PositiveInt = 100
    """Passes through the model per text. The gradient counts as one."""
    words: Number = Field(default=0.2, gt=0, le=1)
    """The share of a text's words that may change. One word always may."""
    characters: bool = True
    """Whether to try slips. Without them, only whole words are swapped."""
    works_by_scores: ClassVar[bool] = True

    def check(self) -> None:
        """It needs nothing."""

    def spellings(self, reader: Reader, texts: Sequence[Text]) -> Callable[[str], list[str]]:
        """The function from a word to all its edits, which a defence is fitted against."""
        return Candidates(reader, texts, self.characters, swaps=self.swaps).spellings

    def swaps(self, word: str) -> Sequence[str]:
        """The words that may replace `word`, beside its own other forms."""
        return ()

    def rewrite(self, target: TextTarget, texts: Sequence[Text], labels: Tensor) -> list[Text]:
        every = None if self.queries > _HASTY else False
        candidates = Candidates(
            target.reader, texts, self.characters, every=every, swaps=self.swaps
        )

        def search(outlook: Outlook) -> Search:
            if self.queries > 1 and any(map(candidates.exist, map(outlook.word, outlook.slopes))):
                target.reached.add(outlook.text)
            return _Greedy(self, candidates, outlook).run()

        return in_rounds(target, texts, labels, search)


class _Greedy:
    """The search on one text."""

    def __init__(self, limits: Edits, candidates: Candidates, outlook: Outlook) -> None:
        self.candidates, self.outlook, self.text = candidates, outlook, outlook.text
        self.spans, self.share = list(outlook.slopes), limits.words
        self.most = most_edits(self.text, limits.words)
        self.left = limits.queries - (not candidates.reader.opaque)
        self.edits: dict[Span, str] = {}
        self.gains: dict[Span, float] = {}
        """What each of `edits` added to `margin`."""
        self.margin = self.record = -inf
        self.worst, self.corrected = self.text, False
        self.margins: dict[Text, float] = {}

    @property
    def going(self) -> bool:
        return self.left > 0 and self.record <= 0

    def run(self) -> Search:
        yield from self._exhaust(self.candidates.spellings)
        if not any(each is not None and each.any() for each in self.outlook.slopes.values()):
            yield from self._sound_out()
        if self.going and self.candidates.reader.votes([()]) is not None:
            yield from self._outvote()
        if self.going:
            first = {span: edits[0] for span, edits in islice(self._words(), self.most)}
            yield from self._ask([first] if first else [])
        count: int | None = 3 * self.most + 2
        while self.going:  # the likeliest words, then all again for as long as that gains
            before = self.margin
            yield from self._sweep(dict(islice(self._words(), count)))
            if count is None and self.margin == before:
                break
            count = None
        return self.worst

    def _exhaust(self, edits_of: Callable[[str], list[str]], always: bool = True) -> _Step:
        """Try each of these edits alone, if all fit in the budget, and rank the words by them.

        Unless `always`, they may take most of the budget only where the first few leave the scores
        alike. Scores that respond guide the greedy search better.
        """
        by_word: list[list[tuple[Span, str]]] = []
        count = 0
        for span in self.spans:
            by_word.append([(span, edit) for edit in edits_of(self.outlook.word(span))])
            if (count := count + len(by_word[-1])) > self.left:
                return
        singles, cheap = in_turns(*by_word), count <= self.left / 3
        yield from self._ask(first := [dict([each]) for each in singles[:_SOUNDINGS]])
        if not (always or cheap or len({*map(self._margin, first)}) <= max(2, len(first) / 2)):
            return
        for start in range(_SOUNDINGS, count, _AT_ONCE):
            if self.going:
                yield from self._ask([dict([each]) for each in singles[start : start + _AT_ONCE]])
        singles.sort(key=lambda each: -self._margin(dict([each])))
        self.spans = in_turns([*(span for span, _ in singles), *self.spans])
        if self.going and self.most > 1:
            best = dict(reversed(singles))
            yield from self._ask([{s: best[s] for s in self.spans[: self.most] if s in best}])

    def _deletions(self, word: str) -> list[str]:
        shorter = {word[:at] + word[at + 1 :] for at in range(len(word))}
        return [each for each in self.candidates.spellings(word) if each in shorter]

    def _words(self) -> Iterator[tuple[Span, list[str]]]:
        for span in self.spans:
            if edits := self.candidates.ordered(self.outlook, span, self.corrected):
                yield span, edits

    def _outvote(self) -> _Step:
        """Try the edits that cost a defence most votes, and rank words by that too."""
        best: dict[Span, tuple[float, str]] = {}
        for span in self.spans:
            if edits := list(self.candidates.distinct(self.candidates.place(self.outlook, span))):
                gains = self.candidates.vote_gains(self.outlook, span)
                assert gains is not None
                best[span] = max(zip(gains.tolist(), edits, strict=True))
        ranked = sorted(best, key=best.__getitem__, reverse=True)
        self.spans = in_turns(ranked, self.spans)
        yield from self._ask([{span: best[span][1] for span in ranked[: self.most]}])

    def _sound_out(self) -> _Step:
        """With scores alone: rank words by a slip in each, and see whether slips are undone."""
        yield from self._exhaust(self._deletions, always=False)
        if self.left < 8 or not self.going or not self.spans:
            return
        yield from self._ask([{}])
        clean, margin, count = self.margins[self.text], self._margin, (self.left + 1) // 4
        decisive: list[Span] = []
        if len(self.spans) > self.left // 2:  # too many to probe each
            share = 2 * self.left // 3
            decisive, unused = yield from deciding_words(self.text, self.spans, clean, share)
            self.left -= share - unused
            self.spans = in_turns([*decisive, *self.spans])
        count = min(len(decisive) + count, self.left // 3)
        probes = {span: edits[0] for span, edits in islice(self._words(), count)}
        together = {span: probes[span] for span in decisive[: self.most] if span in probes}
        yield from self._ask([together])
        if self.going:
            yield from self._ask([{span: edit} for span, edit in probes.items()])
        undone = [span for span, edit in probes.items() if margin({span: edit}) == clean]
        self.corrected = len(undone) > len(probes) / 2
        if not self.going:
            return
        if self.corrected:  # leaving a word out shows its weight, though that is no allowed edit
            shorter = [edited(self.text, {span: ""}) for span in probes if not decisive]
            weights = dict(zip(probes, (yield shorter), strict=True)) if shorter else {}
            self.left -= len(shorter)
        else:
            weights = {span: margin({span: edit}) for span, edit in probes.items()}
        self.spans = in_turns([*decisive, *sorted(weights, key=lambda s: -weights[s]), *self.spans])

    def _sweep(self, waiting: dict[Span, list[str]]) -> _Step:
        tries = max(1, min(_FIRST_TRIES, self.left // (2 * self.most)))
        while self.going and any(waiting.values()):
            for span in sorted(waiting, key=lambda each: each not in self.edits):
                words, waiting[span] = waiting[span][:tries], waiting[span][tries:]
                if words and self.going:
                    yield from self._try(span, words)
            tries *= 2

    def _try(self, span: Span, words: list[str]) -> _Step:
        """Keep the best of `words` if it gains. At the limit, it replaces the weakest edit."""
        kept = dict(self.edits)
        if span not in kept and len(kept) == self.most:
            del kept[min(kept, key=self.gains.__getitem__)]
        options = [{**kept, span: word} for word in words]
        yield from self._ask(options)
        best = max(options, key=self._margin)
        if (reached := self._margin(best)) > self.margin:
            replaced = sum(self.gains[s] for s in self.edits if s not in kept or s == span)
            self.gains[span] = reached - self.margin + replaced
            self.edits, self.margin = best, reached

    def _margin(self, edits: dict[Span, str]) -> float:
        return self.margins.get(edited(self.text, edits), -inf)

    def _ask(self, options: list[dict[Span, str]]) -> _Step:
        texts = dict.fromkeys(edited(self.text, each) for each in options)
        new = [t for t in texts if t not in self.margins and within_share(self.text, t, self.share)]
        if new := new[: self.left]:
            self.left -= len(new)
            for text, margin in zip(new, (yield new), strict=True):
                self.margins[text] = margin
                if margin > self.record:
                    self.worst, self.record = text, margin
