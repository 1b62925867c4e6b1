"""Embeddings being fitted at every site, and the laws that they give at each size."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from selfhealing.api.control import Controller, Embedding, Fit, Rollout, SignalController, Site
from selfhealing.api.errors import InputError


def fitted_sites(sites: Sequence[Site], controller: Controller) -> list[Site]:
    """The site of each projection: every site's own, then those of the controller's signals."""
    further = controller.signal_sites(sites) if isinstance(controller, SignalController) else []
    return [*sites, *(sites[index] for index in further)]


@dataclass(frozen=True)
class EmbeddingFits:
    sites: Sequence[Site]
    controller: Controller
    fits: Sequence[Fit]

    @classmethod
    def start(cls, sites: Sequence[Site], embedding: Embedding, by: Controller) -> "EmbeddingFits":
        return cls(sites, by, [embedding.start(site) for site in fitted_sites(sites, by)])

    def watch(self, rollout: Rollout) -> None:
        """Take in the clean states of one batch."""
        if isinstance(self.controller, SignalController):
            self.absorb(self.states(rollout)[0])
        else:  # one state at a time, which takes less memory
            rollout(self._update)

    @staticmethod
    def states(rollout: Rollout) -> tuple[list[Tensor], object]:
        """Every site's uncontrolled state, and the model's output."""
        seen: list[Tensor] = []

        def note(_index: int, state: Tensor) -> Tensor:
            seen.append(state.clone())
            return state

        return seen, rollout(note)

    def absorb(self, states: Sequence[Tensor]) -> None:
        derives = self.controller if isinstance(self.controller, SignalController) else None
        further = derives.signals(self.sites, states) if derives else []
        for index, state in enumerate([*states, *further]):
            self._update(index, state)

    def projections(self, share: float) -> list[nn.Module]:
        return [fit.projection(share) for fit in self.fits]

    def _update(self, index: int, state: Tensor) -> Tensor:
        if index < len(self.sites) and not state.isfinite().all():
            raise InputError(f"the model gives NaN or infinity at {self.sites[index].name!r}")
        self.fits[index].update(state)
        return state
