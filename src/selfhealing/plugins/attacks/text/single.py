"""An exhaustive search over single typing slips."""

from collections.abc import Sequence
from math import inf
from typing import ClassVar

from pydantic import PositiveInt
from torch import Tensor

from selfhealing.api.options import Plugin
from selfhealing.api.reader import Text, TextTarget
from selfhealing.api.words import within_share
from selfhealing.plugins.attacks.text.candidates import Candidates, Outlook, edited
from selfhealing.plugins.attacks.text.rounds import Search, in_rounds

_FIRST_ROUND, _LARGEST_ROUND = 8, 128


class SingleSlip(Plugin):
    """Every slip that `edits` could make, one at a time, until one fools the model.

    A text has thousands. Those that the model reads alike cost one query between them.
    """

    queries: PositiveInt | None = None
    """Passes through the model per text. With a limit, the search is no longer exhaustive."""
    words: ClassVar[float] = 0.0

    @property
    def works_by_scores(self) -> bool:
        """Without a limit it tries every slip, so a second search would add nothing."""
        return self.queries is not None

    def check(self) -> None:
        """It needs nothing."""

    def rewrite(self, target: TextTarget, texts: Sequence[Text], labels: Tensor) -> list[Text]:
        candidates = Candidates(target.reader, texts, forms=False, every=True)

        def search(outlook: Outlook) -> Search:
            text, slopes = outlook.text, outlook.slopes
            if slopes and self.queries != 1:
                target.reached.add(text)
            turns = [
                ((1 + turn) * (1 + rank), span, edit)
                for rank, span in enumerate(slopes)
                for turn, edit in enumerate(candidates.ordered(outlook, span))
            ]
            waiting = sorted(turns)[: self.queries and self.queries - 1]
            worst, record, size = text, -inf, _FIRST_ROUND
            while waiting and record <= 0:
                tried = [edited(text, {span: edit}) for _, span, edit in waiting[:size]]
                waiting, size = waiting[size:], min(2 * size, _LARGEST_ROUND)
                if tried := [each for each in tried if within_share(text, each, self.words)]:
                    record, worst = max((record, worst), *zip((yield tried), tried, strict=True))
            return worst

        return in_rounds(target, texts, labels, search)
