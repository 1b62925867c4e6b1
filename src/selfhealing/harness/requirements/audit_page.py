"""An audit's page: the verdict first, then the plots, and the details last."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import pandas as pd

from selfhealing.harness.requirements import audit_gaps, audit_plots
from selfhealing.harness.requirements.result import counted_outcome
from selfhealing.harness.requirements.verdicts.results import RequirementResult
from selfhealing.harness.runs.pages.parts import Section, Table, Tone

_TONES: dict[str, Tone] = {"met": "good", "undecided": "open", "not met": "bad"}
_RULE = (
    "The four-fifths rule asks that each group get a favourable outcome at least four fifths as "
    "often as the group that gets it most. If {} is no favourable outcome, name the other class as "
    "the positive one."
)


class Audited(Protocol):
    """What the page reads of an `Audit`."""

    @property
    def requirements(self) -> Sequence[RequirementResult]: ...
    @property
    def intervals(self) -> pd.DataFrame: ...
    @property
    def thresholds(self) -> pd.DataFrame: ...
    @property
    def calibration(self) -> pd.DataFrame: ...
    @property
    def confidence(self) -> float | None: ...
    @property
    def positive(self) -> str | None: ...

    @property
    def outcome(self) -> str | None: ...
    @property
    def status(self) -> str: ...
    def tables(self) -> list[Table]: ...


def sections_of(audits: Mapping[str, Audited]) -> list[Section]:
    """Lay out one audit, whose name is empty, or an earlier and a later one."""
    last = [*audits.values()][-1]
    intervals = {name: audit.intervals for name, audit in audits.items()}
    outcome = last.positive and counted_outcome(last.positive, last.outcome)
    counted = f"The rates count the outcome {outcome}." if outcome else ""
    sections = [
        Section(name or "Verdict", tables=[summary])
        for name, audit in audits.items()
        if (summary := _summary(audit)).verdicts
    ]
    sections.append(Section("Each group", counted, pictures=[audit_plots.metrics(intervals)]))
    ratios = {name: audit_gaps.selection_ratios(own) for name, own in intervals.items()}
    if all(len(own) > 1 for own in ratios.values()):
        lines = [_of(name, audit_gaps.four_fifths_sentence(own)) for name, own in ratios.items()]
        text = " ".join([*lines, _RULE.format(repr(last.positive))])
        sections.append(Section("Four fifths", text, pictures=[audit_plots.ratios(ratios)]))
    if len(last.thresholds):
        names = audit_plots.largest(last.intervals, audit_plots.MOST_CURVES)
        plots = [audit_plots.thresholds(last.thresholds, names)]
        plots += [audit_plots.calibration(last.calibration, names)] if len(last.calibration) else []
        sections.append(Section("Scores", pictures=plots))
    for name, audit in audits.items():
        sections += _details(name, audit)
    return sections


def _of(name: str, text: str) -> str:
    return f"{name}: {text[0].lower()}{text[1:]}" if name else text


def _summary(audit: Audited) -> Table:
    gap = audit_gaps.worst_gap_sentence(audit.intervals)
    if not audit.requirements:
        return Table([], [], verdicts=[gap] if gap else [])
    verdict = audit_gaps.verdict_sentence(audit.requirements, audit.confidence)
    return Table([], [], verdicts=[*filter(None, (verdict, gap))], tone=_TONES[audit.status])


def _details(name: str, audit: Audited) -> list[Section]:
    groups, *judged = audit.tables()
    groups = replace(groups, wraps=True)
    sections = [Section(_of(name, "Details by group"), "Brackets are 95% intervals.", [groups])]
    for table in judged:
        order = list(_TONES)
        rows = sorted(table.rows, key=lambda row: -order.index(row[-1]))
        tones = {(place, len(row) - 1): _TONES[row[-1]] for place, row in enumerate(rows)}
        shown, plots = (
            replace(table, rows=rows, notes=(), tones=tones),
            audit_plots.constraints(audit.requirements),
        )
        sections.append(Section(_of(name, "Details of the checks"), table.notes[0], [shown], plots))
    return sections
