"""An embedding that is being fitted at every site."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from selfhealing.api.control import Controller, Embedding, Fit, Rollout, SignalController, Site
from selfhealing.api.errors import InputError


def fitted_sites(sites: Sequence[Site], controller: Controller) -> list[Site]:
    """Return the site of each projection: every site's own, then the controller's signals'."""
    further = controller.signal_sites(sites) if isinstance(controller, SignalController) else []
    return [*sites, *(sites[index] for index in further)]


@dataclass(frozen=True)
class SiteFits:
    sites: Sequence[Site]
    controller: Controller
    fits: Sequence[Fit]
    """One for each of `fitted_sites`."""

    @classmethod
    def start(
        cls, sites: Sequence[Site], embedding: Embedding, controller: Controller
    ) -> "SiteFits":
        fits = [embedding.start(site) for site in fitted_sites(sites, controller)]
        return cls(sites, controller, fits)

    def watch(self, rollout: Rollout) -> None:
        """Run the model on one batch, and take in its clean states."""
        if isinstance(self.controller, SignalController):
            self.absorb(rollout.uncontrolled()[0])
        elif rollout.show_inputs and all(site.is_input for site in self.sites):
            rollout.show_inputs(self._update)
        else:  # one state at a time, which takes less memory
            rollout(self._update)

    def absorb(self, states: Sequence[Tensor]) -> None:
        """Take in one batch's clean state at each site."""
        if isinstance(self.controller, SignalController):
            states = [*states, *self.controller.signals(self.sites, states)]
        for index, state in enumerate(states):
            self._update(index, state)

    def _update(self, index: int, state: Tensor) -> Tensor:
        if index < len(self.sites) and not state.isfinite().all():
            raise InputError(f"the model gives NaN or infinity at {self.sites[index].name!r}")
        self.fits[index].update(state)
        return state
