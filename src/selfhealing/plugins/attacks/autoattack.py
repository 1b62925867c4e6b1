"""AutoAttack (Croce and Hein, 2020), through the pyautoattack package."""

from typing import Literal

import pyautoattack
import torch
from torch import Tensor, nn

from selfhealing.api.attack import Target
from selfhealing.api.errors import InputError
from selfhealing.api.options import Plugin
from selfhealing.api.threat import Region


class AutoAttack(Plugin):
    """APGD-CE, APGD-T, FAB-T and Square, adapted to any bounds, shape and number of classes."""

    variant: Literal["standard", "plus", "rand"] = "standard"
    """What the package calls its `version`."""

    def propose(self, target: Target, region: Region, labels: Tensor) -> Tensor:
        if region.bounds is None:
            raise InputError("autoattack needs bounds: give them, or use the default attacks")
        low, span = region.bounds[0], region.bounds[1] - region.bounds[0]
        classes = target.scores(region.centre[:1]).shape[1]
        attack = pyautoattack.AutoAttack(
            _UnitImages(target, region.centre[0], low, span),
            norm=region.norm.capitalize(),
            eps=float(region.radius.max()) / span,
            version=self.variant,
            device=region.centre.device,
            seed=int(torch.randint(2**31, ())),
        )
        for part in (attack.apgd_targeted, attack.fab):
            part.n_target_classes = min(part.n_target_classes, classes - 1)
        shape = region.centre.shape
        unit = (
            ((region.centre - low) / span).float().reshape(len(region), -1, *(1, *shape[1:])[-2:])
        )
        if min(unit.shape[2:]) < 3:  # its Square needs room for a patch
            attack.attacks_to_run = [name for name in attack.attacks_to_run if name != "square"]
        with torch.enable_grad():
            found, _ = attack.run_standard_evaluation(
                unit, labels, batch_size=target.meter.batch_size
            )
        return region.project((found.detach() * span + low).reshape(shape).to(region.centre))


class _UnitImages(nn.Module):
    """The target as AutoAttack assumes it: 4-D inputs from 0 to 1, and four or more classes."""

    def __init__(self, target: Target, example: Tensor, low: float, span: float) -> None:
        super().__init__()
        self.target, self.example, self.low, self.span = target, example, low, span

    def forward(self, unit: Tensor) -> Tensor:
        inputs = (unit * self.span + self.low).reshape(-1, *self.example.shape)
        scores = self.target(inputs.to(self.example.dtype)).float()
        if unit.requires_grad and not scores.requires_grad:
            scores = scores + 0 * unit.flatten(1)[:, :1]
        # The DLR loss reads the four highest scores. These extra ones never win.
        lowest = scores.amin(1, keepdim=True).detach() - 30
        return torch.cat([scores, lowest.expand(-1, max(0, 4 - scores.shape[1]))], dim=1)
