"""Diagnostics, in words."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """Something about the model or the attacks that bears on the result."""

    code: str
    message: str
    trusted: bool = True
    """False if `robust` may be too high because of it."""

    def __str__(self) -> str:
        return self.message


_SUSPICIONS = {
    "black-box": (
        "black-box-beats-white-box",
        "Black-box search on scores alone broke {count} samples that survived the gradient attacks",
    ),
    "transfer": (
        "transfer-beats-direct",
        "Transfer from the undefended model broke {count} samples that survived direct attack",
    ),
    "polish": (
        "still-rising",
        "The loss was still rising at the last step: ten more steps broke {count} samples",
    ),
}


def from_counts(broken: Mapping[str, int], samples: int, counted: bool) -> Iterator[Finding]:
    """Findings from how many samples each stage broke after the stages before it had failed.

    One sample, or 1% of them, may be luck. `counted` says whether the checks' finds are in
    `robust`: they aren't when the user chose the attacks, and then one is enough.
    """
    for stage, (code, message) in _SUSPICIONS.items():
        count, included = broken.get(stage, 0), counted or stage == "transfer"
        if count > (max(1, samples // 100) if included else 0):
            ending = ", so others may fall too." if included else "; robust leaves these out."
            yield Finding(code, message.format(count=count) + ending, trusted=False)
    if count := broken.get("unbounded survivors", 0):
        message = f"{count} samples survived an unbounded budget, so the attacks aren't working."
        yield Finding("unbounded-survivors", message, trusted=False)
