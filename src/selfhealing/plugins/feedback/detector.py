"""From the feedback errors of one sample to its oddness, and from that to a p-value.

Two statistics are combined: the largest distance of any site from clean data, which needs no
example of damage, and the log-odds of a small network that tells disturbed samples from clean ones.
The p-value is the conformal one (Vovk et al., 2005): the sample's rank among clean samples that
nothing was fitted on. So on clean data it is at most α with probability at most α.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

_HIDDEN, _STEPS, _BATCH, _RATE = 64, 900, 128, 0.005
"""The network and its training are small enough to take about a second."""
_DECAY, _DROPOUT = 0.1, 0.1
"""These keep the network from learning the few samples by heart."""
_TAILS = (0.5, 0.99)
"""Each statistic is measured from the first of these clean quantiles, in units of their gap."""
_DISTANCE_WEIGHT = 0.5
"""The distances share the false alarms with the network, which finds more for the same number."""


def train_small_network(network: nn.Module, loss: Callable[[], Tensor]) -> None:
    """Minimise `loss`, which draws a batch of its own, and leave the network frozen."""
    weights = list(network.requires_grad_(True).parameters())
    optimiser = torch.optim.AdamW(weights, _RATE, weight_decay=_DECAY)
    for step in range(_STEPS):
        with torch.enable_grad():
            loss().backward()
        optimiser.param_groups[0]["lr"] = _RATE * (1 - step / _STEPS)
        optimiser.step()
        optimiser.zero_grad()
    network.requires_grad_(False)


class Oddness(nn.Module):
    """Maps the errors at some sites to one number, which is large for a damaged sample."""

    scales: Tensor

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.sizes = list(sizes)
        self.network = nn.Sequential(
            nn.Linear(sum(sizes) + len(sizes), _HIDDEN), nn.SiLU(), nn.Linear(_HIDDEN, 1)
        ).requires_grad_(False)
        self.register_buffer("scales", torch.zeros(2, 1 + len(sizes)))

    def oddness(self, errors: Tensor) -> Tensor:
        return ((self._statistics(errors) - self.scales[0]) * self.scales[1]).amax(1)

    def log_odds(self, errors: Tensor) -> Tensor:
        """Return what the network alone makes of the errors."""
        return self._statistics(errors)[:, 0]

    def set_scales(self, clean: Tensor, network_weight: float, distance_weight: float) -> None:
        """Measure each statistic against the `clean` errors, and give it its weight."""
        low, high = self._statistics(clean).quantile(clean.new_tensor(_TAILS), dim=0)
        weights = torch.full_like(low, distance_weight)
        weights[0] = network_weight
        self.scales = torch.stack([low, weights / (high - low).clamp(min=1e-6)])

    def _features(self, errors: Tensor) -> Tensor:
        """Return the errors, followed by the logarithm of each site's mean squared distance."""
        distances = [site.sinh().square().mean(1) for site in errors.split(self.sizes, 1)]
        return torch.cat([errors, (torch.stack(distances, 1) + 1e-6).log()], 1)

    def _statistics(self, errors: Tensor) -> Tensor:
        """Return the network's log-odds of damage, followed by each site's distance."""
        features = self._features(errors)
        return torch.cat([self.network(features), features[:, -len(self.sizes) :]], 1)

    def train_network(self, wanted: Tensor, clean: Tensor, others: Tensor | None = None) -> None:
        """Train the network to tell the `wanted` errors from the clean ones and any `others`."""
        kinds = [(wanted, _BATCH), (clean, _BATCH)]
        kinds += [] if others is None else [(others, _BATCH // 2)]
        features = [(self._features(errors), count) for errors, count in kinds]
        labels = (torch.arange(sum(count for _, count in kinds)) < _BATCH).to(clean)

        def loss() -> Tensor:
            batch = torch.cat(
                [kind[torch.randint(len(kind), (count,))] for kind, count in features]
            )
            odds = self.network(functional.dropout(batch, _DROPOUT))[:, 0]
            return functional.binary_cross_entropy_with_logits(odds, labels)

        train_small_network(self.network, loss)


class Detector(Oddness):
    """Maps the errors at every site to a p-value."""

    calibration: Tensor

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__(sizes)
        self.register_buffer("calibration", torch.zeros(0))

    def forward(self, errors: Tensor) -> Tensor:
        # NaN is unlike any clean sample, and compares as false.
        as_far = (self.calibration >= self.oddness(errors)[:, None]).sum(1)
        return (1 + as_far) / (1 + len(self.calibration))

    def fit(self, clean: Tensor, disturbed: Tensor | None, calibration: Tensor) -> None:
        if disturbed is not None:
            self.train_network(disturbed, clean)
        self.set_scales(clean, 0 if disturbed is None else 1, _DISTANCE_WEIGHT)
        self.calibration = self.oddness(calibration)


class DeadBand(Oddness):
    """Maps the errors at the inputs to their oddness. Control acts above `edge`."""

    edge: Tensor

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__(sizes)
        self.register_buffer("edge", torch.tensor(-torch.inf))

    def forward(self, errors: Tensor) -> Tensor:
        return self.oddness(errors)

    def at_log_odds(self, log_odds: float) -> float:
        """Return the oddness of a sample with these log-odds of being disturbed."""
        return float((log_odds - self.scales[0, 0]) * self.scales[1, 0])

    def fit(self, clean: Tensor, disturbed: Tensor, faulted: Tensor) -> None:
        """The distances count for nothing, since control may do harm on what is merely unusual."""
        self.train_network(disturbed, clean, faulted)
        self.set_scales(clean, 1, 0)
