"""A user's own model, from the function or class that makes it."""

from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic import Field
from torch import nn

from selfhealing.api.errors import InputError, brief
from selfhealing.api.options import UserPath
from selfhealing.plugins.models.importing import imported_from
from selfhealing.plugins.models.published import TrainedModel


class Factory(TrainedModel):
    """Calls your code. A model's `name` such as `file.py:build` is short for this plugin."""

    factory: str = Field(pattern=r".+:[\w.]+$")
    """`module:attribute` or `path/file.py:attribute`: a function or class that gives a module."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for it."""
    folder: UserPath = Path()
    """Where the module is looked for first. The default is the experiment file's folder."""

    def network(self) -> tuple[nn.Module, dict[str, Any]]:
        module, _, attribute = self.factory.rpartition(":")
        try:
            made = attrgetter(attribute)(imported_from(self.folder, module))
            model = made if isinstance(made, nn.Module) else made(**self.arguments)
        except Exception as error:
            raise InputError(
                f"the model {self.factory!r} can't be built: {brief(error)}"
            ) from error
        if model is made and self.arguments:
            raise InputError(f"{self.factory!r} is a finished module, and takes no arguments")
        if not isinstance(model, nn.Module):
            raise InputError(f"{self.factory!r} gave {type(model).__name__}, not a torch.nn.Module")
        return model, {}
