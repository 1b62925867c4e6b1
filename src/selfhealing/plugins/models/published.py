"""What the loaders of trained models share."""

from typing import Annotated, Any

from torch import Tensor, nn

from selfhealing._internal.models.prepared import Conventions
from selfhealing._internal.registry.fields import Built
from selfhealing.api.data import Model, Splits
from selfhealing.api.errors import InputError
from selfhealing.api.options import Plugin, UserPath
from selfhealing.api.scores import P_VALUE
from selfhealing.plugins.models.weights import load_weights

JOINED_P_VALUE = "selfhealing.harness.healing.export._Detecting"
"""The class that a file's notes name if 0.2.0 exported it with `detect=True`."""


def with_p_value_apart(joined: Tensor) -> dict[str, Tensor]:
    """Return the outputs of such a file, which has the p-value as a last column of its scores."""
    return {"scores": joined[:, :-1], P_VALUE: joined[:, -1]}


class TrainedModel(Conventions, Plugin):
    weights: UserPath | None = None
    """A safetensors file or a weights-only state dict, in place of the weights that it has."""

    @property
    def trained(self) -> bool:
        return True

    def network(self) -> tuple[nn.Module, dict[str, Any]]:
        """The bare network, and the fields of `Preparation` that its publisher states."""
        raise NotImplementedError

    def load(self) -> nn.Module:
        network, published = self.network()
        if self.weights is not None:
            load_weights(network, self.weights)
        return self.applied(network, **published)

    def build(self, data: Splits) -> nn.Module:
        return self.load()


class ModelFile(TrainedModel):
    path: UserPath
    """The file. A relative path counts from the experiment file."""

    def load(self) -> nn.Module:
        if self.weights is not None:
            raise InputError(f"{self.path.name} holds its own weights: leave out weights")
        if not self.path.is_file():
            raise InputError(f"there is no file {self.path}")
        return super().load()


class WithConventions(Conventions, Plugin):
    """Gives `mean`, `std` and the like to a model plugin that has no such options itself."""

    model: Annotated[Model, Built("model")]
    """That plugin."""

    @property
    def trained(self) -> bool:
        return self.model.trained

    def build(self, data: Splits) -> nn.Module:
        return self.applied(self.model.build(data))
