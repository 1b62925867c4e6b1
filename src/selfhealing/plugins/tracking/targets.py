"""What a faulty model's states should have been."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

from selfhealing._internal.tracking.moments import (
    Moments,
    StateErrors,
    diagonal,
    some_positions,
    transport,
    typical_rows,
)
from selfhealing._internal.tracking.passes import states_in_turn
from selfhealing._internal.tracking.sensitivity import sensitivities
from selfhealing.api.control import Site
from selfhealing.api.errors import InputError
from selfhealing.api.method import Fitting
from selfhealing.api.reference import StoredReference

_MOST_MIXED = 2048
"""A wider site gets scales alone, since its moments would take too much time and memory."""
_FLOOR = 1e-3
"""The share of the mean variance that is added to both sides before one is mapped on the other."""

Rows = Callable[[Tensor], list[Tensor]]
"""Maps the faulty model's state at its next site to what `Moments.add` takes."""


class Target(Protocol):
    def sensitivities(self, weighted: bool) -> list[Tensor]: ...

    def can_mix(self, index: int) -> bool:
        """Return whether the control at this site may have more than scales."""

    def beside(self, batch: Any) -> AbstractContextManager[Rows]:
        """Accompany one pass of the faulty model on `batch`."""

    def errors(self, index: int, moments: Moments) -> StateErrors: ...


class Trajectory:
    """The original's own state on each sample."""

    def __init__(self, original: Fitting, sites: Sequence[Site]) -> None:
        self.original, self.sites = original, sites

    def sensitivities(self, weighted: bool) -> list[Tensor]:
        return sensitivities(self.original, self.sites, weighted)

    def can_mix(self, index: int) -> bool:
        return self.sites[index].features <= _MOST_MIXED

    @contextmanager
    def beside(self, batch: Any) -> Iterator[Rows]:
        def rows(state: Tensor) -> list[Tensor]:
            faulty, healthy = some_positions(state, next_state().to(state.device))
            if not healthy.isfinite().all():
                raise InputError("the reference gives NaN or infinity")
            return typical_rows(faulty, healthy - faulty)

        with states_in_turn(self.original.rollout(self.sites, batch)) as next_state:
            yield rows

    def errors(self, index: int, moments: Moments) -> StateErrors:
        return moments.of_errors()


class Distribution:
    """Stored means and covariances. The error is what the optimal transport to those would move."""

    def __init__(self, stored: StoredReference) -> None:
        self.states = stored.states

    def sensitivities(self, weighted: bool) -> list[Tensor]:
        if not weighted:
            raise InputError("a stored reference has its own weights: leave out `weighted`")
        return [state.sensitivity.double() for state in self.states]

    def can_mix(self, index: int) -> bool:
        return self.states[index].covariance.ndim == 2

    def beside(self, batch: Any) -> AbstractContextManager[Rows]:
        return nullcontext(lambda state: typical_rows(*some_positions(state)))

    def errors(self, index: int, moments: Moments) -> StateErrors:
        (mean, ours), healthy = moments.of_states(), self.states[index]
        theirs = healthy.covariance.double()
        floor = _FLOOR * diagonal(theirs).mean() + 1e-30
        if moments.mixing:
            identity = torch.eye(len(mean))
            change = transport(ours + floor * identity, theirs + floor * identity) - identity
            cross = change @ ours
            variance = (cross * change).sum(1)
        else:
            change = ((diagonal(theirs) + floor) / (ours.clamp(min=0) + floor)).sqrt() - 1
            cross, variance = change * ours, change.square() * ours
        return StateErrors(moments.rows, mean, ours, healthy.mean - mean, variance, cross)
