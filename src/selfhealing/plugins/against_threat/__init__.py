"""Training a controller through the closed loop, against a threat that the user names."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl


@hookimpl
def register_methods() -> Iterator[Ref]:
    summary = "Trains the controller on attacks against the healed model"
    yield Ref("threat", f"{__name__}.method:AgainstThreat", summary)
    summary = "Trains the controller with any trainer, as a modality of your own needs"
    yield Ref("training", f"{__name__}.training:Training", summary)
