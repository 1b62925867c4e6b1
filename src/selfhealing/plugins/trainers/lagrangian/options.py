"""The options that constrained trainers share, and what their loop asks of each."""

from math import cos, pi
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field, PositiveInt, field_serializer, field_validator
from torch import Tensor, nn, optim

from selfhealing.api.errors import InputError, brief, unknown
from selfhealing.api.options import Number, Plugin
from selfhealing.api.requirements import Task
from selfhealing.api.tensors import shapes_of
from selfhealing.plugins.trainers.lagrangian.multipliers import Multipliers

_OPTIMISERS = {
    name.lower(): each
    for name, each in vars(optim).items()
    if isinstance(each, type) and issubclass(each, optim.Optimizer) and each is not optim.Optimizer
}
_FLOOR = 0.03
"""The share of the learning rate that is left at the end."""
WARM_UP = 0.05
"""The share of training over which it first rises, while Adam's moments are still noisy."""


def _images(task: Task) -> bool:
    return any(len(shape) > 1 for shape in shapes_of(task.train.samples.take(slice(1))[0]))


class LagrangianOptions(Plugin):
    selects: ClassVar[bool] = False
    """Whether to return the best iterate that meets the requirements, or else the last."""

    epochs: PositiveInt = 20
    """Passes over the training data."""
    batch_size: int | None = Field(default=None, ge=2)
    """Samples per step. The default is 128 images, or a tenth of the rows, from 32 to 1024."""
    optimiser: Any = None
    """A name in torch.optim, a class, a function of the weights, or an instance. Default: adam."""
    optimiser_options: dict[str, Any] = Field(default_factory=dict)
    """Keywords for it, such as `weight_decay`."""
    learning_rate: Number | None = Field(default=None, gt=0)
    """The peak rate. Defaults: 0.02 for Adam (0.003 on images), 0.1 for SGD, or else torch's."""
    schedule: Literal["cosine", "constant"] = "cosine"
    """`cosine` warms up briefly, and then lowers the rate."""
    overtime: Number = Field(default=1.0, ge=0)
    """The most extra epochs, as a share of `epochs`, to bring the weights within the levels."""
    tolerance: Number = Field(default=1e-6, ge=0)
    """A value this far over its level still meets it."""
    checked: int | None = Field(default=None, ge=2)
    """Judge each epoch on this many training samples, to save time. The default is all."""
    error_weight: Number = Field(default=0.0, ge=0)
    """Adds this much of a smoothed error rate to the loss, so that a level costs less accuracy."""
    local_steps: PositiveInt | None = None
    """Train federated: each group takes this many SGD steps alone before weights are averaged."""

    @field_validator("optimiser")
    @classmethod
    def _known(cls, given: Any) -> Any:
        if isinstance(given, str) and given.lower() not in _OPTIMISERS:
            raise unknown("optimiser", given, _OPTIMISERS)
        if not (isinstance(given, str | optim.Optimizer | None) or callable(given)):
            raise ValueError(f"give a name, a class or an instance, not {given!r}")
        return given.lower() if isinstance(given, str) else given

    @field_serializer("optimiser")
    def _named(self, given: Any) -> str | None:
        plain = isinstance(given, str | None)
        return given if plain else getattr(given, "__name__", type(given).__name__)

    def batch_for(self, task: Task) -> int:
        usual = 128 if _images(task) else min(1024, max(32, len(task.train) // 10))
        return self.batch_size or usual

    def optimiser_for(self, model: nn.Module, task: Task) -> optim.Optimizer:
        weights = [each for each in model.parameters() if each.requires_grad]
        if not weights:
            raise InputError("the model has no weights to train")
        chosen: Any = self.optimiser or ("sgd" if self.local_steps else "adam")
        if isinstance(chosen, optim.Optimizer):
            held = {id(each) for group in chosen.param_groups for each in group["params"]}
            if held.isdisjoint(map(id, weights)):
                raise InputError("the optimiser holds none of this model's weights")
            if self.learning_rate or self.optimiser_options:
                raise InputError("an optimiser instance has its own rate and options: give no more")
            return chosen
        adam = 0.003 if _images(task) else 0.02
        rate = self.learning_rate or {"adam": adam, "adamw": adam, "sgd": 0.1}.get(chosen)
        options = {**({"lr": rate} if rate else {}), **self.optimiser_options}
        make: Any = _OPTIMISERS.get(chosen, chosen)
        try:
            made: optim.Optimizer = make(weights, **options)
        except (TypeError, ValueError) as error:
            raise InputError(f"the optimiser can't be made: {brief(error)}") from None
        return made

    def rate_at(self, done: float) -> float:
        """The learning rate as a share of its peak. In overtime, `done` is over 1."""
        if self.schedule == "constant":
            return 1.0
        falling = (1 + cos(pi * min(done, 1))) / 2
        return _FLOOR + (1 - _FLOOR) * min(done / WARM_UP, falling)

    def start(self, index: int) -> float:
        """The first multiplier of requirement number `index`."""
        raise NotImplementedError

    def weights(
        self, multipliers: Multipliers, slack: Tensor, rows: Tensor, decay: float
    ) -> Tensor:
        """Update `multipliers` from a batch's value − level, and give its terms' weights.

        `decay` falls from 1 with the learning rate.
        """
        raise NotImplementedError

    def relaxation(self, multipliers: Tensor) -> Tensor:
        """How far each level has been raised."""
        return torch.zeros_like(multipliers)
