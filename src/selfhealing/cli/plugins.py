"""`selfhealing plugins`."""

import json
from typing import Annotated, Any

import typer
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from selfhealing._internal.registry.lookup import Entry, installed, plugin_kind
from selfhealing.api.errors import InputError
from selfhealing.api.hooks import HOOKS
from selfhealing.cli.display import print_table
from selfhealing.harness.runs.pages.parts import Table


def plugins(
    kind: Annotated[str | None, typer.Argument(help="Show one kind, with options.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with options.")] = False,
) -> None:
    """List the installed plugins."""
    registry = installed()
    kinds = list(HOOKS) if kind is None else [plugin_kind(kind)]
    entries = [entry for each in kinds for _, entry in sorted(registry.entries[each].items())]
    found = [_summary(entry, with_options=as_json or kind is not None) for entry in entries]
    for problem in registry.problems:
        typer.echo(f"warning: {problem}", err=True)
    if as_json:
        typer.echo(json.dumps(found, indent=1))
        return
    rows = []
    for each in found:
        about = [each["summary"], each["problem"]]
        for name, option in each["options"].items():
            default = "(required)" if option["required"] else f"= {json.dumps(option['default'])}"
            about.append(f"  {name} {default}  {option['description']}")
        rows.append([each["name"], each["kind"], each["origin"], "\n".join(filter(None, about))])
    print_table(Table(["name", "kind", "origin", "about"], rows))


def _summary(entry: Entry, with_options: bool) -> dict[str, Any]:
    problem, options = "", {}
    if entry.missing:
        problem = f"Not installed: {entry.ref.install}"
    elif with_options and entry.kind != "experiment":
        try:
            options = options_of(entry.load())
        except InputError as error:
            problem = str(error)
    return {
        "name": entry.ref.name,
        "kind": entry.kind,
        "origin": entry.origin,
        "summary": entry.ref.summary,
        "problem": problem,
        "options": options,
    }


def options_of(plugin: Any) -> dict[str, Any]:
    if not (isinstance(plugin, type) and issubclass(plugin, BaseModel)):
        return {}
    return {
        name: {
            "required": field.is_required(),
            "default": None
            if field.is_required()
            else to_jsonable_python(field.get_default(call_default_factory=True), fallback=repr),
            "description": " ".join((field.description or "").split()),
        }
        for name, field in plugin.model_fields.items()
    }
