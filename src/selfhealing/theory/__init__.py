"""Numerical checks of the papers' claims."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl

_CLAIMS = [
    ("euler-error", "euler:Euler", "The forward Euler method has first-order error"),
]


@hookimpl
def register_claims() -> Iterator[Ref]:
    for name, target, summary in _CLAIMS:
        yield Ref(name, f"{__name__}.control.{target}", summary)
