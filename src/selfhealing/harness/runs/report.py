"""The report of one run, or of several side by side."""

import json
from collections.abc import Sequence
from pathlib import Path

from selfhealing.api.errors import InputError, brief
from selfhealing.harness.report.page import write_page
from selfhealing.harness.report.parts import Section, Table
from selfhealing.harness.runs.folder import StoredRun
from selfhealing.harness.runs.kinds import kind_named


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
        notes = [f"{name}: {note}" for name, table in alike for note in table.notes]
        heading = [f"{name}: {line}" for name, table in alike for line in table.heading]
        joined.append(Table(["run", *columns], rows, notes, heading))
    return joined


def write_report(runs: Sequence[StoredRun], path: Path, overwrite: bool = False) -> None:
    experiments = [run.json("experiment.json") for run in runs]
    about = " ".join(dict.fromkeys(each["description"] for each in experiments))
    sections = [Section("Results", about, headline(runs))]
    for kind in dict.fromkeys(run.results["kind"] for run in runs):
        sections += kind_named(kind).sections([run for run in runs if run.results["kind"] == kind])
    for run, experiment in zip(runs, experiments, strict=True):
        settings = {"experiment": experiment, "environment": run.json("environment.json")}
        sections.append(Section(f"Settings of {run.name}", code=json.dumps(settings, indent=2)))
    write_page(path, "selfhealing: " + ", ".join(run.name for run in runs), sections, overwrite)


def _table(run: StoredRun) -> Table:
    try:
        return kind_named(run.results["kind"]).table(run)
    except (KeyError, TypeError) as error:
        raise InputError(f"the results in {run.folder} are damaged: {brief(error)}") from None
