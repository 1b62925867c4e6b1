"""`selfhealing check`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from selfhealing._internal.progress.display import track
from selfhealing._internal.registry.lookup import Entry, installed
from selfhealing.api.errors import InputError, unknown
from selfhealing.api.options import relative_to
from selfhealing.cli.display import print_table, progress
from selfhealing.harness.runs.pages.parts import Table
from selfhealing.harness.runs.source import overridden


def check(
    name: Annotated[
        str | None, typer.Argument(help="A plugin, a kind, or a .py file. Default: all plugins.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Give it an option.")
    ] = None,
) -> None:
    """Run the conformance checks on plugins. Exits with 1 if any fails."""
    entries, options = _chosen(name), overridden({}, overrides or [])
    named = [entry for entry in entries if entry.ref.name == name]
    if options and not named:
        raise InputError("--set needs the name of one plugin")
    with redirect_stdout(sys.stderr), progress(), relative_to(Path.cwd()):
        rows = [
            [entry.ref.name, entry.kind, *_status(entry, options, bool(named))]
            for entry in track(entries, "Checking plugins")
        ]
    problems = installed().problems
    print_table(Table(["name", "kind", "status", "why"], rows, problems))
    statuses = {row[2] for row in rows}
    if "fails" in statuses or (problems and not named) or (named and statuses == {"skipped"}):
        raise typer.Exit(1)


def _chosen(name: str | None) -> list[Entry]:
    registry = installed()
    if name is not None and name.lower().endswith(".py"):
        registry.add_file(Path(name))
        name = Path(name).name
    entries = [entry for kind in registry.entries.values() for entry in kind.values()]
    if name is None:
        return entries
    if chosen := [each for each in entries if name in (each.ref.name, each.kind, each.origin)]:
        return chosen
    raise unknown("plugin", name, [each.ref.name for each in entries])


def _status(entry: Entry, options: dict[str, Any], named: bool) -> tuple[str, str]:
    from selfhealing.testing import Unchecked, problems

    if entry.ref.heavy and not named:
        return "skipped", "It needs files or downloads: check it by name."
    try:
        found = problems(entry.kind, entry.ref.name, **options)
    except Unchecked as reason:
        return "skipped", str(reason)
    return ("fails" if found else "passes"), "\n".join(found)
