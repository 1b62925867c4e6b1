"""The settings of an evaluation, and the checks that come before any work."""

from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt, field_validator
from torch import Tensor, nn

from selfhealing.api.attack import Attack
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Options
from selfhealing.api.threat import Bounds
from selfhealing.harness.batches import batches
from selfhealing.harness.evaluation.suite import Effort
from selfhealing.harness.registry import Built

_RESIZING_ERROR = 1e-5
"""How far outside the bounds, as a share of their range, a value is put down to rounding."""


class Evaluation(Options):
    """How hard to attack. An experiment file has the same keys."""

    bounds: tuple[Number, Number] | None = (0.0, 1.0)
    attacks: tuple[Annotated[Attack, Built("attack")], ...] | None = None
    effort: Effort = "standard"
    curve: bool = False
    rho: Number | None = Field(default=None, ge=0.001, lt=1)
    batch_size: PositiveInt | None = None

    @field_validator("bounds", mode="before")
    @classmethod
    def _unbounded(cls, bounds: Any) -> Any:
        return None if bounds is False or bounds == "none" else bounds  # TOML has no None

    @field_validator("bounds")
    @classmethod
    def _ordered(cls, bounds: Bounds) -> Bounds:
        if bounds and bounds[0] >= bounds[1]:
            raise ValueError(f"give (low, high) with low below high, not {bounds}")
        return bounds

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
    if bounds is None:
        return joined, torch.cat(labels)
    (low, high), (least, most) = bounds, map(float, joined.aminmax())
    slack = _RESIZING_ERROR * (high - low)
    if least < low - slack or most > high + slack:
        raise InputError(
            f"inputs run from {least:.3g} to {most:.3g}, outside the bounds {low:g} to {high:g}: "
            "give bounds=(low, high) with eps in the same units, or, if the inputs are "
            "normalised, pass raw ones and move the normalisation into the model"
        )
    if high >= 255 and most <= 1 + _RESIZING_ERROR:
        raise InputError(
            f"the bounds reach {high:g}, but inputs only {most:.3g}: use bounds=(0, 1)"
        )
    return joined.clamp_(low, high), torch.cat(labels)
