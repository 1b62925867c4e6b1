"""Which axis of a batch of images holds the channels."""

from typing import Any, Literal

from pydantic import SerializerFunctionWrapHandler, model_serializer
from torch import Tensor

from selfhealing.api.errors import InputError
from selfhealing.api.options import Options

Channels = Literal["first", "last"] | None
"""(channels, height, width) or (height, width, channels). With None, the shape must show it."""
MOST_COLOURS = 4
"""An axis of up to this size may hold colours: red, green, blue and alpha."""


def apparent_channels(inputs: Tensor) -> Channels:
    """Return the layout that the shape shows: channels are few, or the short side of squares."""
    if inputs.ndim != 4:
        return "first"
    first, middle, last = inputs.shape[1:]
    if first <= MOST_COLOURS < last or first < middle == last:
        return "first"
    if last <= MOST_COLOURS < first or last < middle == first:
        return "last"
    return None


class OnImages(Options):
    """The options of a threat that must tell an image's pixels from its channels."""

    channels: Channels = None
    """`first` or `last`. It is needed only where the images' shape doesn't show it."""

    @model_serializer(mode="wrap")
    def _omit_unset_channels(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in handler(self).items() if value or key != "channels"}

    def axis(self, inputs: Tensor) -> int:
        """Return the axis of the channels. Refuse if neither the user nor the shape says it."""
        shape = tuple(inputs.shape[1:])
        if self.channels and inputs.ndim != 4:
            raise InputError(f"channels is for images with three axes, not of shape {shape}")
        channels = self.channels or apparent_channels(inputs)
        if channels is None:
            raise InputError(
                f"the shape {shape} doesn't show which axis holds the channels: "
                'add "channels": "first" or "last" to the threat\'s table'
            )
        return 1 if channels == "first" else 3
