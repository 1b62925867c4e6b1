"""A fault in a model's weights, such as rounding, pruning or ageing hardware."""

from typing import ClassVar

from torch import Tensor, nn

from selfhealing._internal.torch.precision import at_least_single
from selfhealing.api.errors import InputError, unknown
from selfhealing.api.options import Plugin


class Fault(Plugin):
    """A subclass defines `damaged` and names its `strength`.

    It acts on each weight of two or more axes, apart from tables of embeddings.
    """

    strength: ClassVar[str]
    """The option that says how strong it is. A list there stands for one fault at each value."""
    is_random: ClassVar[bool] = True
    """Whether two draws differ. Torch's global generator is seeded for each."""
    keep: tuple[str, ...] = ()
    """Submodules to leave as they are."""

    def damaged(self, weight: Tensor) -> Tensor:
        """Return the faulty values of one layer's weight, which is given as (outputs, inputs)."""
        raise NotImplementedError

    def apply(self, model: nn.Module) -> None:
        """Change `model`, which is a copy, in place."""
        layers = self.layers(model)
        weights = {id(weight): weight for layer in layers for weight in _matrices(layer)}
        for weight in weights.values():
            values = weight.flatten(1).to(at_least_single(weight.dtype))
            weight.copy_(self.damaged(values).reshape(weight.shape))

    def layers(self, model: nn.Module) -> list[nn.Module]:
        """Return the modules whose own weights it damages."""
        modules = dict(model.named_modules())
        for name in set(self.keep) - modules.keys():
            raise unknown("submodule", name, modules)
        tables = [part for part in modules.values() if isinstance(part, nn.Embedding)]
        spared = [*tables, *(modules[name] for name in self.keep)]
        kept = {id(weight) for part in spared for weight in part.parameters()}
        layers = [part for part in modules.values() if {*map(id, _matrices(part))} - kept]
        if not layers:
            raise InputError("the model has no layer for this fault to act on")
        return layers


def _matrices(module: nn.Module) -> list[nn.Parameter]:
    own = module.named_parameters(recurse=False)
    return [weight for name, weight in own if "weight" in name and weight.ndim > 1]
