"""A run's advice in words and tables. Runs of earlier versions hold none."""

from collections.abc import Iterator

from selfhealing.harness.kinds.retention.metrics import Row, shown_interval
from selfhealing.harness.report.parts import Section, Table
from selfhealing.harness.runs.folder import StoredRun

_POOR_FIT = 2.0
"""The dispersion above which a log is reported not to follow the fitted form."""


def advice_notes(run: StoredRun) -> Iterator[str]:
    for system, fit in run.results.get("fitted", {}).items():
        constants = (f"{name} {shown_interval(x)}" for name, x in fit["constants"].items())
        yield f"{system} is fitted as {fit['form']}, with {', '.join(constants)}."
        best = max(fit["ranking"], key=lambda each: each["first"])
        yield (
            f"{best['policy']} ranks first under {best['first']:.0%} of {best['loss']['n']} sets "
            "of constants drawn from those intervals."
        )
        if fit["dispersion"] > _POOR_FIT:
            yield (
                f"The log varies {fit['dispersion']:.1f} times as much as {fit['form']} explains. "
                "The intervals are widened for that, but the form may be wrong for these users."
            )
        yield from _extrapolation(run, system, fit)
    if chosen := run.results.get("recommended"):
        yield f"Recommended: {chosen['file']}, from {chosen['policy']} under {chosen['dynamics']}."
        if chosen["stages"] > 1:
            yield "Its model changes over time: pass the current `step` to `predict`."


def _extrapolation(run: StoredRun, system: str, fit: Row) -> Iterator[str]:
    low, high = fit["accuracies"]
    outside = [
        row["policy"]
        for row in run.results["rows"]
        if row["dynamics"] == system
        and not all(low <= each["value"] <= high for each in row["accuracy"].values())
    ]
    if outside:
        yield (
            f"The log shows accuracies from {low:.2f} to {high:.2f} only, so the results of "
            f"{', '.join(outside)} are extrapolated."
        )


def advice_sections(run: StoredRun) -> Iterator[Section]:
    rows, names = run.results["rows"], [group["name"] for group in run.results["groups"]]
    if "accuracy" in rows[0]:
        keys = ("accuracy", "unseen_accuracy")
        cells = [
            [
                row["dynamics"],
                row["policy"],
                *(f"{row[k][n]['value']:.3f}" for k in keys for n in names),
            ]
            for row in rows
        ]
        columns = ["dynamics", "policy", *names, *(f"{name}, unseen" for name in names)]
        text = "The accuracy of the last model on each whole group, absent users included."
        yield Section(f"Accuracy by group in {run.name}", text, [Table(columns, cells)])
    for system, fit in run.results.get("fitted", {}).items():
        constants = [[name, shown_interval(each)] for name, each in fit["constants"].items()]
        ranking = [
            [x["policy"], shown_interval(x["loss"]), f"{x['first']:.0%}", *map(str, x["ranks"])]
            for x in fit["ranking"]
        ]
        text = (
            f"The log is fitted as {fit['form']}, and brackets are 95% bootstrap intervals. Each "
            "policy's models were fitted under the estimated constants, and then deployed "
            f"unchanged under {fit['ranking'][0]['loss']['n']} bootstrap draws of the constants."
        )
        tables = [
            Table(["constant", "estimate"], constants),
            Table(["policy", "loss", "ranks first", "best rank", "worst rank"], ranking),
        ]
        yield Section(f"Constants and ranking under {system} in {run.name}", text, tables)
