"""Threats and bounds as users write them."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PlainSerializer, PlainValidator
from torch import Tensor

from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, parse
from selfhealing.api.threat import Ball, Bounds, Corruption
from selfhealing.harness.registry import build, describe

Threat = Ball | Corruption
_RESIZING_ERROR = 1e-5
"""How far outside the bounds, as a share of their range, a value is put down to rounding."""


def threat_settings(threat: Threat) -> dict[str, Any]:
    """The threat as an experiment file has it."""
    return threat.model_dump() if isinstance(threat, Ball) else describe("corruption", threat)


def threat_name(settings: Mapping[str, Any]) -> str:
    """For example "linf 0.1", or "blur 1.5"."""
    if "label" in settings:
        return str(settings["label"])
    return " ".join(f"{v:.4g}" if isinstance(v, float) else str(v) for v in settings.values())


def _threat(spec: Any) -> Threat:
    if isinstance(spec, Ball):
        return spec
    if isinstance(spec, Mapping) and "name" not in spec:
        return parse(Ball, spec)
    corruption: Corruption = build("corruption", spec, Corruption)
    return corruption


def _ordered(bounds: Bounds) -> Bounds:
    if bounds and bounds[0] >= bounds[1]:
        raise ValueError(f"give (low, high) with low below high, not {bounds}")
    return bounds


ThreatField = Annotated[Threat, PlainValidator(_threat), PlainSerializer(threat_settings)]
"""`{norm, eps}`, or a corruption."""

BoundsField = Annotated[
    tuple[Number, Number] | None,
    BeforeValidator(lambda given: None if given is False or given == "none" else given),
    AfterValidator(_ordered),
]
"""`[low, high]`. TOML has no None, so there `"none"` or `false` stands for it."""


def within(inputs: Tensor, bounds: Bounds) -> Tensor:
    """`inputs` without their rounding errors. Ones outside `bounds` are refused, never clipped."""
    if bounds is None:
        return inputs
    (low, high), (least, most) = bounds, map(float, inputs.aminmax())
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
    return inputs.clamp(low, high)
