"""How much of a time budget is kept back from training, for the rest of the call that it is in."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_LEAST_TRAINING_SHARE = 0.2
"""Training keeps this share of a budget that is too small for all the rest."""
_reserved: ContextVar[float] = ContextVar("reserved seconds", default=0.0)


@contextmanager
def reserving(seconds: float) -> Iterator[None]:
    """Take `seconds` off the budget of any training inside the block."""
    token = _reserved.set(seconds)
    try:
        yield
    finally:
        _reserved.reset(token)


def training_seconds(minutes: float) -> float:
    """Return the part of a budget of `minutes` that training may use."""
    return max(60 * minutes - _reserved.get(), _LEAST_TRAINING_SHARE * 60 * minutes)
