"""Runs' tables as CSV, Markdown or LaTeX. Users' text stays text in each."""

import re
from collections.abc import Sequence

import pandas as pd

from selfhealing.harness.report.parts import Table
from selfhealing.harness.runs.folder import StoredRun

MARK = "Written by selfhealing"
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_LATEX = str.maketrans(
    {
        **{each: f"\\{each}" for each in "&%$#_{}"},
        **{each: f"{{{each}}}" for each in "[]*"},  # which after \\ would be its argument
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "×": r"$\times$",
        "≤": r"$\leq$",
        "→": r"$\to$",
        "−": "$-$",
        "λ": r"$\lambda$",
    }
)


def as_csv(runs: Sequence[StoredRun]) -> str:
    """Every single value of each row, unrounded, under names such as `robust.low`."""
    rows = [
        {"run": r.name, "kind": r.results["kind"], **row} for r in runs for row in r.results["rows"]
    ]
    table = pd.json_normalize(rows).dropna(axis=1, how="all")
    table = table.loc[:, ~table.map(lambda cell: isinstance(cell, list)).any()]
    return (
        table.map(_no_formula).rename(columns=_no_formula).to_csv(index=False, lineterminator="\n")
    )


def as_markdown(tables: Sequence[Table]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(map(_markdown, cells)) + " |"

    blocks = [f"<!-- {MARK} -->"]
    for table in tables:
        rule = "|" + " --- |" * len(table.columns)
        blocks += ["\n".join(f"- {_markdown(each)}" for each in table.heading)]
        blocks += ["\n".join([line(table.columns), rule, *map(line, table.rows)])]
        blocks += ["\n".join(f"- {_markdown(note)}" for note in table.notes)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def as_latex(tables: Sequence[Table]) -> str:
    def escaped(text: str) -> str:
        return " ".join(text.split()).translate(_LATEX)

    def line(cells: Sequence[str]) -> str:
        return " & ".join(map(escaped, cells)) + r" \\"

    lines = [f"% {MARK}. Needs \\usepackage{{booktabs}}."]
    for table in tables:
        lines += [f"% {escaped(each)}" for each in table.heading]
        lines += [
            f"\\begin{{tabular}}{{{'l' * len(table.columns)}}}",
            r"\toprule",
            line(table.columns),
        ]
        lines += [r"\midrule", *map(line, table.rows), r"\bottomrule", r"\end{tabular}"]
        lines += [f"% {escaped(note)}" for note in table.notes]
    return "\n".join(lines) + "\n"


def _no_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _markdown(text: str) -> str:
    plain = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;")
    return re.sub(r"([\\`*_|\[\]~$#])", r"\\\1", plain)
