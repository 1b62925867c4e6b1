"""Gradients that are estimated from scores, over steps as long as the budget allows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from selfhealing.api.attack import Goal, Target
from selfhealing.api.region import Edges, Region, clipped

_MOST_VALUES = 2**22
"""The most input values that are probed at once."""
_MISSING = 0.05
"""With at least this share of its values lacking a gradient, a sample's queries go to those."""


@dataclass(frozen=True, kw_only=True)
class Estimated(Target):
    """Each run of neighbouring values is moved up and down together, which gives its slope.

    With a group for every value, the estimate of a linear model's gradient is exact.
    """

    stride: Tensor
    """How far each value is moved."""
    bounds: Edges | None
    groups: int
    blind: bool
    """Whether to ignore the model's own gradient even where it has one."""

    @classmethod
    def of(cls, target: Target, region: Region, groups: int, blind: bool) -> "Estimated":
        """Wrap `target`, with strides as long as a typical step to the edge of `region`."""
        few = region[torch.arange(8, device=region.centre.device) % len(region)]
        change = (few.furthest(torch.randn_like(few.centre)) - few.centre).abs()
        room = torch.maximum(-few.box[0], few.box[1]).amax(0)
        for categories in region.category_groups:  # which are tried outright
            room[categories], change[:, categories] = 0, 0
        typical = change.sum() / (room * (change > 0)).sum().clamp(min=1e-30)
        return cls(
            target.forward,
            target.counter,
            target.draws,
            criterion=target.criterion,
            stride=room * typical,
            bounds=region.bounds,
            groups=groups,
            blind=blind,
        )

    def gradient(self, inputs: Tensor, goal: Goal) -> tuple[Tensor, Tensor]:
        if self.blind:
            scores, exact = self.scores(inputs), torch.zeros_like(inputs)
        else:
            scores, exact = super().gradient(inputs, goal)
        free = (self.stride > 0).flatten()
        missing = (exact == 0).flatten(1) & free
        wanted = torch.where(missing.sum(1, keepdim=True) >= _MISSING * free.sum(), missing, free)
        counts = wanted.sum(1, keepdim=True).clamp(min=1)
        groups = min(self.groups, int(counts.max()))
        # The groups start at a random place, and values that aren't wanted go in one past the last.
        offsets = (torch.rand(counts.shape).to(counts.device) * counts).long()
        places = (wanted.cumsum(1) + offsets) % counts
        group = (places * groups // counts).where(wanted, groups)
        size = max(1, _MOST_VALUES // (groups * inputs[0].numel()))
        slopes = [
            self._slopes(inputs[rows], goal[rows], group[rows], groups)
            for rows in torch.arange(len(inputs), device=inputs.device).split(size)
        ]
        return scores, torch.cat(slopes).where(wanted, exact.flatten(1)).view_as(inputs)

    def _slopes(self, inputs: Tensor, goal: Goal, group: Tensor, groups: int) -> Tensor:
        """Return for each value the slope of the loss along its group, by central differences."""
        ends = [clipped(inputs + sign * self.stride, self.bounds).flatten(1) for sign in (1, -1)]
        rows = torch.arange(len(inputs), device=inputs.device).repeat_interleave(groups)
        span = ends[0] - ends[1]
        losses = []
        for end in ends:
            probes = inputs.flatten(1)[:, None].repeat(1, groups + 1, 1)
            probes = probes.scatter_(1, group[:, None], end[:, None])[:, :groups]
            scores = self.scores(probes.reshape(-1, *inputs.shape[1:]))
            losses.append(self.criterion.loss(scores, goal[rows]).view(-1, groups))
        rises = torch.cat([losses[0] - losses[1], span.new_zeros(len(span), 1)], 1).to(span)
        spans = torch.zeros_like(rises).scatter_add_(1, group, span)
        return (rises / spans).nan_to_num(0, 0, 0).gather(1, group)
