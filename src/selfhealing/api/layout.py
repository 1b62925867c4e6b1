"""Which axis of a batch of images holds the channels."""

from typing import Any, Literal

from pydantic import SerializerFunctionWrapHandler, model_serializer
from torch import Tensor

from selfhealing.api.errors import InputError
from selfhealing.api.options import Options

Channels = Literal["first", "last"] | None
"""(channels, height, width) or (height, width, channels). With None, the shape must show it."""
_MOST_COLOURS = 4


def apparent_channels(inputs: Tensor) -> Channels:
    """The layout that the shape shows: the channels are few, or the short side of squares."""
    if inputs.ndim != 4:
        return "first"
    first, middle, last = inputs.shape[1:]
    if first <= _MOST_COLOURS < last or first < middle == last:
        return "first"
    return "last" if last <= _MOST_COLOURS < first or last < middle == first else None


class OnImages(Options):
    """The options of a threat that must tell an image's pixels from its channels."""

    channels: Channels = None
    """`first` or `last`. It is needed only where the images' shape doesn't show it."""

    @model_serializer(mode="wrap")
    def _only_if_given(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: each for key, each in handler(self).items() if each or key != "channels"}

    def axis(self, inputs: Tensor) -> int:
        """The axis of the channels. Where neither the user nor the shape says it, it refuses."""
        shape = tuple(inputs.shape[1:])
        if self.channels and inputs.ndim != 4:
            raise InputError(f"channels is for images with three axes, not of shape {shape}")
        if (channels := self.channels or apparent_channels(inputs)) is None:
            raise InputError(
                f"the shape {shape} doesn't show which axis holds the channels: "
                'add "channels": "first" or "last" to the threat\'s table'
            )
        return 1 if channels == "first" else 3
