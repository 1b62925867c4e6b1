"""Finding the words that decide a text, from scores alone and in few queries.

The text is cut off after some word. The change in the margin between two such cuts is the weight
of the words between them, so one query splits a stretch in two. The heaviest is split first.
"""

from collections.abc import Generator, Sequence
from heapq import heappop, heappush

from selfhealing.api.reader import Text
from selfhealing.plugins.attacks.text.candidates import Span, edited

_HEAVY = 0.25
"""A word is heavy if its loss closes this share of the gap to the boundary."""


def deciding_words(
    text: Text, spans: Sequence[Span], margin: float, queries: int
) -> Generator[list[Text], list[float], tuple[list[Span], int]]:
    """Return the words whose loss raises the margin, heaviest first, and the queries left.

    Where one word hides another, as a repeated keyword does, the search runs again without it.
    It stops at a word that counts for little, since many words then share the decision.
    """
    deciding: list[Span] = []
    while queries > 1:
        rest = sorted(set(spans) - set(deciding))
        word, queries = yield from _heaviest(text, rest, deciding, margin, queries)
        if word is None:
            break
        deciding.append(word)
        if not queries:
            break
        before = margin
        (margin,) = yield [_without(text, deciding)]
        queries -= 1
        counts_for_little = 0 < margin - before < -_HEAVY * before
        if margin > 0 or counts_for_little:
            break
    return deciding, queries


def _heaviest(
    text: Text, spans: list[Span], gone: list[Span], margin: float, queries: int
) -> Generator[list[Text], list[float], tuple[Span | None, int]]:
    """Find a word whose loss raises the margin, by halving. Return it and the queries left."""
    (empty,) = yield [_without(text, [*gone, *spans])]
    queries -= 1
    margins = {0: empty, len(spans): margin}  # by the number of words before the cut
    # A heap of (the stretch's effect on the margin, minus its length, its start, its end).
    stretches = [(margin - empty, -len(spans), 0, len(spans))]
    while stretches and spans:
        effect, _, first, last = heappop(stretches)
        if last - first == 1:
            if effect < 0:
                return spans[first], queries
            continue
        if not queries:
            break
        middle = (first + last) // 2
        queries -= 1
        (margins[middle],) = yield [_without(text, [*gone, *spans[middle:]])]
        for start, end in ((first, middle), (middle, last)):
            heappush(stretches, (margins[end] - margins[start], start - end, start, end))
    return None, queries


def _without(text: Text, spans: Sequence[Span]) -> Text:
    *others, last = edited(text, dict.fromkeys(spans, ""))
    return (*others, last.strip() or ".")  # a model may refuse an empty text
