"""Outcomes as a table, as text and as JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, is_dataclass
from math import isfinite
from typing import Any

from selfhealing.harness.runs.pages.parts import Table
from selfhealing.theory.runner import Outcome, StatementResult
from selfhealing.theory.search import Counterexample

LEGEND = (
    "error: the largest seen in an equality. slack: the least room seen under a bound, as a share "
    "of it. refuted: deliberately wrong variants that the same cases caught."
)


def overview(outcomes: Sequence[Outcome]) -> Table:
    rows = []
    for each in outcomes:
        wrong = each.of("wrong")
        caught = f"{sum(not variant.problem for variant in wrong)}/{len(wrong)}"
        numbers = [str(each.examples), *worst(each.error, each.slack), caught]
        rows.append([each.id, each.source, each.status, *numbers])
    columns = ["claim", "source", "status", "examples", "error", "slack", "refuted"]
    return Table(columns, rows, [LEGEND])


def worst(error: float | None, slack: float | None) -> list[str]:
    return [
        "" if error is None else f"{error:.1e}",
        "" if slack is None else f"{round(slack, 3) + 0.0:.1%}",
    ]


def violation(example: Counterexample) -> str:
    seen = example.violated
    wanted = "not" if seen.relation == "=" else "above"
    return f"{seen.what} is {seen.measured:.6g}, {wanted} {seen.predicted:.6g}"


def case_lines(example: Counterexample) -> list[str]:
    case = _plain(example.case, digits=4)
    lines = []
    for name, value in case.items() if isinstance(case, dict) else [("case", case)]:
        records = isinstance(value, list) and value and isinstance(value[0], dict)
        parts = (
            {f"{name}[{at}]": each for at, each in enumerate(value)} if records else {name: value}
        )
        lines += [f"{key} = {json.dumps(each, ensure_ascii=False)}" for key, each in parts.items()]
    return lines


def explanation(outcome: Outcome) -> str:
    """Why a claim doesn't simply hold; empty if it does."""
    lines = [f"  FAILS: {problem}" for problem in outcome.problems]
    for finding, example in outcome.shown:
        lines.append(f"  {'As printed' if finding.correction else 'Checked'}: {finding.says}")
        lines.append(f"    Counter-example: {violation(example)}")
        lines += [f"      {line}" for line in case_lines(example)]
        if finding.correction:
            lines.append(f"    Correction: {finding.correction}")
    return "\n".join([f"{outcome.id} ({outcome.source})", *lines]) if lines else ""


def as_json(outcomes: Sequence[Outcome]) -> str:
    named = ("id", "source", "summary", "status", "examples", "error", "slack", "problems")
    records = [
        {name: getattr(each, name) for name in named}
        | {"statements": [_statement(finding) for finding in each.findings]}
        for each in outcomes
    ]
    return json.dumps(_plain(records), indent=1)


def _statement(finding: StatementResult) -> dict[str, Any]:
    found, example = finding.found, finding.found.counterexample
    record = {"role": finding.role, "says": finding.says, "examples": found.examples}
    record["refuted"] = example is not None
    if finding.role == "check":
        record |= {"error": found.error, "slack": found.slack}
    if finding.role == "printed":
        record["correction"] = finding.correction
    if example and finding.role != "wrong":
        record["counterexample"] = {"case": example.case, **asdict(example.violated)}
    return record


def _plain(value: Any, digits: int | None = None) -> Any:
    """`value` in JSON's types. With `digits`, numbers are rounded for reading."""
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(each, digits) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, digits) for each in value]
    if isinstance(value, float) and isfinite(value):
        short = value if digits is None else float(f"{round(value, 12):.{digits}g}")
        return int(short) if digits and short.is_integer() else short
    return value if value is None or isinstance(value, int | str) else repr(value)
