"""The settings of an evaluation, and the checks that come before any work."""

from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt, field_validator
from torch import Tensor, nn

from selfhealing._registry.fields import Built
from selfhealing.api.attack import Attack
from selfhealing.api.data import class_labels
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Options
from selfhealing.api.threat import Bounds
from selfhealing.harness.inputs.batches import batches
from selfhealing.harness.inputs.threats import BoundsField, within

Effort = Literal["quick", "standard", "thorough"]


class Evaluation(Options):
    """How hard to attack. An experiment file has the same keys."""

    bounds: BoundsField = (0.0, 1.0)
    attacks: tuple[Annotated[Attack, Built("attack")], ...] | None = None
    effort: Effort = "standard"
    curve: bool = False
    rho: Number | None = Field(default=None, ge=0.001, lt=1)
    planted: bool = False
    batch_size: PositiveInt | None = None

    @field_validator("attacks", mode="before")
    @classmethod
    def _listed(cls, attacks: Any) -> Any:
        if isinstance(attacks, list | tuple) and not attacks:
            raise ValueError("with no attack, robust would merely repeat clean: name one or more")
        return attacks if attacks is None or isinstance(attacks, list | tuple) else [attacks]


def test_set(data: Any, model: nn.Module, bounds: Bounds) -> tuple[Tensor, Tensor]:
    """All inputs and labels, on the CPU. Inputs outside `bounds` are refused, never clipped."""
    inputs: list[Tensor] = []
    labels: list[Tensor] = []
    for batch, classes in batches(data, model):
        if classes is None:
            raise InputError("evaluate needs labels: give (inputs, labels)")
        if inputs and batch.shape[1:] != inputs[0].shape[1:]:
            raise InputError("evaluate needs inputs of one shape")
        inputs.append(batch.cpu())
        labels.append(classes.cpu())
    joined = torch.cat(inputs)
    if joined.ndim < 2:
        raise InputError(f"inputs must be (samples, features...), not shape {tuple(joined.shape)}")
    return within(joined, bounds), class_labels(torch.cat(labels))
