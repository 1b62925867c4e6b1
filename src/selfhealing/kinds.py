"""What a plugin that adds a kind of experiment builds on."""

from selfhealing.harness.report.parts import Picture, Section, Table
from selfhealing.harness.runs.folder import Run, StoredRun
from selfhealing.harness.runs.kinds import Experiment, Kind, RowSummary, Score

__all__ = [
    "Experiment",
    "Kind",
    "Picture",
    "RowSummary",
    "Run",
    "Score",
    "Section",
    "StoredRun",
    "Table",
]
