"""Corruptions as users give them, a plain function of a batch among them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from selfhealing._internal.registry.constraints import listed
from selfhealing._internal.registry.fields import Built
from selfhealing.api.errors import InputError, brief
from selfhealing.api.threat import Bounds, Corruption, Precomputed, Threat


@dataclass(frozen=True)
class FunctionCorruption:
    """`function` maps a tensor of inputs to a tensor or an array of the same shape."""

    function: Callable[[Tensor], Any]

    @property
    def settings(self) -> dict[str, Any]:
        return {"name": getattr(self.function, "__name__", type(self.function).__name__)}

    def apply(self, inputs: Tensor, bounds: Bounds) -> Tensor:
        name = self.settings["name"]
        try:
            corrupted = self.function(inputs.clone())
            if not isinstance(corrupted, Tensor):
                corrupted = torch.tensor(np.array(corrupted))
        except (TypeError, ValueError, RuntimeError, AttributeError, IndexError) as error:
            raise InputError(f"the corruption {name} fails on a batch: {brief(error)}") from error
        if corrupted.shape != inputs.shape or not corrupted.isfinite().all():
            raise InputError(
                f"the corruption {name} must return finite values of its input's shape"
            )
        return corrupted.detach().to(inputs)


def as_corruption(spec: Any) -> Any:
    """Wrap a plain function or a module as a corruption. Return anything else as it is."""
    if not callable(spec) or isinstance(spec, str | Mapping | type | Threat | Precomputed):
        return spec
    # Every module has an `apply`, which is not that of a corruption.
    if isinstance(spec, Corruption) and not isinstance(spec, torch.nn.Module):
        return spec
    return FunctionCorruption(spec)


Corruptions = Annotated[
    tuple[Annotated[Corruption, Built("corruption"), BeforeValidator(as_corruption)], ...],
    BeforeValidator(listed),
    Field(min_length=1),
]
"""An option that lists corruptions: by name and options, or as plain functions."""
