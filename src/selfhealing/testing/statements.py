"""Checks on claims and on experiment files, which are registered by name alone."""

from collections.abc import Iterator
from pathlib import Path

from selfhealing.api.hooks import Ref
from selfhealing.harness.runs.runner import read_experiment
from selfhealing.theory.runner import verify

_EXAMPLES = 10


def check_claim(ref: Ref) -> Iterator[str]:
    yield from verify(ref.name, _EXAMPLES, seed=0).problems


def check_experiment(ref: Ref) -> Iterator[str]:
    if not read_experiment(Path(str(ref.target))).description:
        yield "Give it a `description`, for its report."
