"""The embeddings at every site, and the closed loops that they give at any size."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from functools import cache, partial
from itertools import chain

from torch import nn

from selfhealing._internal.progress.display import track
from selfhealing._internal.torch.batches import AnyBatch
from selfhealing.api.allowance import (
    RANK_ALLOWANCE,
    STREAM_SHARE,
    is_idle,
    warn_if_idle,
    warn_of_too_few,
)
from selfhealing.api.closed_loop import ClosedLoop, Recipe
from selfhealing.api.control import (
    Controller,
    Law,
    Learnable,
    SignalController,
    Site,
    Spectral,
    System,
)
from selfhealing.api.cost import NO_COST, CleanCost
from selfhealing.api.data import Splits
from selfhealing.api.errors import InputError
from selfhealing.api.fitting_data import BATCH_SIZE, FittingData
from selfhealing.api.heal_settings import HealSettings
from selfhealing.api.held_out import HeldOut
from selfhealing.api.method import Kept
from selfhealing.api.scores import placement
from selfhealing.harness.core.identity import digest
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.healer import Healer
from selfhealing.harness.healing.hold_out import StreamSample
from selfhealing.harness.healing.site_fits import SiteFits

_SHARES = [0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.88, 0.9, 0.92, 0.94, 0.95, 0.96, 0.97, 0.98, 0.985]
_SHARES += [0.99, 0.993, 0.995, 0.997, 0.998, 0.999, 0.9995, 0.9999, 0.99999, 1.0]
"""The shares of the spectrum to try. They crowd towards 1, where the rank grows fastest."""
_FEWEST_HELD_OUT = 3
"""Sites are compared by a standard error, which takes a few samples."""

Reused = MutableMapping[str, SiteFits]
"""The last fit, kept for an experiment's defences that differ only in their gains or share."""


class SiteEmbeddings:
    """The harness's `selfhealing.api.method.Embeddings`, where its methods are described."""

    def __init__(
        self,
        healer: Healer,
        model: nn.Module,
        data: FittingData,
        sites: Sequence[Site],
        settings: HealSettings,
        recipe: Recipe,
        reused: Reused | None,
    ) -> None:
        self._healer, self._model, self._data, self._sites = healer, model, data, sites
        self._settings, self._recipe, self._reused = settings, recipe, reused
        self._allowance = settings.allowance(RANK_ALLOWANCE)
        self.every_site = tuple(range(len(sites)))
        self._law_makers: dict[Kept, Callable[[Sequence[nn.Module]], Law]] = {}
        self._law_maker(self.every_site)  # the controller refuses what it can't do before any work
        self._embedding, self.share = settings.embedding, 1.0
        if isinstance(settings.embedding, Spectral):
            self._embedding, self.share = settings.embedding.share_apart()
        self._fits = SiteFits.start(sites, self._embedding, settings.controller)

    def fit(self, batches: Iterable[AnyBatch], reusable: bool = False) -> None:
        if not reusable or self._reused is None:
            self._healer.absorb(self._model, self._fits, track(batches, "Fitting embeddings"))
            return
        controller = self._settings.controller
        signals = type(controller).__name__ if isinstance(controller, SignalController) else ""
        key = digest(self._sites, self._embedding, signals)
        if key in self._reused:
            self._fits = self._reused[key]
        else:
            self.fit(batches)
        if self.share < 1:  # a fit of a fixed rank serves no other size
            self._reused.clear()
            self._reused[key] = self._fits

    def fit_and_hold_out(self, batches: Iterable[AnyBatch]) -> HeldOut:
        sample = StreamSample()
        rest = sample.rest(batches)
        if (first := next(rest, None)) is not None:
            self.fit(chain([first], rest))
        if first is None or len(sample) < _FEWEST_HELD_OUT:
            raise InputError("too few samples to choose ranks: give more, or the embedding's rank")
        held = sample.batches(self._settings.batch_size or BATCH_SIZE)
        return self._healer.held_out(self._model, self._data.task, held, len(sample))

    def projections(self, share: float) -> list[nn.Module]:
        return [fit.projection(share) for fit in self._fits.fits]

    def close_loop(
        self, share: float, kept: Kept | None = None, controller: Controller | None = None
    ) -> ClosedLoop:
        kept, fits = kept or self.every_site, self._fits.fits
        if kept != self.every_site:  # which also leaves out the fits of a controller's signals
            fits = [fits[index] for index in kept]
        projections, system = [fit.projection(share) for fit in fits], self._system(kept)
        if isinstance(self._embedding, Learnable):
            self._embedding.learn(system, projections)
        make_law = controller.prepare(system) if controller else self._law_maker(kept)
        law = make_law(projections).to(placement(self._model)[0])
        return Healed(self._model, system.sites, law, self._recipe)

    def smallest_at(self, kept: Kept, held: HeldOut, least: float = 0.0) -> ClosedLoop:
        @cache
        def cost(share: float) -> CleanCost:
            return held.cost(self.close_loop(share, kept))

        def is_allowed(share: float) -> bool:
            return self._allowance.accepts(cost(share))

        first, last = bisect_left(_SHARES, least), len(_SHARES) - 1
        share = _SHARES[bisect_left(_SHARES, True, first, last, key=is_allowed)]
        healed = self.close_loop(share, kept)
        figures = NO_COST if is_idle(healed.law) else cost(share).figures(self._allowance.max_drop)
        return healed.add_to_summary(share=share, **figures)

    def smallest(self, held: HeldOut, least: float = 0.0) -> ClosedLoop:
        if warn_of_too_few(len(held), self._allowance, STREAM_SHARE):
            return self.close_loop(1.0).add_to_summary(share=1.0, **NO_COST)
        healed = self.smallest_at(self.every_site, held, least)
        warn_if_idle(healed.law, self._allowance)
        return healed

    def _system(self, kept: Kept) -> System:
        sites, data = [self._sites[index] for index in kept], self._data
        return System(
            sites,
            partial(self._healer.rollout, self._model, sites),
            data.batches,
            lambda: Splits(data.samples, data.samples, (), data.bounds),
        )

    def _law_maker(self, kept: Kept) -> Callable[[Sequence[nn.Module]], Law]:
        if kept not in self._law_makers:
            self._law_makers[kept] = self._settings.controller.prepare(self._system(kept))
        return self._law_makers[kept]
