"""A monitor's page: its verdict, a timeline, and the alarms and repairs."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.artist import Artist
from matplotlib.figure import Figure

from selfhealing.harness.monitoring.status import Event, Point, Status
from selfhealing.harness.runs.pages.page import write_page
from selfhealing.harness.runs.pages.parts import Section, Table
from selfhealing.harness.runs.pages.plots import legend_below, panels, picture

_BLUE, _RED, _GREEN, _GREY = "#0072b2", "#d55e00", "#009e73", "#555f70"
_CAPTION = (
    "The alarm is raised when the evidence reaches 1. The accuracy is estimated without labels, "
    "from the latest samples, and its band is the interval."
)


def write(
    path: Path,
    status: Status,
    events: Sequence[Event],
    figure: Figure,
    overwrite: bool,
) -> None:
    verdicts = [str(status)]
    if not status.alarm and (count := sum(event.kind == "alarm" for event in events)):
        verdicts.append(f"{count} earlier alarm{'s have' if count > 1 else ' has'} ended.")
    sections = [Section("Now", tables=[Table([], [], verdicts=verdicts)])]
    sections.append(Section("Timeline", pictures=[picture(figure, _CAPTION)]))
    if events:
        rows = [[f"{event.position:,}", event.kind, event.description] for event in events]
        sections.append(Section("Events", tables=[Table(["sample", "event", "what"], rows)]))
    write_page(path, "Monitor", sections, overwrite)


def timeline(points: Sequence[Point], events: Sequence[Event], clean: float | None) -> Figure:
    has_accuracy = any(point.accuracy for point in points)
    figure, axes = panels(1 + has_accuracy, columns=1)
    figure.set_size_inches(9.8, 2.6 * len(axes))
    positions, marks = [point.position for point in points], dict[str, Artist]()
    axes[0].plot(positions, [point.evidence for point in points], color=_BLUE)
    axes[0].axhline(1, color=_RED, linestyle="--", linewidth=1)
    axes[0].set(ylabel="evidence of a shift", ylim=(0, None))
    if has_accuracy:
        value, low, high = (
            [100 * getattr(point.accuracy, part, float("nan")) for point in points]
            for part in ("value", "low", "high")
        )
        axes[1].plot(positions, value, color=_BLUE)
        axes[1].fill_between(positions, low, high, color=_BLUE, alpha=0.2, linewidth=0)
        axes[1].set(ylabel="estimated accuracy, %", ylim=(0, 102))
        if clean is not None:
            marks["clean accuracy"] = axes[1].axhline(100 * clean, color=_GREY, linestyle=":")
    for panel in axes:
        for start, end in _spans(events, "alarm", "end", positions[-1]):
            marks["alarm"] = panel.axvspan(start, end, color=_RED, alpha=0.1, linewidth=0)
        for start, end in _spans(events, "repair", "repair removed", positions[-1]):
            marks["repair in place"] = panel.axvspan(start, end, 0, 0.05, color=_GREEN, linewidth=0)
        for event in (event for event in events if event.kind == "change"):
            marks["another shift"] = panel.axvline(event.position, color=_RED, linewidth=0.6)
        panel.set_xlim(0, max(1, positions[-1]))
    axes[-1].set_xlabel("sample")
    if marks:
        legend_below(figure, marks)
    return figure


def _spans(events: Sequence[Event], first: str, last: str, now: int) -> list[tuple[int, int]]:
    """Return the stretches from an event of the kind `first` to one of the kind `last`."""
    spans, start = [], None
    for event in events:
        if event.kind == first and start is None:
            start = event.position
        elif event.kind == last and start is not None:
            spans.append((start, event.position))
            start = None
    return spans if start is None else [*spans, (start, now)]
