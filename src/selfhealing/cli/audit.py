"""`selfhealing audit`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from selfhealing.api.errors import InputError
from selfhealing.cli.display import Overwrite, print_table


def audit(
    file: Annotated[Path, typer.Argument(help="A CSV, Excel or Parquet file of predictions.")],
    prediction: Annotated[
        str, typer.Option(metavar="COLUMN", help="The model's class or number.")
    ] = "prediction",
    label: Annotated[
        str, typer.Option(metavar="COLUMN", help='The true one, or "" if there is none.')
    ] = "label",
    group: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="The groups. Repeat it for their combinations."),
    ] = None,
    require: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=LEVEL",
            help="Exit with 1 unless it is met: demographic-parity=0.05. Options follow commas: "
            "equalised-odds=0.1,pairwise=true.",
        ),
    ] = None,
    scores: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="The positive class's score, for AUC and calibration."),
    ] = None,
    sample_weight: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Each row's weight, as in a survey.")
    ] = None,
    within: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Compare the groups inside each of its values."),
    ] = None,
    positive: Annotated[
        str | None, typer.Option(metavar="CLASS", help="The favourable class.")
    ] = None,
    previous: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The previous model's class, for churn.")
    ] = None,
    before: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN", help="Other predictions, which the page shows beside these."
        ),
    ] = None,
    ids: Annotated[
        str | None, typer.Option("--id", metavar="COLUMN", help="Count each of its values once.")
    ] = None,
    independent: Annotated[
        bool, typer.Option("--independent", help="Your word that no row repeats another.")
    ] = False,
    regression: Annotated[
        bool, typer.Option("--regression", help="Read whole numbers as amounts, not classes.")
    ] = False,
    confidence: Annotated[
        str, typer.Option(metavar="SHARE", help='Of the verdict, or "none" for these rows alone.')
    ] = "0.95",
    empty_groups: Annotated[
        str, typer.Option(metavar="ACTION", help="refuse, drop or keep rows without a group.")
    ] = "refuse",
    missing: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="What an empty cell holds, in place of ?, NA and so on."),
    ] = None,
    decimal: Annotated[
        str | None, typer.Option(metavar="MARK", help="The decimal mark, if it is unclear.")
    ] = None,
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="The Excel sheet.")] = None,
    encoding: Annotated[str, typer.Option(metavar="NAME", help="Of a text file.")] = "utf-8-sig",
    out: Annotated[
        Path | None, typer.Option(metavar="PAGE", help="Also write an HTML page with plots.")
    ] = None,
    overwrite: Overwrite = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Judge a model's predictions by group, and against requirements."""
    requirements = [_requirement(text) for text in require or []]
    if out is not None and out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out must name an .html file, not {out}")
    if (overwrite and out is None) or (empty_groups != "refuse" and not (group or within)):
        raise InputError("--overwrite needs --out, and --empty-groups needs --group")
    if before is not None and (out is None or scores):
        raise InputError("--before needs --out, and takes no --scores, which are of one model")

    from selfhealing.api.options import parse
    from selfhealing.datasets.tables.predictions import PredictionFile
    from selfhealing.harness.requirements.audit import audit as audited

    columns = {"label": label or None, "previous": previous, "ids": ids}
    columns |= {"scores": scores, "sample_weight": sample_weight}
    named = [each["within"] for each in requirements if "within" in each]
    if within and set(named) - set(within):
        raise InputError("--within and a requirement's `within` name different columns")
    reading = {"empty_groups": empty_groups, "decimal": decimal, "sheet": sheet}
    given = {"path": file, "groups": group or (), "encoding": encoding, **columns, **reading}
    given["within"] = within or named
    given |= {"missing": missing} if missing else {}
    how: dict[str, Any] = {"regression": regression or None, "confidence": confidence}
    how |= {"positive": positive, "independent": independent}

    def audit_of(column: str) -> Any:
        found = parse(PredictionFile, given | {"prediction": column}).read()
        return audited(**found, requirements=requirements, **how)

    result, earlier = audit_of(prediction), None if before is None else audit_of(before)
    if as_json:
        typer.echo(json.dumps(result.summary(), indent=1))
    for at, table in enumerate([] if as_json else result.tables()):
        typer.echo("\n" * bool(at), nl=False)
        print_table(table)
    if out is not None:
        result.report(out, f"Audit of {file.name}", overwrite, earlier)
        typer.echo(f"Report: {out}", err=True)
    if not result.met:
        raise typer.Exit(1)


def _requirement(text: str) -> dict[str, Any]:
    """`name`, `name=level`, or either with `,option=value` after it. `|` separates groups."""
    (name, _, level), *options = (part.partition("=") for part in text.split(","))
    found: dict[str, Any] = {"name": name.strip()} | ({"level": level.strip()} if level else {})
    for key, equals, value in options:
        if not equals:
            raise InputError(f"--require takes NAME=LEVEL,OPTION=VALUE, not {text!r}")
        found[key.strip()] = value.split("|") if key.strip() == "groups" else value.strip()
    return found
