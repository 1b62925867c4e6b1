"""The best control of a given rank at one site, in closed form.

It minimises E‖W^½(e − u)‖², where e is the state's error and W the features' sensitivities. The
scales are each feature's own regression. What they leave is regressed on all features, with a
ridge, and cut to its leading singular directions: that is reduced-rank regression (Izenman, 1975).

A regression shrinks each feature towards its mean on the fitted samples, which mutes the features
of any class that those lack. So before the last site, each feature is scaled back to the healthy
one's variance.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from selfhealing._internal.tracking.moments import StateErrors, diagonal
from selfhealing.api.control import Site
from selfhealing.plugins.tracking.control import NO_CONTROL, SCALES, STORED, SiteControl

MOST_RANK = 128
_RIDGE, _LEAST_RIDGE = 0.1, 1e-3
"""The ridge on the correlations is the first times features over rows, plus the second."""
_LEAST_SHARE = 1e-3
"""No variance or sensitivity counts as less than this share of the site's usual one. A feature
that is nearly constant on these samples would otherwise get a huge gain."""
_CHANCE = 2
"""A direction must remove this many times the error that it would by chance."""
_MOST_STRETCH = 2
"""A feature that is mostly noise doesn't get its whole variance back."""


@dataclass(frozen=True)
class Gains:
    """The weighted error that each part of a control would remove."""

    features: int
    of_scales: float
    by_rank: Tensor
    """For each further direction. It is empty where features aren't mixed."""

    def averaged_with(self, other: "Gains") -> "Gains":
        of_scales = (self.of_scales + other.of_scales) / 2
        return Gains(self.features, of_scales, (self.by_rank + other.by_rank) / 2)


class Regression:
    def __init__(self, site: Site, errors: StateErrors, sensitivity: Tensor) -> None:
        self.site, self.errors = site, errors
        self.weights = sensitivity + _LEAST_SHARE * sensitivity.mean() + 1e-100
        variance = diagonal(errors.covariance).clamp(min=0)
        self.variance = variance + _LEAST_SHARE * variance.median() + 1e-9 * variance.mean() + 1e-30
        self.scale = diagonal(errors.cross) / self.variance

    def gains(self) -> Gains:
        errors, explained = self.errors, self.scale.square() * self.variance
        of_scales = float(self.weights @ (errors.error_mean.square() + explained))
        by_rank = torch.zeros(0)
        if errors.cross.ndim == 2:
            left = float(self.weights @ (errors.error_variance - explained).clamp(min=0))
            by_rank = (self._directions[1].square() - _CHANCE * left / errors.rows).clamp(min=0)
        return Gains(self.site.features, of_scales, by_rank)

    def control(self, rank: int, keeps_variance: bool = False) -> SiteControl:
        if rank == NO_CONTROL:
            return SiteControl(self.site)
        parts = {"scale": self.scale} if rank == SCALES else self._mixing(rank)
        parts = self._stretched(parts) if keeps_variance else parts
        # The shift is found last, so that it also makes up for the others' rounding.
        parts = {name: part.to(STORED).double() for name, part in parts.items()}
        change = mean = self.errors.mean
        for name in ("down", "up"):
            change = parts[name] @ change if name in parts else change
        change = (change if "down" in parts else 0) + parts.get("scale", 0) * mean
        return SiteControl(self.site, {**parts, "shift": self.errors.error_mean - change})

    def _stretched(self, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the parts whose result varies as much as the healthy state does."""
        errors = self.errors
        cross = diagonal(errors.cross)
        with_healthy = (1 + parts.get("scale", 0)) * (self.variance + cross)
        if "down" in parts:
            mixed = errors.covariance + errors.cross
            if "up" in parts:
                with_healthy += (parts["up"] * (mixed @ parts["down"].T)).sum(1)
            else:
                with_healthy += (parts["down"] * mixed).sum(1)
        healthy = self.variance + 2 * cross + errors.error_variance
        stretch = (healthy / with_healthy.clamp(min=1e-100)).clamp(1, _MOST_STRETCH**2).sqrt()
        if "scale" not in parts:
            return {"down": stretch[:, None] * parts["down"] + (stretch - 1).diag()}
        mixing = {"up": stretch[:, None] * parts["up"]} if "up" in parts else {}
        return {**parts, **mixing, "scale": stretch * (1 + parts["scale"]) - 1}

    def _mixing(self, rank: int) -> dict[str, Tensor]:
        if rank == self.site.features:
            return {"down": self._on_states(self._left) + self.scale.diag()}
        leading, root = self._directions[0][:, :rank], self.weights.sqrt()[:, None]
        up, down = leading / root, self._on_states(leading.T @ (root * self._left))
        mixed = (up * (self.errors.covariance @ down.T)).sum(1)
        size = up.norm(dim=0)  # which moves to `down`, since it has the arbitrary unit of W
        scale = (self.errors.cross.diagonal() - mixed) / self.variance
        return {"scale": scale, "up": up / size, "down": down * size[:, None]}

    @cached_property
    def _whitening(self) -> Tensor:
        """The Cholesky factor of the states' correlations, with the ridge."""
        std, features = self.variance.sqrt(), self.site.features
        correlations = self.errors.covariance / std / std[:, None]
        ridge = _RIDGE * features / self.errors.rows + _LEAST_RIDGE
        factor: Tensor = torch.linalg.cholesky(correlations + ridge * torch.eye(features))
        return factor

    @cached_property
    def _left(self) -> Tensor:
        """The regression of what the scales leave on the whitened states."""
        cross = self.errors.cross - self.scale[:, None] * self.errors.covariance
        left: Tensor = solve_triangular(
            self._whitening.T, cross / self.variance.sqrt(), upper=True, left=False
        )
        return left

    @cached_property
    def _directions(self) -> tuple[Tensor, Tensor]:
        """The leading left singular vectors of that regression, weighted, and their values."""
        weighted = self.weights.sqrt()[:, None] * self._left
        if len(weighted) <= MOST_RANK:
            vectors, values, _ = torch.linalg.svd(weighted)
        else:
            vectors, values, _ = torch.svd_lowrank(weighted, MOST_RANK)
        return vectors, values

    def _on_states(self, on_whitened: Tensor) -> Tensor:
        solved: Tensor = solve_triangular(self._whitening, on_whitened, upper=False, left=False)
        return solved / self.variance.sqrt()
