"""The arguments that a model's `forward` takes."""

from contextlib import suppress
from inspect import Parameter, signature

from torch import nn

from selfhealing._internal.models.prepared import Prepared


def positional_parameters(model: nn.Module) -> list[Parameter]:
    """Return the arguments that can be given by position, as far as the signature shows them."""
    while isinstance(model, Prepared):
        model = model.unprepared
    kinds = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
    with suppress(TypeError, ValueError, AttributeError):  # TorchScript has no signature
        parameters = signature(model.forward).parameters.values()
        return [parameter for parameter in parameters if parameter.kind in kinds]
    return []


def required_inputs(model: nn.Module) -> int:
    """Return how many inputs the model must be given."""
    parameters = positional_parameters(model)
    return max(1, sum(parameter.default is Parameter.empty for parameter in parameters))
