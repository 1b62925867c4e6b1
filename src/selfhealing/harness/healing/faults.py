"""`with_fault`: a copy of a model with a fault in its weights."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from torch import nn
from torch.nn.utils import prune

from selfhealing._internal.registry.lookup import Spec, build, installed
from selfhealing._internal.torch.packed import is_packed
from selfhealing.api.errors import InputError
from selfhealing.api.fault import Fault
from selfhealing.harness.core.guard import frozen
from selfhealing.harness.healing.heal import check_can_be_healed


def with_fault(model: nn.Module, fault: Spec, seed: int = 0) -> nn.Module:
    """Return a copy of `model` whose weights have a fault. The model is left unchanged.

    Args:
        model: A module with ordinary floating-point weights.
        fault: A name or a table, such as `{"name": "rounding", "bits": 3}`, or an instance.
            `selfhealing plugins fault` lists them.
        seed: Decides the draw of a random fault.
    """
    check_can_be_healed(model)
    if any(map(is_packed, model.parameters())) or prune.is_pruned(model):
        raise InputError(
            "a fault needs ordinary weights: give the model from before its compression"
        )
    built, faulty = build("fault", fault, Fault), deepcopy(model)
    with frozen(faulty, seed):
        built.apply(faulty)
    return faulty


def read_faults(specs: Any) -> list[Fault]:
    """Return each fault. A table with a list as its strength gives one for each value."""
    specs = specs if isinstance(specs, Sequence) and not isinstance(specs, str) else [specs]
    faults = [build("fault", one, Fault) for spec in specs for one in _at_each_strength(spec)]
    if not faults:
        raise InputError("faults is empty: name one, such as 'rounding'")
    return [fault for place, fault in enumerate(faults) if fault not in faults[:place]]


def _at_each_strength(spec: Any) -> list[Any]:
    if not isinstance(spec, Mapping) or "name" not in spec:
        return [spec]
    key = installed().find("fault", spec["name"]).load().strength
    if not isinstance(values := spec.get(key), list | tuple | range):
        return [spec]
    if not values:
        raise InputError(f"the fault {spec['name']} has no value for {key}")
    return [{**spec, key: value} for value in values]
