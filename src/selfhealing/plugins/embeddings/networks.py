"""What embeddings made of networks share: standardised states, and rebuilding from a file."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from selfhealing._internal.torch.precision import at_least_single, exact, rounded
from selfhealing.api.control import Fit, Site
from selfhealing.api.options import Plugin
from selfhealing.plugins.embeddings.spectrum import check_positions

_LEAST_VARIANCE = 0.25
"""The floor on a feature's variance, as a share of the features' mean one. A feature that is dead
on clean data may wake under attack, and must not blow up then."""
_LEAST_STD = 1e-6
"""The floor for a site at which every feature is constant."""


class StateNetwork(nn.Module):
    """Runs `body` on standardised states: as images on a 2-D grid, else position by position."""

    mean: Tensor
    std: Tensor

    def __init__(self, site: Site, body: nn.Module, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.site, self.body = site, body
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)

    def forward(self, state: Tensor) -> Tensor:
        values = (state - self.mean) / self.std
        if len(self.site.grid) == 2:
            check_positions(state, self.site)
            images = values.reshape(state.shape[0], *self.site.grid, -1).permute(0, 3, 1, 2)
            values = self.body(images).permute(0, 2, 3, 1).reshape(state.shape)
        else:
            values = self.body(values)
        return torch.addcmul(self.mean, values, self.std)

    def extra_repr(self) -> str:
        return f"{self.site.name}: {sum(weight.numel() for weight in self.parameters()):,} weights"


class Networks(Plugin):
    """An embedding with weights, which are trained once the states' scale is known."""

    @property
    def sized(self) -> bool:
        return True

    def body(self, site: Site) -> nn.Module:
        """Build a fresh network from standardised states to standardised states."""
        raise NotImplementedError

    def start(self, site: Site) -> Fit:
        def network(mean: Tensor, variance: Tensor, like: Tensor) -> nn.Module:
            scales = rounded(mean, like), rounded(floored_std(variance), like)
            return StateNetwork(site, self.body(site), *scales)

        return ScaleFit(network)

    def restore(self, site: Site, tensors: Mapping[str, Tensor]) -> nn.Module:
        with torch.device("meta"):  # which draws no random numbers
            network = StateNetwork(site, self.body(site), tensors["mean"], tensors["std"])
        network.load_state_dict(tensors, assign=True)
        return network


class ScaleFit:
    """Accumulates each feature's mean and variance over a stream of states.

    `make` builds the projection from those, in float64, and a tensor of its own type and device.
    """

    def __init__(self, make: Callable[[Tensor, Tensor, Tensor], nn.Module]) -> None:
        self._make, self._count, self._sums = make, 0, torch.zeros(())

    def update(self, state: Tensor) -> None:
        rows = exact(state.flatten(0, 1))
        self._like = state.new_zeros((), dtype=at_least_single(state.dtype))
        self._count += len(rows)
        self._sums = self._sums + torch.stack([rows.sum(0), rows.square().sum(0)])

    def projection(self, share: float) -> nn.Module:
        mean, mean_square = self._sums / self._count
        variance = (mean_square - mean.square()).clamp(min=0)
        return self._make(mean, variance, self._like).to(self._like)


def floored_std(variance: Tensor) -> Tensor:
    """Return each feature's standard deviation, raised to a floor so that it can be divided by."""
    return variance.maximum(_LEAST_VARIANCE * variance.mean()).sqrt().clamp(min=_LEAST_STD)
