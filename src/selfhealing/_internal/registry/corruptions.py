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
from selfhealing.api.threat import Bounds, Corruption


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
            found = self.function(inputs.clone())
            found = found if isinstance(found, Tensor) else torch.tensor(np.array(found))
        except (TypeError, ValueError, RuntimeError, AttributeError, IndexError) as error:
            raise InputError(f"the corruption {name} fails on a batch: {brief(error)}") from error
        if found.shape != inputs.shape or not found.isfinite().all():
            raise InputError(
                f"the corruption {name} must return finite values of its input's shape"
            )
        return found.detach().to(inputs)


def as_corruption(given: Any) -> Any:
    """A plain function as a corruption. Anything else is returned as it is."""
    plugin = isinstance(given, str | Mapping | type) or any(
        hasattr(given, method) for method in ("around", "sets")
    )
    own = isinstance(given, Corruption) and not isinstance(given, torch.nn.Module)
    return FunctionCorruption(given) if callable(given) and not (plugin or own) else given


Corruptions = Annotated[
    tuple[Annotated[Corruption, Built("corruption"), BeforeValidator(as_corruption)], ...],
    BeforeValidator(listed),
    Field(min_length=1),
]
