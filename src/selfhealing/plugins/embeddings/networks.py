"""What embeddings made of networks share: standardised states, and rebuilding from a file."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from selfhealing.api.control import Site
from selfhealing.api.options import Plugin
from selfhealing.plugins.embeddings.spectrum import check_positions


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
            images = values.reshape(len(state), *self.site.grid, -1).permute(0, 3, 1, 2)
            values = self.body(images).permute(0, 2, 3, 1).reshape(state.shape)
        else:
            values = self.body(values)
        return torch.addcmul(self.mean, values, self.std)

    def extra_repr(self) -> str:
        return f"{self.site.name}: {sum(each.numel() for each in self.parameters()):,} weights"


class Networks(Plugin):
    """An embedding with weights, which are trained once the states' scale is known."""

    @property
    def sized(self) -> bool:
        return True

    def body(self, site: Site) -> nn.Module:
        """A fresh network from standardised states to standardised states."""
        raise NotImplementedError

    def start(self, site: Site) -> "_Scale":
        return _Scale(self, site)

    def restore(self, site: Site, tensors: Mapping[str, Tensor]) -> nn.Module:
        with torch.device("meta"):  # which draws no random numbers
            network = StateNetwork(site, self.body(site), tensors["mean"], tensors["std"])
        network.load_state_dict(tensors, assign=True)
        return network


class _Scale:
    """Each feature's mean and standard deviation."""

    def __init__(self, options: Networks, site: Site) -> None:
        self._options, self._site = options, site
        self._count, self._sums = 0, torch.zeros(())

    def update(self, state: Tensor) -> None:
        rows, self._like = state.flatten(0, 1).double(), state.new_zeros(())
        self._count += len(rows)
        self._sums = self._sums + torch.stack([rows.sum(0), rows.square().sum(0)])

    def projection(self, share: float) -> nn.Module:
        mean, square = self._sums / self._count
        variance = (square - mean.square()).clamp(min=0)
        # A feature that is dead on clean data may wake under attack, and must not blow up then.
        std = variance.maximum(0.25 * variance.mean()).sqrt().clamp(min=1e-6)
        return StateNetwork(self._site, self._options.body(self._site), mean, std).to(self._like)
