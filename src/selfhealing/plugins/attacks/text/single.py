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
"""The slips that a text tries in a round, which double from the first number to the second."""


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
        """Do nothing, since this attack needs no resource."""

    def rewrite(self, target: TextTarget, texts: Sequence[Text], labels: Tensor) -> list[Text]:
        candidates = Candidates(target.reader, texts, forms=False, every=True, exhaustive=True)

        def search(outlook: Outlook) -> Search:
            text = outlook.text
            if outlook.gradients and self.queries != 1:
                target.reached.add(text)
            # A slip's turn is its word's rank times its own rank among that word's slips.
            waiting = sorted(
                ((1 + edit_rank) * (1 + word_rank), span, edit)
                for word_rank, span in enumerate(outlook.gradients)
                for edit_rank, edit in enumerate(candidates.ordered(outlook, span))
            )
            if self.queries is not None:
                waiting = waiting[: self.queries - 1]
            worst, best_margin, size = text, -inf, _FIRST_ROUND
            while waiting and best_margin <= 0:
                versions = [edited(text, {span: edit}) for _, span, edit in waiting[:size]]
                waiting = waiting[size:]
                size = min(2 * size, _LARGEST_ROUND)
                allowed = [new for new in versions if within_share(text, new, self.words)]
                if allowed:
                    margins = yield allowed
                    tried = zip(margins, allowed, strict=True)
                    best_margin, worst = max((best_margin, worst), *tried)
            return worst

        return in_rounds(target, texts, labels, search)
