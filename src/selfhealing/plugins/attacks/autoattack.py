"""AutoAttack (Croce and Hein, 2020), through the pyautoattack package."""

from typing import Literal

import pyautoattack
import torch
from torch import Tensor

from selfhealing.api.attack import Target
from selfhealing.api.errors import InputError
from selfhealing.api.options import Plugin
from selfhealing.api.threat import Region
from selfhealing.plugins.attacks.foreign import UnitImages
from selfhealing.plugins.attacks.steps import needs_classes


class AutoAttack(Plugin):
    """APGD-CE, APGD-T, FAB-T and Square, adapted to any bounds, shape and number of classes."""

    variant: Literal["standard", "plus", "rand"] = "standard"
    """What the package calls its `version`."""

    def propose(self, target: Target, region: Region, labels: Tensor) -> Tensor:
        needs_classes(target, "autoattack")
        if not region.norm.order:
            raise InputError(f"autoattack needs the norm linf, l2 or l1, not {region.norm}")
        model = UnitImages(target, region)
        classes = target.scores(region.centre[:1]).shape[1]
        attack = pyautoattack.AutoAttack(
            model,
            norm=region.norm.capitalize(),
            eps=model.eps,
            version=self.variant,
            device=region.centre.device,
            seed=int(torch.randint(2**31, ())),
        )
        for part in (attack.apgd_targeted, attack.fab):
            part.n_target_classes = min(part.n_target_classes, classes - 1)
        if min(model.inputs.shape[2:]) < 3:  # its Square needs room for a patch
            attack.attacks_to_run = [name for name in attack.attacks_to_run if name != "square"]
        with torch.enable_grad():
            adversarial, _ = attack.run_standard_evaluation(
                model.inputs, labels, batch_size=target.counter.batch_size
            )
        return region.project(model.restored(adversarial.detach()))
