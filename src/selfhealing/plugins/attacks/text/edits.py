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
_FIRST_PROBES = 6
"""The single edits that are tried first, to see whether the scores respond."""
_AT_ONCE = 32
"""The single edits in each later round."""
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
        """Do nothing, since this attack needs no resource."""

    def spellings(self, reader: Reader, texts: Sequence[Text]) -> Callable[[str], list[str]]:
        """Return the function from a word to all its edits, which a defence is fitted against."""
        return Candidates(reader, texts, self.characters, swaps=self.swaps).spellings

    def swaps(self, word: str) -> Sequence[str]:
        """Return the words that may replace `word`, beside its own other forms."""
        return ()

    def rewrite(self, target: TextTarget, texts: Sequence[Text], labels: Tensor) -> list[Text]:
        every = None if self.queries > _HASTY else False
        candidates = Candidates(
            target.reader, texts, self.characters, every=every, swaps=self.swaps
        )

        def search(outlook: Outlook) -> Search:
            words = (outlook.word(span) for span in outlook.gradients)
            if self.queries > 1 and any(candidates.exist(word) for word in words):
                target.reached.add(outlook.text)
            return _Greedy(self, candidates, outlook).run()

        return in_rounds(target, texts, labels, search)


class _Greedy:
    """The search on one text."""

    def __init__(self, limits: Edits, candidates: Candidates, outlook: Outlook) -> None:
        self.candidates, self.outlook, self.text = candidates, outlook, outlook.text
        self.spans, self.share = list(outlook.gradients), limits.words
        self.most_edits = most_edits(self.text, limits.words)
        gradient_cost = 0 if candidates.reader.opaque else 1
        self.queries_left = limits.queries - gradient_cost
        self.edits: dict[Span, str] = {}
        self.gains: dict[Span, float] = {}
        """What each of `edits` added to `margin`."""
        self.margin = -inf
        """The margin under `edits`."""
        self.worst, self.best_margin = self.text, -inf
        """The text with the highest margin of all that were tried, and that margin."""
        self.corrected = False
        """Whether the model seems to correct slips out of sight."""
        self.margins: dict[Text, float] = {}

    @property
    def searching(self) -> bool:
        return self.queries_left > 0 and self.best_margin <= 0

    def run(self) -> Search:
        """Run the stages of the search in order, and return the worst text for the model."""
        yield from self._try_all_singles(self.candidates.spellings)
        gradients = self.outlook.gradients.values()
        if not any(gradient is not None and gradient.any() for gradient in gradients):
            yield from self._rank_by_queries()
        if self.searching and self.candidates.reader.votes([()]) is not None:
            yield from self._outvote()
        if self.searching:
            first = {
                span: edits[0] for span, edits in islice(self._words_with_edits(), self.most_edits)
            }
            yield from self._query([first] if first else [])
        count: int | None = 3 * self.most_edits + 2
        while self.searching:  # the likeliest words, then all again for as long as that gains
            before = self.margin
            yield from self._sweep(dict(islice(self._words_with_edits(), count)))
            if count is None and self.margin == before:
                break
            count = None
        return self.worst

    def _try_all_singles(self, edits_of: Callable[[str], list[str]], always: bool = True) -> _Step:
        """Try each of these edits alone, if all fit in the budget, and rank the words by them.

        Unless `always`, they may take most of the budget only where the first few leave the scores
        alike. Scores that respond guide the greedy search better.
        """
        by_word: list[list[tuple[Span, str]]] = []
        count = 0
        for span in self.spans:
            by_word.append([(span, edit) for edit in edits_of(self.outlook.word(span))])
            count += len(by_word[-1])
            if count > self.queries_left:
                return
        singles = in_turns(*by_word)
        cheap = count <= self.queries_left / 3
        probes = [{span: edit} for span, edit in singles[:_FIRST_PROBES]]
        yield from self._query(probes)
        scores_respond = len({self._margin(probe) for probe in probes}) > max(2, len(probes) / 2)
        if scores_respond and not (always or cheap):
            return
        for start in range(_FIRST_PROBES, count, _AT_ONCE):
            if self.searching:
                batch = singles[start : start + _AT_ONCE]
                yield from self._query([{span: edit} for span, edit in batch])
        singles.sort(key=lambda single: -self._margin(dict([single])))
        self.spans = in_turns([*(span for span, _ in singles), *self.spans])
        if self.searching and self.most_edits > 1:
            best_edit = dict(reversed(singles))
            leading = self.spans[: self.most_edits]
            yield from self._query(
                [{span: best_edit[span] for span in leading if span in best_edit}]
            )

    def _deletions(self, word: str) -> list[str]:
        """Return the edits of `word` that leave out one letter."""
        shorter = {word[:index] + word[index + 1 :] for index in range(len(word))}
        return [edit for edit in self.candidates.spellings(word) if edit in shorter]

    def _words_with_edits(self) -> Iterator[tuple[Span, list[str]]]:
        """Yield each word that has edits, in the present order, with the likeliest edit first."""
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
        yield from self._query([{span: best[span][1] for span in ranked[: self.most_edits]}])

    def _rank_by_queries(self) -> _Step:
        """Rank words by scores alone, with a slip in each, and see whether slips are undone."""
        yield from self._try_all_singles(self._deletions, always=False)
        if self.queries_left < 8 or not self.searching or not self.spans:
            return
        yield from self._query([{}])
        clean_margin, margin = self.margins[self.text], self._margin
        count = (self.queries_left + 1) // 4
        decisive: list[Span] = []
        if len(self.spans) > self.queries_left // 2:  # too many to probe each
            allotted = 2 * self.queries_left // 3
            decisive, unused = yield from deciding_words(
                self.text, self.spans, clean_margin, allotted
            )
            self.queries_left -= allotted - unused
            self.spans = in_turns([*decisive, *self.spans])
        count = min(len(decisive) + count, self.queries_left // 3)
        probes = {span: edits[0] for span, edits in islice(self._words_with_edits(), count)}
        together = {span: probes[span] for span in decisive[: self.most_edits] if span in probes}
        yield from self._query([together])
        if self.searching:
            yield from self._query([{span: edit} for span, edit in probes.items()])
        undone = [span for span, edit in probes.items() if margin({span: edit}) == clean_margin]
        self.corrected = len(undone) > len(probes) / 2
        if not self.searching:
            return
        if self.corrected:  # leaving a word out shows its weight, though that is no allowed edit
            shorter = [edited(self.text, {span: ""}) for span in probes if not decisive]
            weights = dict(zip(probes, (yield shorter), strict=True)) if shorter else {}
            self.queries_left -= len(shorter)
        else:
            weights = {span: margin({span: edit}) for span, edit in probes.items()}
        heaviest_first = sorted(weights, key=lambda span: -weights[span])
        self.spans = in_turns([*decisive, *heaviest_first, *self.spans])

    def _sweep(self, waiting: dict[Span, list[str]]) -> _Step:
        """Try the `waiting` edits word by word, starting with the words that are edited already."""
        tries = max(1, min(_FIRST_TRIES, self.queries_left // (2 * self.most_edits)))
        while self.searching and any(waiting.values()):
            for span in sorted(waiting, key=lambda span: span not in self.edits):
                words, waiting[span] = waiting[span][:tries], waiting[span][tries:]
                if words and self.searching:
                    yield from self._try_words(span, words)
            tries *= 2

    def _try_words(self, span: Span, words: list[str]) -> _Step:
        """Keep the best of `words` if it gains. At the limit, it replaces the weakest edit."""
        kept = dict(self.edits)
        if span not in kept and len(kept) == self.most_edits:
            del kept[min(kept, key=self.gains.__getitem__)]
        options = [{**kept, span: word} for word in words]
        yield from self._query(options)
        best = max(options, key=self._margin)
        reached = self._margin(best)
        if reached > self.margin:
            replaced = sum(self.gains[old] for old in self.edits if old not in kept or old == span)
            self.gains[span] = reached - self.margin + replaced
            self.edits, self.margin = best, reached

    def _margin(self, edits: dict[Span, str]) -> float:
        """Return the margin under `edits`, or −∞ if they haven't been tried."""
        return self.margins.get(edited(self.text, edits), -inf)

    def _query(self, options: list[dict[Span, str]]) -> _Step:
        """Ask for the margins of the `options` that are new and allowed, while queries last."""
        texts = dict.fromkeys(edited(self.text, edits) for edits in options)
        untried = (text for text in texts if text not in self.margins)
        allowed = [text for text in untried if within_share(self.text, text, self.share)]
        new = allowed[: self.queries_left]
        if new:
            self.queries_left -= len(new)
            margins = yield new
            for text, margin in zip(new, margins, strict=True):
                self.margins[text] = margin
                if margin > self.best_margin:
                    self.worst, self.best_margin = text, margin
