"""Learning under requirements.

Its trainers are built from other plugins and keep checkpoints, so they belong to the harness.
"""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl


@hookimpl
def register_trainers() -> Iterator[Ref]:
    example = {"requirements": [{"name": "smoothness", "level": 1}], "epochs": 5}
    for name, target, summary in (
        ("primal-dual", "PrimalDual", "Meets stated requirements, by learning their multipliers"),
        ("resilient", "Resilient", "Relaxes each requirement as far as that is worth its cost"),
        ("penalty", "Penalty", "Adds the requirements to the loss, with fixed weights"),
    ):
        yield Ref(name, f"{__name__}.trainers:{target}", summary, example=example)
