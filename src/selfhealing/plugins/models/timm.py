"""Models from timm by name, EfficientNet among them."""

import timm
from torch import nn

from selfhealing.api.errors import InputError, brief
from selfhealing.plugins.models.architecture import Architecture, image_entry


class Timm(Architecture):
    """The network is the stage `network`, with a head for the data's classes."""

    id: str
    """Its name in timm, such as `efficientnet_b0`."""
    pretrained: bool = False
    """Start training from its published weights. A head of another size starts afresh."""

    def stages(self, shape: tuple[int, ...], classes: int) -> dict[str, nn.Module]:
        entry, channels = image_entry(shape)
        try:
            network = timm.create_model(
                self.id, self.pretrained, num_classes=classes, in_chans=channels
            )
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(f"timm cannot make {self.id!r}: {brief(error)}") from None
        return {**entry, "network": network}
