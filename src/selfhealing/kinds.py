"""What a plugin that adds a kind of experiment builds on."""

from selfhealing.harness.runs.folder import Run, StoredRun
from selfhealing.harness.runs.kinds import Experiment, Kind, RowSummary, Score
from selfhealing.harness.runs.pages.parts import Picture, Section, Table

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
