"""The settings of an evaluation, and the checks that come before any work."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt, field_validator
from torch import Tensor, nn

from selfhealing._internal.registry.fields import Built
from selfhealing._internal.registry.threats import WithTarget, members, without_target
from selfhealing.api.attack import Attack
from selfhealing.api.errors import InputError
from selfhealing.api.modality import Modality
from selfhealing.api.options import Number, Options, can_default, parse, with_default
from selfhealing.api.task import PredictionTask
from selfhealing.api.threat import Ball, Bounds, Corruption, Precomputed
from selfhealing.harness.healing.healer import modality_kind
from selfhealing.harness.inputs.batches import batches
from selfhealing.harness.inputs.threats import BoundsField, within

Effort = Literal["quick", "standard", "thorough"]
_OF_ATTACKS = (
    "attacks",
    "effort",
    "curve",
    "rho",
    "planted",
    "target",
    "input",
    "save_adversarial",
)


class Evaluation(Options):
    """How hard to attack. An experiment file has the same keys."""

    bounds: BoundsField = (0.0, 1.0)
    """The range of valid inputs as [low, high], or "none"."""
    task: Annotated[PredictionTask, Built("task")] | None = None
    """What a wrong answer is, for attacks and healing. The default is what the labels show."""
    attacks: tuple[Annotated[Attack, Built("attack")], ...] | None = None
    """Attacks to run in place of the default suite."""
    effort: Effort = "standard"
    """How hard the attacks try."""
    curve: bool = False
    """Also find the accuracy at every budget, which takes several times as long."""
    rho: Number | None = Field(default=None, ge=0.001, lt=1)
    """Also find the share that is right on all but this fraction of random perturbations."""
    planted: bool = False
    """Also test whether the attacks find adversarial inputs that are known to exist."""
    batch_size: PositiveInt | None = None
    """Samples per pass. The default suits the input's size."""

    @field_validator("attacks", mode="before")
    @classmethod
    def _listed(cls, attacks: Any) -> Any:
        if isinstance(attacks, list | tuple) and not attacks:
            raise ValueError("with no attack, robust would merely repeat clean: name one or more")
        return attacks if attacks is None or isinstance(attacks, list | tuple) else [attacks]


def modality_for(model: nn.Module, options: Mapping[str, Any]) -> Modality:
    """Make the modality of the model's inputs. An option that it lacks must be at its default."""
    name, kind = modality_kind(model, options.get("tokenizer") is not None)
    defaults = Evaluation().model_dump()
    for key, value in options.items():
        if not kind.has_option(key) and not _is_default(value, defaults.get(key)):
            raise InputError(f"{key} doesn't apply to {name}")
    taken = {key: value for key, value in options.items() if kind.has_option(key)}
    return parse(kind, taken).bound(model)


def _is_default(value: Any, default: Any) -> bool:
    if default:
        return bool(np.array_equal(value, default))
    return value is None or value is False


def check_all_apply(options: Mapping[str, Any], threat: Any, target: Any) -> None:
    """Refuse the arguments of `evaluate` that `threat` would leave without effect."""
    if target is not None and any(isinstance(member, WithTarget) for member in members(threat)):
        raise InputError("give the target once: as target, or in the threat's table")
    threats = [without_target(member) for member in members(threat)]
    if options["curve"] and len(threats) > 1:
        raise InputError("a union has no one budget for a curve: evaluate each threat alone")
    if all(isinstance(member, Corruption | Precomputed) for member in threats):
        unused, why = ["attacks", "effort", "curve", "rho", "planted"], "a corruption"
    elif all(isinstance(member, Ball) and not np.any(member.eps) for member in threats):
        unused, why = ["curve", "planted"], "a budget of 0"
    else:
        return
    for key in unused:
        if options[key] not in (None, False, "standard"):
            raise InputError(f"{key} doesn't apply to {why}, under which nothing is searched")


def attack_options(options: Mapping[str, Any]) -> list[str]:
    """Return the names of the options that were given, and that only an attack has a use for."""
    unset = {"effort": "standard"}
    return [
        key
        for key in _OF_ATTACKS
        if not _is_default(options.get(key, unset.get(key)), unset.get(key))
    ]


def refuse_attack_options(options: Mapping[str, Any]) -> None:
    """Refuse those options, where there is no threat."""
    if given := attack_options(options):
        raise InputError(f"{given[0]} needs a threat: give eps, such as 8/255, or leave it out")


def with_effort(attacks: Sequence[Any], option: str, value: Any) -> tuple[Any, ...]:
    """Set `option` in those of `attacks` that have it and weren't given it."""
    if not any(can_default(attack, option) for attack in attacks):
        raise InputError("effort changes none of these attacks: set their own options instead")
    return tuple(with_default(attack, option, value) for attack in attacks)


def test_set(data: Any, model: nn.Module, bounds: Bounds) -> tuple[Tensor, Tensor]:
    """Read all inputs and labels to the CPU. Inputs outside `bounds` are refused, never clipped."""
    inputs: list[Tensor] = []
    labels: list[Tensor] = []
    for batch, classes in batches(data, model):
        if classes is None:
            raise InputError("evaluate needs labels: give (inputs, labels)")
        if inputs and batch.shape[1:] != inputs[0].shape[1:]:
            raise InputError("evaluate needs inputs of one shape")
        if labels and classes.shape[1:] != labels[0].shape[1:]:
            raise InputError("evaluate needs labels of one shape")
        inputs.append(batch.cpu())
        labels.append(classes.cpu())
    joined = torch.cat(inputs)
    if joined.ndim < 2:
        raise InputError(f"inputs must be (samples, features...), not shape {tuple(joined.shape)}")
    return within(joined, bounds), torch.cat(labels)
