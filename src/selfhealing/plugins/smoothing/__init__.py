"""Randomised smoothing: a controller that removes noise, and a vote that can be certified."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl


@hookimpl
def register_methods() -> Iterator[Ref]:
    summary = "Trains on Gaussian noise and votes over it, which proves an L2 radius"
    yield Ref("smoothing", f"{__name__}.method:SmoothingMethod", summary)
