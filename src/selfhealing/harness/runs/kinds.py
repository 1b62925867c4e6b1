"""The kinds of experiment, and what the runner needs from each."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import pandas as pd
from pydantic import Field

from selfhealing._internal.registry.lookup import installed
from selfhealing.api.options import Options, UserPath
from selfhealing.harness.runs.folder import Run, StoredRun
from selfhealing.harness.runs.pages.parts import Section, Table

Seed = Annotated[int, Field(ge=0, lt=2**32, strict=True)]


class Experiment(Options):
    """The keys that every experiment file may have."""

    kind: str
    """`robustness`, which it is if left out, `faults`, `retention` or `requirements`."""
    description: str = ""
    """A sentence for the report."""
    seed: Seed = 0
    """The seed of everything that is random."""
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
    threat: tuple[str, Any] = ("", None)
    """Its threat's name and settings. Rows are compared only under the same settings."""
    classes: Sequence[Mapping[str, Any]] = ()
    """Each class's figures, with its name as `class` and its number as `label`."""
    compared: Mapping[str, int] = field(default_factory=dict)
    """The figures that `--against` tests, each with 1 if higher is better and -1 if lower is."""
    absent_classes: Sequence[str] = ()
    """The model's classes that have no test sample."""

    @property
    def title(self) -> str:
        return ", ".join(str(part) for part in (self.name, *self.context) if part)

    def flat(self) -> dict[str, Any]:
        """Its numbers and intervals, under dotted names."""
        return dict(_flat(self.figures))


def _flat(figures: Mapping[str, Any], prefix: str = "") -> Iterable[tuple[str, Any]]:
    for key, value in figures.items():
        if isinstance(value, Mapping) and not {"low", "high"} <= value.keys():
            yield from _flat(value, f"{prefix}{key}.")
        elif isinstance(value, Mapping | int | float):
            yield prefix + key, value


@dataclass(frozen=True)
class Score:
    """One seed's figure for one cell of a paper's table."""

    method: str
    column: str
    seed: int | str
    value: float
    settings: Any = None
    """Scores are averaged only where these are equal."""
    model: str = ""
    """What may tell it from a method of the same name."""
    trusted: bool = True
    share: bool = True
    """A share prints as a percentage, and the highest is best. Of losses the lowest is."""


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
    """Says what one of its rows is, for `--require` and `--against`."""
    outcomes: Callable[[StoredRun], list[pd.DataFrame]] | None = None
    """For paired tests: each row's samples, with `id`, `label` and the figures that it compares."""
    scores: Callable[[StoredRun, str | None], Iterable[Score]] | None = None
    """For a paper's table, of the figure that is named or else of the usual one."""
    extent: Callable[[StoredRun], Mapping[str, int]] = lambda _: {}
    """Counts what a run without `outcomes` was measured on. `--against` allows no fewer of any."""


def kind_named(name: object) -> Kind:
    kind: Kind = installed().find("kind", str(name)).load()
    return kind
