"""The page that `verify --out` writes."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.ticker import MaxNLocator

from selfhealing.api.claim import Illustrated, Plot
from selfhealing.harness.runs.pages.page import write_page
from selfhealing.harness.runs.pages.parts import Picture, Section, Table
from selfhealing.harness.runs.pages.plots import panels, picture
from selfhealing.theory.runner import Outcome, StatementResult
from selfhealing.theory.summary import case_lines, overview, violation, worst

_ROLES = {"check": "check", "wrong": "wrong variant", "printed": "as printed"}


def write_report(path: Path, outcomes: Sequence[Outcome], examples: int, seed: int) -> None:
    how = f"Up to {examples} cases for each check, from seed {seed}."
    sections = [Section("Claims", how, [overview(outcomes)])]
    sections += [_section(each, seed) for each in outcomes]
    write_page(path, "The papers' claims, checked numerically", sections)


def _section(outcome: Outcome, seed: int) -> Section:
    notes = [f"Fails: {problem}" for problem in outcome.problems]
    notes += [f"Correction: {each.correction}" for each in outcome.of("printed")]
    table = Table(["", "statement", "result"], [_row(each) for each in outcome.findings], notes)
    cases = ["\n".join([f"# {each.says}", *case_lines(case)]) for each, case in outcome.shown]
    runs = outcome.findings and not any(each.found.crash for each in outcome.findings)
    claim = outcome.claim if runs else None
    plots: Iterable[Plot] = claim.plots(seed) if isinstance(claim, Illustrated) else ()
    return Section(
        f"{outcome.id}: {outcome.status}",
        f"{outcome.source}. {outcome.summary}.",
        [table],
        [_draw(plot) for plot in plots],
        "\n\n".join(cases),
    )


def _row(finding: StatementResult) -> list[str]:
    found = finding.found
    if found.crash:
        result = found.crash
    elif found.counterexample:
        result = f"refuted: {violation(found.counterexample)}"
    else:
        sizes = zip(("error", "slack"), worst(found.error, found.slack), strict=True)
        result = ", ".join(
            [f"held on {found.examples} cases", *(f"{k} {v}" for k, v in sizes if v)]
        )
    return [_ROLES[finding.role], finding.says, result]


def _draw(plot: Plot) -> Picture:
    figure, (axes,) = panels()
    figure.set_figwidth(7.5)
    for curve in plot.curves:
        style = "--" if curve.measured is None else "-"
        (line,) = axes.plot(curve.x, curve.predicted, style, label=curve.label)
        if curve.measured is not None:
            axes.plot(curve.x, curve.measured, "o", color=line.get_color(), markersize=4)
    if all(isinstance(x, int) for curve in plot.curves for x in curve.x):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label)
    for name in plot.log:
        axes.set(**{f"{name}scale": "log"})
    figure.legend(loc="outside right upper", frameon=False)
    return picture(figure, f"{plot.caption} Lines are predicted, and dots measured.")
