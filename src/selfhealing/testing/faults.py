"""Checks on faults."""

from collections.abc import Iterator
from typing import Any

from selfhealing.api.errors import InputError
from selfhealing.api.fault import Fault
from selfhealing.harness.core.identity import weights_digest
from selfhealing.harness.healing.faults import with_fault
from selfhealing.testing import toys


def check_fault(fault: Any) -> Iterator[str]:
    if not isinstance(fault, Fault):
        raise InputError("It is no Fault: subclass selfhealing.api.fault.Fault.")
    if not isinstance(getattr(fault, fault.strength, None), int | float):
        yield f"Its `strength` is {fault.strength!r}, which must name an option that is a number."
    model = toys.network()
    first, again, other = (with_fault(model, fault, seed) for seed in (0, 0, 1))
    if weights_digest(first) == weights_digest(model):
        yield "It changes no weight: give its Ref an `example` with a larger strength."
    elif weights_digest(first) != weights_digest(again):
        yield toys.UNSEEDED
    elif (weights_digest(first) != weights_digest(other)) != fault.is_random:
        yield "Its `is_random` must say whether two seeds give different weights."
    if not first(toys.pictures().test.take()[0]).isfinite().all():
        yield "The faulty model gives NaN or infinity."
