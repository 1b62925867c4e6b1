"""Checks on claims, experiment files and kinds of experiment, which take no options."""

from collections.abc import Iterator
from pathlib import Path

from selfhealing.api.hooks import Ref
from selfhealing.harness.runs.kinds import Experiment, Kind, kind_named
from selfhealing.harness.runs.runner import read_experiment
from selfhealing.theory.runner import verify

_EXAMPLES = 10


def check_claim(ref: Ref) -> Iterator[str]:
    yield from verify(ref.name, _EXAMPLES, seed=0).problems


def check_experiment(ref: Ref) -> Iterator[str]:
    if not read_experiment(Path(str(ref.target))).description:
        yield "Give it a `description`, for its report."


def check_kind(ref: Ref) -> Iterator[str]:
    kind = kind_named(ref.name)
    if not isinstance(kind, Kind):
        yield "Its target must be an instance of selfhealing.kinds.Kind."
    elif not issubclass(kind.schema({}), Experiment):
        yield "Its schema must give a subclass of selfhealing.kinds.Experiment."
