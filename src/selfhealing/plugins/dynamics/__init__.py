"""Dynamics: how users leave a model and come back to it."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl


@hookimpl
def register_dynamics() -> Iterator[Ref]:
    yield Ref("bernoulli", f"{__name__}.churn:Bernoulli", "A wrong prediction makes leaving likely")
    yield Ref(
        "three-strikes", f"{__name__}.churn:ThreeStrikes", "Leave after three mistakes in a row"
    )
    yield Ref(
        "word-of-mouth",
        f"{__name__}.word_of_mouth:WordOfMouth",
        "Users stay and join by their group's accuracy",
    )
    yield Ref("from-log", f"{__name__}.from_log:FromLog", "Constants fitted to a service's log")
