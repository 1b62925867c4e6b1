"""An e-detector (Shin, Ramdas and Rinaldo, 2023), which may be read after every sample.

Each of some dozens of bettors stakes on the next sample's standardised score s. The score is the
sample's distance from clean data at one site, or its step in some direction: that in which the
earlier samples have moved, or that of a subtle fault such as a flip. With the stake λ,
the bettor's wealth is multiplied by

    (1 + λs + (λs)²/2) / (1 + λb + λ²(v + b²)/2)

That is positive, and its mean is at most 1 for any distribution of s whose mean is at most b and
whose variance is at most v. The clean samples that were held out give s its mean and variance, and
b and v allow for their error. A bettor who falls below 1 starts again, as in CUSUM. The alarm is
raised when the mean wealth reaches `run_length`.

On independent clean samples, the mean time to a false alarm is then at least `run_length`, and the
chance of one in the first n samples is at most n / `run_length`. The bound rests on b and v, which
hold with high probability and not with certainty. They also leave a shift of under about a quarter
of a standard deviation unnoticed, however long it lasts. No one sample can raise the alarm.
"""

from math import log

import torch
from torch import Tensor

from selfhealing._internal.monitoring.profile import Profile

_STAKES = torch.tensor([0.3, 0.8, 2.0, 5.0])
_MEMORIES = torch.tensor([4.0, 24.0, 150.0])
"""The directions are moving averages over about so many samples."""
_LEAST_BIAS, _VARIANCE = 0.1, 1.2
_LEAST_VARIANCE = 0.2
"""What the held-out samples never showed in some direction may still be usual."""
_MOST_FOR_ONE = 3.0
"""One sample adds at most this to the logarithm of a wealth."""
_HEADROOM = 4.0
"""Wealth stops this far above the alarm's level, so that the alarm can end soon after the shift."""
AT_ONCE = 64


class Detector:
    def __init__(self, profile: Profile, run_length: float) -> None:
        self.profile, self.level = profile, log(run_length)
        self._size = len(profile.whitening)
        bets = (len(_MEMORIES) + len(profile.suspected) + profile.distances) * len(_STAKES)
        self.wealth = torch.zeros(bets)
        """The logarithm of each bettor's."""
        self.starts = torch.zeros(bets, dtype=torch.long)
        """The position at which each last started again."""
        self._directions = torch.zeros(len(_MEMORIES), self._size)
        self._suspected = self._scaled(profile.suspected)
        self._bias = _LEAST_BIAS + 2 / profile.counts.sum().sqrt() + 1 / profile.counts.sqrt()
        keeps, steps = 1 - 1 / _MEMORIES[:, None, None], torch.arange(AT_ONCE + 1.0)
        ages = steps[:, None] - steps
        self._weights = keeps ** ages.clamp(min=0) * (ages >= 0)
        """(memories, t, s): what the s-th row counts for in the t-th direction."""

    def restart(self, position: int) -> None:
        self.wealth, self.starts = 0 * self.wealth, torch.full_like(self.starts, position)
        self._directions = torch.zeros_like(self._directions)

    def update(
        self, coordinates: Tensor, groups: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Take in at most `AT_ONCE` samples.

        For each, return the logarithm of the mean wealth, and where the richest bettor started.
        """
        # A wealth is the sum of its gains since that sum was lowest.
        sums = torch.cat([self.wealth.clamp(min=0)[None], self._gains(coordinates, groups)]).cumsum(
            0
        )
        lowest, rows = sums[:-1].clamp(max=0).cummin(0)
        wealths = sums[1:] - lowest
        starts = positions[rows].where(sums[:-1].gather(0, rows) <= 0, self.starts)
        most = self.level + log(len(self.wealth)) + _HEADROOM
        self.wealth, self.starts = wealths[-1].clamp(max=most), starts[-1].clone()
        evidence = wealths.clamp(max=most).logsumexp(1) - log(len(self.wealth))
        return evidence, starts.gather(1, wealths.argmax(1, keepdim=True))[:, 0]

    def _gains(self, coordinates: Tensor, groups: Tensor) -> Tensor:
        """Return the logarithm of each sample's factor for each bettor."""
        size, count, covariance = self._size, len(groups), self.profile.covariance
        residuals = coordinates - self.profile.means[groups]
        # A direction comes from earlier samples alone, and owes nothing to the held-out ones.
        earlier = coordinates[:, :size].expand(len(_MEMORIES), -1, -1)
        rows = torch.cat([self._directions[:, None], earlier], 1)
        directions = self._weights[:, : count + 1, : count + 1] @ rows
        self._directions, directions = directions[:, -1].clone(), directions[:, :-1]
        along = (self._scaled(directions) * residuals[:, :size]).sum(2)
        suspected = residuals[:, :size] @ self._suspected.T
        distances = residuals[:, size:] / covariance.diagonal()[size:].clamp(min=1e-3).sqrt()
        staked = torch.cat([along.T, suspected, distances], 1)[:, :, None] * _STAKES
        bias = self._bias[groups, None, None]
        usual = 1 + _STAKES * bias + _STAKES.square() * (_VARIANCE + bias.square()) / 2
        factors = (1 + staked + staked.square() / 2) / usual
        return factors.log().clamp(max=_MOST_FOR_ONE).flatten(1)

    def _scaled(self, directions: Tensor) -> Tensor:
        """Scale each direction so that a clean sample's step along it has a variance of 1."""
        covariance = self.profile.covariance[: self._size, : self._size]
        variances = (directions @ covariance * directions).sum(-1)
        variances = variances.maximum(_LEAST_VARIANCE * directions.square().sum(-1)) + 1e-20
        return directions / variances.sqrt()[..., None]


class Alarm:
    """Is raised at the detector's level, and ends when the evidence has fallen to a third of it."""

    def __init__(self, profile: Profile, run_length: float) -> None:
        self.detector, self.evidence, self.is_on = Detector(profile, run_length), 0.0, False

    def update(
        self, coordinates: Tensor, groups: Tensor, positions: Tensor
    ) -> list[tuple[int, int | None]]:
        """Return the position of each change of state, with the onset if the alarm was raised."""
        changes: list[tuple[int, int | None]] = []
        level = self.detector.level
        for part in zip(*(x.split(AT_ONCE) for x in (coordinates, groups, positions)), strict=True):
            columns = (*self.detector.update(*part), part[2])
            for self.evidence, onset, position in zip(*(x.tolist() for x in columns), strict=True):
                if self.is_on != (self.evidence >= (level / 3 if self.is_on else level)):
                    self.is_on = not self.is_on
                    changes.append((position, onset if self.is_on else None))
        return changes

    def restart(self, position: int) -> None:
        self.detector.restart(position)
        self.evidence, self.is_on = 0.0, False
