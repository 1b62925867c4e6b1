"""The report of one run, or of several side by side."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from selfhealing.api.errors import InputError, brief
from selfhealing.harness.core.wording import listed
from selfhealing.harness.runs.compare import comparison_table
from selfhealing.harness.runs.folder import StoredRun
from selfhealing.harness.runs.gate import gate_lines
from selfhealing.harness.runs.kinds import kind_named
from selfhealing.harness.runs.pages.page import write_page
from selfhealing.harness.runs.pages.parts import Section, Table

_MOST_VERDICTS = 8
_HOLDS_SAMPLES = (
    "A run folder holds samples of its data by design, and this page may show some: inputs or "
    "texts, their labels, groups and file names, and hashes of them. Share either only with those "
    "who may see the data."
)


def headline(runs: Sequence[StoredRun]) -> list[Table]:
    """The runs' headline tables. Those with the same columns are joined, led by the run's name."""
    tables = [_table(run) for run in runs]
    if len(runs) == 1:
        return tables
    joined = []
    for columns in dict.fromkeys(tuple(table.columns) for table in tables):
        alike = [
            (run.name, t) for run, t in zip(runs, tables, strict=True) if (*t.columns,) == columns
        ]
        rows = [[name, *row] for name, table in alike for row in table.rows]
        said = {
            part: _named([(name, getattr(table, part)) for name, table in alike])
            for part in ("notes", "heading", "verdicts", "details")
        }
        if len(said["verdicts"]) > _MOST_VERDICTS:  # of each run the first, which may be its gate's
            said["details"] = said["verdicts"] + said["details"]
            said["verdicts"] = _named([(name, table.verdicts[:1]) for name, table in alike])
        joined.append(
            Table(
                ["run", *columns],
                rows,
                said["notes"],
                said["heading"],
                said["verdicts"],
                said["details"],
            )
        )
    return joined


def _named(lines: Sequence[tuple[str, Sequence[str]]]) -> list[str]:
    """Each run's lines, led by its name unless all runs have that line."""
    common = {line for line in lines[0][1] if lines[1:] and all(line in own for _, own in lines)}
    every = (line if line in common else f"{name}: {line}" for name, own in lines for line in own)
    return list(dict.fromkeys(every))


def results_of(runs: Sequence[StoredRun]) -> list[Table]:
    """The headline tables, after the paired test if there are two runs that store samples."""
    tables = headline(runs)
    if len(runs) == 2 and all(kind_named(run.results["kind"]).outcomes for run in runs):
        return [comparison_table(*runs), *tables]
    return tables


def details(runs: Sequence[StoredRun]) -> list[Section]:
    """The plots and further tables of each kind."""
    return [
        section
        for kind in dict.fromkeys(run.results["kind"] for run in runs)
        for section in kind_named(kind).sections([r for r in runs if r.results["kind"] == kind])
    ]


def write_report(
    runs: Sequence[StoredRun], path: Path, overwrite: bool = False, tables: Sequence[Table] = ()
) -> None:
    """`tables` take the place of the usual results."""
    experiments = [run.json("experiment.json") for run in runs]
    about = " ".join(dict.fromkeys(each["description"] for each in experiments))
    sections = [Section("Results", about, tables or results_of(runs)), *details(runs)]
    sections.append(Section("Before you share this", _HOLDS_SAMPLES))
    for run, experiment in zip(runs, experiments, strict=True):
        settings = {"experiment": experiment, "environment": run.json("environment.json")}
        sections.append(Section(f"Settings of {run.name}", code=json.dumps(settings, indent=2)))
    write_page(path, "selfhealing: " + listed([run.name for run in runs]), sections, overwrite)


def _table(run: StoredRun) -> Table:
    try:
        table = kind_named(run.results["kind"]).table(run)
        return replace(table, verdicts=[*gate_lines(run.results), *table.verdicts])
    except (KeyError, TypeError) as error:
        raise InputError(f"the results in {run.folder} are damaged: {brief(error)}") from None
