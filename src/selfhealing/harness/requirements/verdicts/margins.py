"""How far inside its level to train a constraint, so that held-out rows can show it to be met.

The aim is the level less z·σₕ + 1.28·√(σₕ² + σₜ²), where σₕ and σₜ are the standard errors on the
held-out and the training rows, and z is the normal quantile of the confidence. A constraint that
ends there passes nine times in ten, unless the model fits its training rows far better than new
ones. On a table, the held-out rows therefore choose the final margin.

A disparity can't fall below that of equal groups, so its aim is never tighter than 15% of the
level. If a group is so small that no aim could pass, the aim allows for the training rows' error
alone, and is at least half of the level.
"""

from dataclasses import dataclass
from math import inf, log
from statistics import NormalDist

import torch
from torch import Tensor

from selfhealing.api.measurement import Reading, by_constraint
from selfhealing.harness.requirements.verdicts.means import assumed_cap, is_rate

_POWER = 0.9
"""The chance with which a constraint that ends at its aim should pass on the held-out rows."""
_MOST_OF_ROOM = 0.85
"""Equal groups are the best there is. An aim at exactly that would leave training no window."""
_FEWEST_ROWS = 10
"""A smaller group's rate is noise, and training on it would only flatten the whole model."""


@dataclass(frozen=True)
class SamplingMargins:
    """z·(held-out error) + z′·(both parts' error), as in Thomas et al. (2019).

    The first term is the width of the bound that will decide. The second allows for the held-out
    value's distance from the training one.
    """

    confidence: float
    held_out_rows: int

    def __call__(self, reading: Reading) -> Tensor:
        requirement, contrast = reading.requirement, reading.contrast
        if requirement.per_sample or reading.whole is not None:
            return torch.zeros_like(reading.values)
        width, trained, held = self.errors(reading)
        wanted: Tensor = width + NormalDist().inv_cdf(_POWER) * held.hypot(trained)
        if contrast is None:
            return wanted.clamp(max=abs(requirement.level) / 2 or inf)
        equal = contrast.signs * (1 - contrast.ratio) * reading.means
        room = (requirement.level - equal).clamp(min=0)
        # Where no aim could pass, allow only for the training rows' own error, and only in part.
        modest = (room - trained).clamp(min=0).minimum(room / 2).minimum(wanted)
        margins = torch.where(width < room, wanted.minimum(_MOST_OF_ROOM * room), modest)
        smaller = contrast.count(contrast.members).minimum(contrast.count(contrast.peers))
        return margins.where(smaller >= _FEWEST_ROWS, -inf)

    def errors(self, reading: Reading) -> tuple[Tensor, Tensor, Tensor]:
        """The width of the deciding bound, and the training and the held-out standard errors."""
        deviation = _deviation(reading)
        trained, held = (deviation / n**0.5 for n in (len(reading.samples), self.held_out_rows))
        width = NormalDist().inv_cdf(self.confidence) * held
        return width.maximum(self._unseen(reading) + width / 2), trained, held

    def _unseen(self, reading: Reading) -> Tensor:
        """About what the bound adds for large values that the held-out rows may lack."""
        values, contrast = reading.samples, reading.contrast
        if reading.requirement.judged is not None or is_rate(values):
            return torch.zeros_like(reading.values)
        cap, columns = reading.requirement.limits[1], values.nan_to_num().numpy().T
        caps = [cap if cap < inf else assumed_cap(each) for each in columns]
        reach = by_constraint(torch.tensor([caps]), reading.requirement, 1)[0] - reading.means
        share = 1.0 if contrast is None else contrast.count(contrast.members) / len(values)
        rows = torch.as_tensor(share * self.held_out_rows).clamp(min=1)
        weight = 1.0 if contrast is None else 1 - contrast.ratio * share
        return -log(1 - self.confidence) * weight * reach / rows


def _deviation(reading: Reading) -> Tensor:
    """Each constraint's standard error, times the root of the number of rows."""
    values, contrast = reading.samples, reading.contrast
    if contrast is None:
        counted = (~values.isnan()).double().mean(0)
        return ((values - reading.values).square().nanmean(0) / counted).sqrt().nan_to_num()
    involved, values = contrast.members | contrast.peers, values - values.mean(0)
    sums, squares = reading.by_cell(values), reading.by_cell(values.square())
    centre = (sums * involved).sum(0) / contrast.count(involved).clamp(min=1)
    spread = squares - 2 * centre * sums + contrast.sizes[:, None] * centre.square()
    return ((spread * contrast.coefficients.square()).sum(0) / len(values)).clamp(min=0).sqrt()


def errors_to_allow(confidence: float | None) -> float:
    """The margin in held-out standard errors, where the training value itself has little error."""
    return sum(map(NormalDist().inv_cdf, (confidence, _POWER))) if confidence else 0.0
