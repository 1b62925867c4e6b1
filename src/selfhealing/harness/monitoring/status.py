"""What a monitor says about its stream."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal

from selfhealing.harness.core.stats import Share

CLASS_MIX = "the mix of classes has changed, and the inputs look undamaged"


@dataclass(frozen=True)
class Status:
    """The state of the stream after its latest sample. Positions count its samples from 0."""

    alarm: bool
    """Whether the inputs are unlike the clean data now."""
    accuracy: Share | None
    """The estimated accuracy on the latest samples, with its interval. `note` says why if None."""
    cause: str | None
    """What has changed, in words. It is None while nothing has."""
    fault: str | None
    """The name of the pipeline's fault, such as `channel-order`, if the cause is one."""
    since: int | None
    """Under an alarm, the position at which the present shift is estimated to have begun."""
    class_mix_changed: bool
    """Whether the classes' shares have changed. That alone raises no alarm."""
    evidence: float
    """The evidence of a shift, on a logarithmic scale on which 1 raises the alarm."""
    repairing: bool
    """Whether `auto_heal` has a repair in place."""
    samples: int
    """The number of samples so far."""
    note: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the status as JSON values."""
        return asdict(self)

    def to_json(self) -> str:
        """Return the status as one line of JSON."""
        return json.dumps(self.to_dict())

    def __str__(self) -> str:
        lines = [f"There is no alarm now, after {self.samples:,} samples."]
        if self.alarm:
            lines = [
                f"Alarm: the inputs have been unlike the clean data since sample {self.since:,}."
            ]
        if self.cause:
            lines.append(f"{self.cause[0].upper()}{self.cause[1:]}.")
        if self.repairing:
            lines.append("A repair is in place.")
        if self.accuracy is not None:
            lines.append(f"Estimated accuracy: {self.accuracy}.")
        return " ".join([*lines, *filter(None, [self.note])])


Kind = Literal["alarm", "change", "end", "repair", "repair removed"]


@dataclass(frozen=True)
class Event:
    position: int
    kind: Kind
    description: str


@dataclass(frozen=True)
class Point:
    """A point of the timeline."""

    position: int
    evidence: float
    accuracy: Share | None
