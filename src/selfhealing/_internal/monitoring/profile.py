"""Where the watched features of clean samples lie, for each class that the model answers with.

One half of the clean samples sets the coordinates. Each feature is standardised and compressed, its
class's mean is taken off, and the rest is whitened. The other half measures the mean and covariance
in those coordinates, so that nothing that was fitted can make clean data look shifted. Only moments
are kept.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

_FEWEST_IN_A_CLASS = 24
"""Rarer classes are pooled, since their own means would be too rough."""
_LINEAR, _MOST = 2.0, 10.0
"""A standardised feature is compressed beyond the first, and cut at the second, as NaN is."""
_RIDGE = 0.05
_MOST_WITH_SQUARES, _FOR_FAULTS = 256, 200


@dataclass(frozen=True)
class Profile:
    centre: Tensor
    scale: Tensor
    squared: Tensor
    """The features whose squares count too, which a table's columns need to show their spread."""
    group_of: Tensor
    """Each class's group. Rare classes share group 0."""
    group_means: Tensor
    whitening: Tensor
    blocks: Tensor
    """(coordinates, sites): averages the squared coordinates of each site."""
    suspected: Tensor
    """(faults, coordinates): how far some subtle faults move the first half."""
    means: Tensor
    counts: Tensor
    covariance: Tensor
    """These three are the second half's, by group and within the groups."""

    @classmethod
    def of(
        cls,
        features: Tensor,
        classes: Tensor,
        sites: Tensor,
        squared: Tensor,
        class_count: int = 1,
        with_faults: Callable[[Tensor], list[Tensor]] = lambda rows: [],
    ) -> "Profile":
        """`sites` says whose each feature is, and `squared` whether its square counts too.

        `with_faults` gives the features of some rows, in ascending order, under each subtle fault.
        """
        is_common = classes.bincount(minlength=class_count) >= _FEWEST_IN_A_CLASS
        group_of = is_common.cumsum(0) * is_common
        shuffled = torch.randperm(len(classes))
        order = shuffled[group_of[classes[shuffled]].argsort(stable=True)]
        first, second = order[::2], order[1::2]
        groups, group_count = group_of[classes], int(group_of.max()) + 1

        centre, std = features[first].mean(0), features[first].std(0)
        scale = std.maximum(1e-4 * centre.abs()).clamp(min=1e-12)
        squared = squared.nonzero()[:_MOST_WITH_SQUARES, 0]
        values = _standardised(features, centre, scale, squared)
        group_means = _by_group(values[first], groups[first], group_count)[0]
        values = values - group_means[groups]
        whitening = _whitening(values[first])
        blocks = functional.one_hot(torch.cat([sites, sites[squared]])).to(values)
        blocks = blocks / blocks.sum(0).clamp(min=1)

        rows = first[torch.randperm(len(first))[:_FOR_FAULTS]].sort().values
        means = [
            _standardised(part, centre, scale, squared).mean(0)
            for part in (features[rows], *with_faults(rows))
        ]
        suspected = (torch.stack(means)[1:] - means[0]) @ whitening

        coordinates = _with_distances(values[second] @ whitening, blocks)
        held_means, counts = _by_group(coordinates, groups[second], group_count)
        residuals = coordinates - held_means[groups[second]]
        covariance = residuals.T @ residuals / max(1, len(second) - group_count)
        fitted = centre, scale, squared, group_of, group_means, whitening, blocks, suspected
        return cls(*fitted, held_means, counts, covariance)

    @property
    def distances(self) -> int:
        """The number of last coordinates, each of which is a site's log squared distance."""
        return self.blocks.shape[1]

    def standardised(self, features: Tensor) -> Tensor:
        return _standardised(features, self.centre, self.scale, self.squared)

    def coordinates(self, features: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        """Return each sample's coordinates and its group."""
        groups = self.group_of[classes]
        values = self.standardised(features) - self.group_means[groups]
        return _with_distances(values @ self.whitening, self.blocks), groups

    def with_class(self, coordinates: Tensor, groups: Tensor) -> Tensor:
        """Return the whitened features as they were before their groups' means were taken off."""
        return coordinates[:, : -self.distances] + (self.group_means @ self.whitening)[groups]

    def misfit(self, features: Tensor, classes: Tensor | None = None) -> float:
        """Return the squared distance of the samples' mean from the clean one, over its usual size.

        It is near 1 for clean samples, whatever their number and their mix of classes.
        """
        classes = torch.zeros(len(features), dtype=torch.long) if classes is None else classes
        coordinates, groups = self.coordinates(features, classes)
        variances = self.covariance.diagonal()
        weights = torch.ones_like(variances)
        weights[-self.distances :] = 1 / variances[-self.distances :].clamp(min=1e-3)
        shares = groups.bincount(minlength=len(self.counts)) / len(groups)
        usual = weights @ variances * (1 / len(groups) + (shares.square() / self.counts).sum())
        return float(weights @ (coordinates - self.means[groups]).mean(0).square() / usual)

    @property
    def misfit_deviation(self) -> float:
        """The standard deviation of `misfit` on clean samples."""
        return float(2**0.5 * self.covariance.norm() / self.covariance.trace().clamp(min=1e-12))


def _standardised(features: Tensor, centre: Tensor, scale: Tensor, squared: Tensor) -> Tensor:
    values = _LINEAR * ((features - centre) / (_LINEAR * scale)).asinh()
    values = values.nan_to_num(_MOST, _MOST, -_MOST).clamp(-_MOST, _MOST)
    return torch.cat([values, values[:, squared].square().log1p() * 2], 1)


def _with_distances(whitened: Tensor, blocks: Tensor) -> Tensor:
    return torch.cat([whitened, (whitened.square() @ blocks + 0.05).log()], 1)


def _by_group(values: Tensor, groups: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each group's mean and size. One of too few samples gets the mean of all."""
    members = functional.one_hot(groups, count).to(values)
    sizes = members.sum(0).clamp(min=1)
    means = members.T @ values / sizes[:, None]
    return means.where(2 * sizes[:, None] >= _FEWEST_IN_A_CLASS, values.mean(0)), sizes


def _whitening(values: Tensor) -> Tensor:
    """The symmetric root keeps each coordinate near its own feature. Few rows get more ridge."""
    rows, size = values.shape
    eigenvalues, vectors = torch.linalg.eigh((values.T @ values / rows).double())
    ridge = _RIDGE * (1 + 2 * size / rows)
    whitening: Tensor = (vectors * (eigenvalues.clamp(min=0) + ridge).rsqrt()) @ vectors.T
    return whitening.to(values)
