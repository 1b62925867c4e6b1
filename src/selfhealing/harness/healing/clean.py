"""Fitting embeddings to clean states, and choosing their ranks and sites on held-out samples."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from math import sqrt

from torch import Tensor, nn

from selfhealing._progress.display import track
from selfhealing.api.control import Law, Learnable, SignalController, Site, System
from selfhealing.api.errors import InputError
from selfhealing.api.scores import placement
from selfhealing.harness.healing.fitting import Fitting
from selfhealing.harness.healing.healed import Healed, Recipe
from selfhealing.harness.healing.holdout import (
    Holdout,
    smallest_share,
    warn_if_idle,
    warn_of_nothing,
    warn_of_too_few,
)
from selfhealing.harness.healing.settings import Healing
from selfhealing.harness.healing.trial import HeldOutTrial
from selfhealing.harness.inputs.batches import Batch

_FEWEST_HELD_OUT = 3
_PRICE = 0.1
"""A site that stores as many values as the model has weights must gain this much accuracy."""
_SMALL_MODEL = 100_000
"""A smaller model is priced as if it had this many weights, since nobody minds 400 kB."""

_Kept = tuple[int, ...]
"""The indices of some of the sites."""


class CleanFit:
    """The healed models that one pass over clean data gives, at any share and on any sites."""

    def __init__(
        self,
        model: nn.Module,
        system_at: Callable[[Sequence[Site]], System],
        sites: Sequence[Site],
        how: Healing,
        recipe: Recipe,
    ) -> None:
        self._model, self._system_at, self._how, self._recipe = model, system_at, how, recipe
        self._sites, self._every = sites, tuple(range(len(sites)))
        self._fitting = Fitting.start(sites, how.embedding, how.controller)
        self._law_maker = cache(self._prepared)
        self._law_maker(self._every)  # which refuses what the controller can't do, before any work

    def fit(self, stream: Iterable[Batch]) -> Healed:
        stream, how = track(stream, "Fitting embeddings"), self._how
        if how.embedding.sized:
            self._absorb(inputs for inputs, _ in stream)
            return self._healed(self._every, 1.0)
        held = Holdout()
        if not self._absorb(held.rest(stream)) or len(held) < _FEWEST_HELD_OUT:
            raise InputError("too few samples to choose ranks: give more, or the embedding's rank")
        trial = HeldOutTrial(self._model, held, how.batch_size)
        # A controller's own signals are fitted over all the sites, so none can be left out.
        choosing = (
            how.sites is None
            and not how.threat
            and not isinstance(how.controller, SignalController)
        )
        if warn_of_too_few(len(held), how.max_drop):
            return self._idle() if choosing else self._healed(self._every, 1.0, share=1.0, drop=0)
        healed = self._paying(trial) if choosing else self._smallest(self._every, trial)
        if healed is None:
            warn_of_nothing("no site pays for itself on held-out samples")
        else:
            warn_if_idle(healed.law, how.max_drop)
        return healed or self._idle()

    def _paying(self, trial: HeldOutTrial) -> Healed | None:
        """Try without each site, the largest first. The others' ranks are then chosen afresh."""
        kept = self._every
        best: Healed | None = self._smallest(kept, trial)
        assert best is not None
        sizes, right = [_stored(each) for each in best.law.projections], trial.withstood(best)
        weights = max(_SMALL_MODEL, sum(each.numel() for each in self._model.parameters()))
        for index in track(sorted(kept, key=lambda each: -sizes[each]), "Choosing sites"):
            others = tuple(each for each in kept if each != index)
            without = self._smallest(others, trial) if others else None
            found = trial.withstood(without or self._model)
            saved = _stored(best and best.law) - _stored(without and without.law)
            if not _gains(right - found, _PRICE * max(0, saved) / weights):
                kept, best, right = others, without, found
        return best

    def _smallest(self, kept: _Kept, trial: HeldOutTrial) -> Healed:
        tuning = smallest_share(
            lambda each: trial.lost(self._healed(kept, each)), self._how.max_drop
        )
        return self._healed(kept, tuning["share"], **tuning)

    def _idle(self) -> Healed:
        """The smallest controller that changes nothing."""
        sizes = [_stored(fit.projection(1.0)) for fit in self._fitting.fits]
        return self._healed((sizes.index(min(sizes)),), 1.0, share=1.0, drop=0)

    def _healed(self, kept: _Kept, at: float, /, **tuning: float) -> Healed:
        fits = self._fitting.fits
        chosen = fits if kept == self._every else [fits[index] for index in kept]
        projections, system = [fit.projection(at) for fit in chosen], self._system(kept)
        if isinstance(self._how.embedding, Learnable):
            self._how.embedding.learn(system, projections)
        law = self._law_maker(kept)(projections).to(placement(self._model)[0])
        return Healed(self._model, system.sites, law, replace(self._recipe, tuning=tuning))

    def _system(self, kept: _Kept) -> System:
        return self._system_at([self._sites[index] for index in kept])

    def _prepared(self, kept: _Kept) -> Callable[[Sequence[nn.Module]], Law]:
        return self._how.controller.prepare(self._system(kept))

    def _absorb(self, stream: Iterable[Tensor]) -> int:
        """Show the clean states to their fits, and count the samples."""
        count, system = 0, self._system(self._every)
        for inputs in stream:
            self._fitting.watch(system.rollout(inputs))
            count += len(inputs)
        return count


def _gains(difference: Tensor, price: float) -> bool:
    """Whether the mean of a paired difference is above `price` by more than its standard error."""
    values = difference.float()
    return float(values.mean()) - float(values.std()) / sqrt(len(values)) > price


def _stored(module: nn.Module | None) -> int:
    return sum(each.numel() for each in module.state_dict().values()) if module else 0
