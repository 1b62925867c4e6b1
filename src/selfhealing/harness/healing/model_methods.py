"""A model's own methods, such as `predict`, as a healed model offers them."""

from collections.abc import Callable
from functools import partial, wraps
from inspect import ismethod
from typing import Any

from torch import nn

from selfhealing._internal.models.prepared import Prepared
from selfhealing.api.errors import InputError
from selfhealing.harness.healing.hooks import hooked
from selfhealing.harness.healing.sites import hookable


def under_control(model: nn.Module, name: str, healed: Callable[..., Any]) -> Any:
    """Return the model's attribute. In a method, calling the model calls `healed`.

    Any other way of running the model's layers would skip the controller, and is an error.
    """
    prepared = isinstance(model, Prepared) and not hasattr(model, name)
    owner: Any = model.unprepared if prepared else model
    attribute = getattr(owner, name)
    if not (ismethod(attribute) and attribute.__self__ is owner):
        return attribute

    @wraps(attribute)
    def method(*args: Any, **kwargs: Any) -> Any:
        kind: Any = type(owner)
        controlled_passes = 0

        @wraps(kind.forward)  # `generate` reads the signature to see what it may pass
        def run(_self: Any, *given: Any, **named: Any) -> Any:
            nonlocal controlled_passes
            if prepared:  # its own methods take inputs that are normalised already
                raise InputError(
                    f"{name} knows nothing of the preprocessing: call the healed model"
                )
            controlled_passes += 1
            try:
                return healed(*given, **named)
            finally:
                controlled_passes -= 1

        def watch(layer: str, _args: Any, _output: Any) -> None:
            if not controlled_passes:
                raise InputError(
                    f"{name} runs {layer!r} without the controller: call the healed model, or "
                    f"healed.model.{name} for the undefended answer"
                )

        members = {"__call__": run, "forward": run, "__module__": kind.__module__}
        stand_in: Any = object.__new__(type(kind.__name__, (kind,), members))
        object.__setattr__(stand_in, "__dict__", vars(owner))
        with hooked({module: partial(watch, layer) for layer, module in hookable(model)}):
            return attribute.__func__(stand_in, *args, **kwargs)

    return method
