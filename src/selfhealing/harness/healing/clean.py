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

from bisect import bisect_left
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, islice

from torch import nn

from selfhealing._internal.progress.display import track
from selfhealing._internal.torch.batches import AnyBatch
from selfhealing.api.control import Controller, Law, Learnable, SignalController, Site, System
from selfhealing.api.cost import NO_COST, Allowance, CleanCost
from selfhealing.api.data import Splits
from selfhealing.api.errors import InputError
from selfhealing.api.scores import placement
from selfhealing.harness.core.identity import digest
from selfhealing.harness.healing.allowance import check_fixed_size, warn_of_nothing, warn_of_too_few
from selfhealing.harness.healing.dividing import STREAM_SHARE, StreamSample
from selfhealing.harness.healing.embedding_fits import EmbeddingFits
from selfhealing.harness.healing.healed import Healed, Recipe
from selfhealing.harness.healing.healer import BATCH_SIZE, FittingData, Healer
from selfhealing.harness.healing.held_out import HeldOut
from selfhealing.harness.healing.settings import SUBSPACE_ALLOWANCE, HealSettings

_SHARES = [0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.88, 0.9, 0.92, 0.94, 0.95, 0.96, 0.97, 0.98, 0.985]
_SHARES += [0.99, 0.993, 0.995, 0.997, 0.998, 0.999, 0.9995, 0.9999, 0.99999, 1.0]
"""The shares of the spectrum to try. They crowd towards 1, where the rank grows fastest."""
_FEWEST_HELD_OUT = 3
_COSTED_SAMPLES = 128
"""The cost of a size that the user fixed is measured on this many. A solver makes it slow."""

Kept = tuple[int, ...]
"""The indices of some of the sites."""


class CleanFit:
    """The healed models that one pass over clean data gives, at any share and on any sites."""

    def __init__(
        self,
        healer: Healer,
        model: nn.Module,
        data: FittingData,
        sites: Sequence[Site],
        settings: HealSettings,
        recipe: Recipe,
    ) -> None:
        self.healer, self.model, self.data, self.sites = healer, model, data, sites
        self.settings, self._recipe, self.every = settings, recipe, tuple(range(len(sites)))
        self.system, self._laws = self._system(self.every), dict[Kept, Callable[..., Law]]()
        self._law_maker(self.every)  # which refuses what the controller can't do, before any work
        opened = getattr(settings.embedding, "share_apart", lambda: (settings.embedding, 1.0))
        self.share: float
        embedding, self.share = opened()
        self._embedding = embedding
        self.embeddings = EmbeddingFits.start(sites, embedding, settings.controller)

    def fit(
        self, stream: Iterator[AnyBatch], reused: MutableMapping[str, EmbeddingFits] | None = None
    ) -> Healed:
        """`reused` keeps the last fit, for defences that differ only in their gains or share."""
        settings, stream = self.settings, track(stream, "Fitting embeddings")
        trained = settings.trainer is not None  # and its cost is measured after that
        if settings.embedding.sized and not settings.tune:
            if trained:
                self.healer.absorb(self, stream)
                return self.healed(self.share)
            if settings.max_drop is None:
                return self._of_fixed_size(stream, reused)
        holdout = StreamSample()
        rest = holdout.rest(stream)
        if (first := next(rest, None)) is not None:
            self.healer.absorb(self, chain([first], rest))
        if first is None or len(holdout) < _FEWEST_HELD_OUT:
            raise InputError("too few samples to choose ranks: give more, or the embedding's rank")
        size = settings.batch_size or BATCH_SIZE
        held = self.healer.held_out(self.model, holdout.batches(size), len(holdout))
        del holdout  # and its copy of the samples
        if settings.embedding.sized and not settings.tune:
            return self.costed(self.healed(self.share), held)
        return self.healer.sized(self, held)

    def smallest(self, held: HeldOut, least: float = 0.0) -> Healed:
        """At the least share of the spectrum, from `least`, that `max_drop` allows."""
        allowance = self.settings.allowance()
        if warn_of_too_few(len(held), allowance, STREAM_SHARE):
            return self.healed(1.0).noting(share=1.0, **NO_COST)
        healed = self.smallest_at(self.every, held, least)
        warn_if_idle(healed.law, allowance)
        return healed

    def smallest_at(self, kept: Kept, held: HeldOut, least: float = 0.0) -> Healed:
        """Bisect for the least share of the spectrum that the allowance accepts on `kept` sites."""
        allowance = self.settings.allowance()

        @cache
        def cost(share: float) -> CleanCost:
            return held.cost(self.healed(share, kept))

        first = bisect_left(_SHARES, least)
        place = bisect_left(
            _SHARES, True, first, len(_SHARES) - 1, key=lambda share: allowance.accepts(cost(share))
        )
        healed = self.healed(share := _SHARES[place], kept)
        figures = NO_COST if is_idle(healed.law) else cost(share).figures(allowance.max_drop)
        return healed.noting(share=share, **figures)

    def healed(
        self, share: float, kept: Kept | None = None, controller: Controller | None = None
    ) -> Healed:
        kept, fits = kept or self.every, self.embeddings.fits
        chosen = fits if kept == self.every else [fits[index] for index in kept]
        projections, system = [fit.projection(share) for fit in chosen], self._system(kept)
        if isinstance(self._embedding, Learnable):
            self._embedding.learn(system, projections)
        make_law = controller.prepare(system) if controller else self._law_maker(kept)
        law = make_law(projections).to(placement(self.model)[0])
        return Healed(self.model, system.sites, law, self._recipe)

    def _of_fixed_size(
        self, stream: Iterator[AnyBatch], reused: MutableMapping[str, EmbeddingFits] | None
    ) -> Healed:
        """Every sample is fitted on, so the cost is measured on the first of those."""
        first = list(islice(stream, -(-_COSTED_SAMPLES // len(self.data.example))))
        controller = self.settings.controller
        signals = type(controller).__name__ if isinstance(controller, SignalController) else ""
        key = "" if reused is None else digest(self.sites, self._embedding, signals)
        if reused is not None and key in reused:
            self.embeddings = reused[key]
        else:
            self.healer.absorb(self, chain(first, stream))
        if reused is not None and self.share < 1:
            reused.clear()
            reused[key] = self.embeddings
        healed, held = self.healed(self.share), None
        few = [(x[:_COSTED_SAMPLES], y if y is None else y[:_COSTED_SAMPLES]) for x, y in first]
        with suppress(InputError):  # a model without class scores has no accuracy to lose
            held = self.healer.held_out(self.model, few)
        if held is None:
            return healed
        check_fixed_size(cost := held.cost(healed), None, SUBSPACE_ALLOWANCE)
        return healed.noting(drop=cost.drop)

    def costed(self, healed: Healed, held: HeldOut) -> Healed:
        """State the cost of a size that the user fixed, unless their `max_drop` refuses it."""
        check_fixed_size(cost := held.cost(healed), self.settings.max_drop, SUBSPACE_ALLOWANCE)
        return healed.noting(**cost.figures())

    def _system(self, kept: Kept) -> System:
        sites, data = [self.sites[index] for index in kept], self.data
        return System(
            sites,
            lambda batch: self.healer.rollout(self.model, sites, batch),
            data.batches,
            lambda: Splits(data.samples, data.samples, (), data.bounds),
        )

    def _law_maker(self, kept: Kept) -> Callable[[Sequence[nn.Module]], Law]:
        if kept not in self._laws:
            self._laws[kept] = self.settings.controller.prepare(self._system(kept))
        return self._laws[kept]


def is_idle(law: Law) -> bool:
    """Whether every projection keeps all dimensions, and so changes nothing."""
    return all(getattr(projection, "idle", False) for projection in law.projections)


def warn_if_idle(law: Law, allowance: Allowance) -> None:
    if is_idle(law):
        warn_of_nothing(f"every dimension is kept, as fewer cost over {allowance.max_drop:.1%}")
