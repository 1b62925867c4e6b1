"""What built-in architectures share: normalisation inside the model, and optional weights."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from selfhealing._internal.models.prepared import Normalisation, Normalise, along_channels
from selfhealing.api.data import Splits
from selfhealing.api.errors import InputError
from selfhealing.api.options import Plugin, UserPath
from selfhealing.plugins.models.weights import load_weights

_FITTED_ON = 1000


class Architecture(Normalisation, Plugin):
    """A chain of named stages behind a `Normalise`, which by default is fitted to the data."""

    weights: UserPath | None = None
    """Trained weights, such as a run's model.safetensors. Without them, a trainer runs."""

    @property
    def trained(self) -> bool:
        return self.weights is not None

    def stages(self, shape: tuple[int, ...], classes: int) -> dict[str, nn.Module]:
        """The stages for inputs of `shape`, ending with the head."""
        raise NotImplementedError

    def build(self, data: Splits) -> nn.Module:
        if len(data.classes) < 2:
            raise InputError("this model's outputs are the data's classes, so it needs two or more")
        stages = self.stages(data.shape, len(data.classes))
        fits = self.weights is None and self.mean is None and len(data.train)
        few = data.train.split(_FITTED_ON, seed=0)[0] if fits else data.test.part(slice(2))
        normalise = _fitted_normalise(inputs := few.take()[0])
        model = nn.Sequential(OrderedDict(normalise=normalise, **stages))
        if self.weights is not None:
            load_weights(model, self.weights, optional="normalise." if self.mean else None)
        if self.mean is not None and self.std is not None:
            for buffer, values in ((normalise.mean, self.mean), (normalise.std, self.std)):
                buffer.copy_(along_channels(values, inputs))
        return model


def image_entry(shape: tuple[int, ...]) -> tuple[dict[str, nn.Module], int]:
    """The stage that gives (height, width) inputs their channel, if any, and the channels."""
    if len(shape) not in (2, 3):
        raise InputError(f"this model takes images, not inputs of shape {shape}: try mlp")
    return ({"channel": nn.Unflatten(1, (1, -1))}, 1) if len(shape) == 2 else ({}, shape[0])


def _fitted_normalise(inputs: Tensor) -> Normalise:
    """By channel for images, and by feature for vectors."""
    inputs = inputs.double()
    axes = {2: [0], 4: [0, 2, 3]}.get(inputs.ndim, list(range(inputs.ndim)))
    std, mean = torch.std_mean(inputs, axes, correction=0, keepdim=True)
    # A feature that barely varies would magnify every perturbation of it.
    floor = 0.1 * std.median().clamp(min=1e-6)
    return Normalise(mean[0].float(), std[0].clamp(min=floor).float())
