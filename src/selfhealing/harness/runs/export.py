"""Runs' tables as CSV, Markdown or LaTeX. Users' text stays text in each."""

import re
from collections.abc import Callable, Sequence
from unicodedata import name

import pandas as pd

from selfhealing.harness.runs.folder import StoredRun
from selfhealing.harness.runs.pages.parts import Table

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
        "–": "--",
        "±": r"$\pm$",
        "≥": r"$\geq$",
        "∞": r"$\infty$",
        "ℓ": r"$\ell$",
        **{
            chr(code): "$\\" + name(chr(code)).split()[-1].lower().replace("lamda", "lambda") + "$"
            for code in range(ord("α"), ord("ω") + 1)
            if chr(code) != "\N{GREEK SMALL LETTER OMICRON}"
        },
    }
)


def every_value(runs: Sequence[StoredRun]) -> pd.DataFrame:
    """Every single value of each row, unrounded, under names such as `robust.low`."""
    rows = [
        {"run": r.name, "kind": r.results["kind"], **row} for r in runs for row in r.results["rows"]
    ]
    table = pd.json_normalize(rows).dropna(axis=1, how="all")
    return table.loc[:, ~table.map(lambda cell: isinstance(cell, list)).any()]


def as_csv(table: pd.DataFrame) -> str:
    return (
        table.map(_no_formula).rename(columns=_no_formula).to_csv(index=False, lineterminator="\n")
    )


def as_markdown(tables: Sequence[Table]) -> str:
    def bullets(lines: Sequence[str]) -> str:
        return "\n".join(f"- {_markdown(each)}" for each in lines)

    verdicts = [_markdown(each) for table in tables for each in table.verdicts]
    blocks = [f"<!-- {MARK} -->", *(f"**{each}**" for each in verdicts[:1]), *verdicts[1:]]
    for table in (each for each in tables if each.columns):
        head, *rows = _cells(table, _markdown, "**{}**")
        lines = ("| " + " | ".join(each) + " |" for each in (head, ["---"] * len(head), *rows))
        blocks += [bullets(table.heading), "\n".join(lines), bullets(table.notes)]
        if table.details:
            blocks += ["<details><summary>Details</summary>", bullets(table.details), "</details>"]
    return "\n\n".join(filter(None, blocks)) + "\n"


def as_latex(tables: Sequence[Table]) -> str:
    lines = [f"% {MARK}. Needs \\usepackage{{booktabs}}."]
    for table in tables:
        lines += [f"% {_latex(each)}" for each in (*table.verdicts, *table.heading)]
        if table.columns:
            head, *rows = (
                " & ".join(each) + r" \\" for each in _cells(table, _latex, r"\textbf{{{}}}")
            )
            layout = "l" + ("r" if table.bold else "l") * (len(table.columns) - 1)
            lines += [f"\\begin{{tabular}}{{{layout}}}", r"\toprule", head, r"\midrule", *rows]
            lines += [r"\bottomrule", r"\end{tabular}"]
        lines += [f"% {_latex(note)}" for note in table.notes]
    return "\n".join(lines) + "\n"


def _cells(table: Table, escaped: Callable[[str], str], bold: str) -> list[list[str]]:
    """The header, and then the rows."""
    return [
        [
            (bold if (row, at) in table.bold else "{}").format(escaped(c))
            for at, c in enumerate(cells)
        ]
        for row, cells in enumerate([table.columns, *table.rows], -1)
    ]


def _latex(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX)


def _no_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _markdown(text: str) -> str:
    plain = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;")
    return re.sub(r"([\\`*_|\[\]~$#])", r"\\\1", plain)
