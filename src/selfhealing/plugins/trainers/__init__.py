"""Trainers: ways to fit a model's weights."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl


@hookimpl
def register_trainers() -> Iterator[Ref]:
    yield Ref("erm", f"{__name__}.erm:ERM", "Plain training on cross-entropy")
    yield Ref("pgd-at", f"{__name__}.adversarial:PGDTraining", "Training on PGD examples")
    yield Ref("trades", f"{__name__}.adversarial:TRADES", "Cross-entropy plus a worst-case KL term")
