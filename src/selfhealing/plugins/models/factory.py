"""A user's own model, from the function or class that makes it."""

import sys
from importlib import import_module, invalidate_caches
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic import Field
from torch import nn

from selfhealing.api.data import Splits
from selfhealing.api.errors import InputError, brief
from selfhealing.api.options import Plugin, UserPath
from selfhealing.plugins.models.weights import load_weights


class Factory(Plugin):
    """Calls your code. A model's `name` with a colon in it is short for this plugin."""

    factory: str = Field(pattern=r".+:[\w.]+$")
    """`module:attribute` or `path/file.py:attribute`: a function or class that gives a module."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for it."""
    weights: UserPath | None = None
    """A safetensors file or a weights-only state dict, if the factory doesn't load its own."""
    folder: UserPath = Path()
    """Where the module is looked for first. The default is the experiment file's folder."""

    @property
    def trained(self) -> bool:
        return True

    def build(self, data: Splits) -> nn.Module:
        module, _, attribute = self.factory.rpartition(":")
        folder = self.folder
        if module.endswith(".py"):
            folder, module = (folder / module).parent, Path(module).stem
        # These stay on the path, since the model may import its neighbours when it runs.
        sys.path[:] = dict.fromkeys([str(folder), *sys.path, str(Path.cwd())])
        try:
            invalidate_caches()
            made = attrgetter(attribute)(import_module(module))
            model = made if isinstance(made, nn.Module) else made(**self.arguments)
        except Exception as error:
            raise InputError(
                f"the model {self.factory!r} can't be built: {brief(error)}"
            ) from error
        if not isinstance(model, nn.Module):
            raise InputError(f"{self.factory!r} gave {type(model).__name__}, not a torch.nn.Module")
        if self.weights is not None:
            load_weights(model, self.weights)
        return model
