"""Fitting embeddings to clean states, and choosing their size on held-out samples.

Without a threat, `heal` holds out a fifth of the data, up to 2,000 samples, and makes two choices
on those:

- **Ranks.** It takes the smallest ranks that cost at most `max_drop` in accuracy, 2 points by
  default, with 99% confidence. The bound is exact for any number of samples. At the default it
  needs about 1,140 samples in all. With fewer, `heal` warns you and keeps every dimension.
- **Sites.** It perturbs the samples by one gradient step on the undefended model, and tries leaving
  out each site, the largest first. A site stays only if it wins back accuracy by more than a
  standard error, and by a further 10 points if it stores as many values as the model does (in
  proportion for other sizes).

If no site pays, or every dimension has to be kept, the controller does nothing, and `heal` warns
you of that. Naming `sites` keeps them all, and so does the `pid` controller. Giving the embedding a
`rank` or a `variance` skips both choices.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from math import ceil
from typing import Any, ClassVar

from selfhealing.api.allowance import MOST_HELD, RANK_ALLOWANCE, STREAM_SHARE, check_fixed_size
from selfhealing.api.closed_loop import ClosedLoop
from selfhealing.api.control import Learnable, SignalController, Site
from selfhealing.api.errors import InputError
from selfhealing.api.held_out import HeldOut
from selfhealing.api.method import Embeddings, Fitting, Method
from selfhealing.plugins.feedback.method import FeedbackMethod
from selfhealing.plugins.subspace.site_trial import on_helpful_sites

_COSTED_SAMPLES = 128
"""The cost of a size that the user fixed is measured on this many. A solver makes it slow."""
_SEARCH_PASSES = 7
"""One search for the ranks runs the held-out samples about this many times."""


class Subspaces(Method):
    """Fits an embedding of the clean states at each site, and a controller that needs no attack."""

    how_to_ask: ClassVar[str] = "name an embedding or a controller, and no threat"

    @classmethod
    def serves(cls, modality: str) -> bool:
        return modality != "texts"

    @classmethod
    def is_asked_for(cls, given: Mapping[str, Any], modality: str) -> bool:
        if modality != "tensors":
            return "trainer" not in given
        has_threat = given.keys() & {"threat", "smoothing"}
        return not has_threat and not FeedbackMethod.is_asked_for(given, modality)

    def completed(self, given: dict[str, Any]) -> dict[str, Any]:
        return {"embedding": "pca", "controller": "riccati", **given}

    def cost(self, fitting: Fitting, sites: Sequence[Site]) -> float | None:
        """Count one pass over the data, and the search for ranks.

        A stream's length is unknown, and so is the work of an embedding that trains its own
        networks, whose progress bar gives the time that is left.
        """
        if (size := fitting.data.size) is None or isinstance(fitting.settings.embedding, Learnable):
            return None
        if fitting.settings.embedding.sized:
            return size + 2 * min(size, _COSTED_SAMPLES)
        searches = 1 + len(sites) if _chooses_sites(fitting) else 1
        return size + searches * _SEARCH_PASSES * min(STREAM_SHARE * size, MOST_HELD)

    def fit(self, fitting: Fitting, sites: Sequence[Site]) -> ClosedLoop:
        settings, embeddings = fitting.settings, fitting.embeddings(sites)
        is_fixed = settings.embedding.sized and not settings.tune
        if is_fixed and settings.max_drop is None:
            return _on_every_sample(fitting, embeddings)
        held = embeddings.fit_and_hold_out(fitting.data.batches())
        if is_fixed:
            return with_cost_stated(fitting, embeddings.close_loop(embeddings.share), held)
        return self.sized(fitting, embeddings, held)

    def sized(self, fitting: Fitting, embeddings: Embeddings, held: HeldOut) -> ClosedLoop:
        """Return the closed loop at the ranks, and on the sites, that `held` favours."""
        if not _chooses_sites(fitting):
            return embeddings.smallest(held)
        return on_helpful_sites(embeddings, held, fitting.settings.allowance(RANK_ALLOWANCE))


def _chooses_sites(fitting: Fitting) -> bool:
    # A controller's own signals are fitted over all the sites, so none can be left out.
    has_signals = isinstance(fitting.settings.controller, SignalController)
    return fitting.modality == "tensors" and not (fitting.settings.sites or has_signals)


def with_cost_stated(fitting: Fitting, healed: ClosedLoop, held: HeldOut) -> ClosedLoop:
    """State the cost of a size that the user fixed, unless their `max_drop` refuses it."""
    cost = held.cost(healed)
    check_fixed_size(cost, fitting.settings.max_drop, RANK_ALLOWANCE)
    return healed.add_to_summary(**cost.figures())


def _on_every_sample(fitting: Fitting, embeddings: Embeddings) -> ClosedLoop:
    """Fit on all of the data, and measure the cost on the first samples of it."""
    batches = fitting.data.batches()
    first = list(islice(batches, ceil(_COSTED_SAMPLES / len(fitting.data.example))))
    embeddings.fit(chain(first, batches), reusable=True)
    healed, judged = embeddings.close_loop(embeddings.share), None
    few = [(x[:_COSTED_SAMPLES], y if y is None else y[:_COSTED_SAMPLES]) for x, y in first]
    with suppress(InputError):  # a model without class scores has no accuracy to lose
        judged = fitting.judged_on(few)
    if judged is None:
        return healed
    cost = judged.cost(healed)
    check_fixed_size(cost, None, RANK_ALLOWANCE)
    return healed.add_to_summary(drop=cost.drop)
