"""Other libraries' attacks, which all assume images from 0 to 1 and a plain module."""

from importlib import import_module
from inspect import signature
from typing import Any, ClassVar

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from selfhealing.api.attack import Target
from selfhealing.api.errors import InputError, unknown
from selfhealing.api.options import Plugin
from selfhealing.api.tasks import Classes, Targeted
from selfhealing.api.threat import Region


class UnitImages(nn.Module):
    """The target with 4-D inputs from 0 to 1, and four or more classes."""

    def __init__(self, target: Target, region: Region) -> None:
        super().__init__()
        if type(target.criterion) not in (Classes, Targeted):
            raise InputError("other libraries' attacks need one class per sample: use ours")
        if not region.bounds or isinstance(region.bounds[0], Tensor) or type(region) is not Region:
            raise InputError(
                "other libraries' attacks need one budget and one pair of bounds: use ours"
            )
        self.target, self.region = target, region
        self.low, self.span = region.bounds[0], float(region.bounds[1] - region.bounds[0])
        self.eps = float(region.radius.max()) / (self.span if region.norm.order else 1)
        self.targeted = isinstance(target.criterion, Targeted)
        unit = ((region.centre - self.low) / self.span).float()
        last_two_axes = (1, *region.centre.shape[1:])[-2:]  # a vector is an image of height 1
        self.inputs = unit.reshape(len(region), -1, *last_two_axes)
        self.eval()

    def restored(self, unit: Tensor) -> Tensor:
        """Return images from 0 to 1 in the range and the shape of the real inputs."""
        centre = self.region.centre
        return (unit * self.span + self.low).reshape(-1, *centre.shape[1:]).to(centre)

    def forward(self, unit: Tensor) -> Tensor:
        scores = self.target(self.restored(unit)).float()
        if unit.requires_grad and not scores.requires_grad:
            scores = scores + 0 * unit.flatten(1)[:, :1]
        # The DLR loss reads the four highest scores. These extra ones never win.
        lowest = scores.amin(1, keepdim=True).detach() - 30
        return torch.cat([scores, lowest.expand(-1, max(0, 4 - scores.shape[1]))], dim=1)


class _Foreign(Plugin):
    library: ClassVar[str]

    attack: str
    """The name of the attack's class."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Arguments for that class. The budget comes from the threat."""

    @model_validator(mode="after")
    def _check_names(self) -> "_Foreign":
        names = [name for name in dir(import_module(self.library)) if name[0].isupper()]
        if self.attack not in names:
            raise unknown("attack", self.attack, names)
        known = signature(self.factory).parameters.keys() - {"model", "eps"}
        for key in self.options.keys() - known:
            raise unknown("option", key, sorted(known))
        return self

    @property
    def factory(self) -> Any:
        return getattr(import_module(self.library), self.attack)

    def run(self, model: UnitImages, inputs: Tensor, labels: Tensor) -> Tensor:
        """Run the library's attack on one batch, and return its examples."""
        raise NotImplementedError

    def propose(self, target: Target, region: Region, labels: Tensor) -> Tensor:
        model = UnitImages(target, region)
        (adversarial,) = target.counter.batched(
            len(region), lambda rows: [self.run(model, model.inputs[rows], labels[rows]).detach()]
        )
        return region.project(model.restored(adversarial))


class Foolbox(_Foreign):
    """An attack of Foolbox (Rauber et al., 2020), such as `LinfPGD` or `L2FMNAttack`."""

    library = "foolbox.attacks"

    def run(self, model: UnitImages, inputs: Tensor, labels: Tensor) -> Tensor:
        attack, norm = self.factory(**self.options), model.region.norm
        if attack.distance.p != norm.order:
            raise InputError(f"{self.attack} works in another norm than the threat's {norm}")
        foolbox = import_module("foolbox")
        wrapped = foolbox.PyTorchModel(model, (0, 1), device=inputs.device)
        criterion = foolbox.TargetedMisclassification(labels) if model.targeted else labels
        eps = model.eps if norm.order else None
        clipped: Tensor = attack(wrapped, inputs, criterion, epsilons=eps)[1]
        return clipped


class TorchAttacks(_Foreign):
    """An attack of torchattacks (Kim, 2020), such as `PGD` or `APGDT`."""

    library = "torchattacks"

    def run(self, model: UnitImages, inputs: Tensor, labels: Tensor) -> Tensor:
        parameters = signature(self.factory).parameters
        from_threat = {"eps": model.eps, "norm": model.region.norm.capitalize()}
        from_threat["n_classes"] = model.target.scores(model.region.centre[:1]).shape[1]
        if (
            "alpha" in parameters and "eps" in parameters
        ):  # its default step suits only its default budget
            from_threat["alpha"] = (
                parameters["alpha"].default * model.eps / parameters["eps"].default
            )
        model.anchor = nn.Parameter(inputs.new_zeros(0))  # from which it takes the device
        accepted = {name: value for name, value in from_threat.items() if name in parameters}
        attack = self.factory(model, **accepted | self.options)
        if model.targeted:
            attack.set_mode_targeted_by_label(quiet=True)
        adversarial: Tensor = attack(inputs, labels)
        return adversarial
