"""The kinds of experiment, and what the runner needs from each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from selfhealing._registry.lookup import installed
from selfhealing.api.options import Options, UserPath
from selfhealing.harness.report.parts import Section, Table
from selfhealing.harness.runs.folder import Run, StoredRun

Seed = Annotated[int, Field(ge=0, lt=2**32, strict=True)]


class Experiment(Options):
    """The keys that every experiment file may have."""

    kind: str
    description: str = ""
    seed: Seed = 0
    samples: int | None = Field(default=None, ge=1, strict=True)
    """The size of a seeded random subset to run on."""
    plugins: tuple[UserPath, ...] = ()
    """Local Python files whose hooks are registered first."""
    minutes: float | None = Field(default=None, gt=0, exclude=True)
    """The CPU time that the file takes as written, which `run` states before it starts."""


@dataclass(frozen=True)
class RowSummary:
    """One row of results.json, in terms that every kind shares."""

    name: str
    """What was measured, such as a defence, a policy or a trainer."""
    figures: Mapping[str, Any]
    """Numbers and intervals by name, which may be nested."""
    context: Sequence[object] = ()
    """What tells it from other rows of that name, such as its threat."""
    baseline: bool = False
    """Whether it is there only for comparison."""
    trusted: bool = True
    harmful: bool = False
    """Whether it is significantly worse than its baseline."""


@dataclass(frozen=True)
class Kind:
    """One kind of experiment."""

    schema: Callable[[Mapping[str, Any]], type[Experiment]]
    """Picks the class that checks an experiment file's keys."""
    run: Callable[[Any, Run], dict[str, Any]]
    """Does the work for a checked experiment. Returns `rows` and the rest of results.json."""
    table: Callable[[StoredRun], Table]
    """The headline table, for the terminal and the page."""
    sections: Callable[[Sequence[StoredRun]], list[Section]]
    """The page's plots and details, for one run or for several side by side."""
    describe: Callable[[Mapping[str, Any]], RowSummary]
    """Says what one of its rows is, for `--require`."""


def kind_named(name: object) -> Kind:
    kind: Kind = installed().find("kind", str(name)).load()
    return kind
