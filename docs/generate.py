"""Write the reference from `templates/` and the source: `python -m docs.generate [--check]`.

In a template, `<!-- generated: NAME -->` becomes what the function NAME yields, and a line
`::: PATH [MEMBER ...]` becomes that object's docstring.
"""

import inspect
import json
import re
import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal, get_args, get_origin

import typer
from pydantic import BaseModel

from docs.docstrings import documented, row
from selfhealing._internal.registry.lookup import build, installed
from selfhealing.api.claim import Misprint
from selfhealing.cli.main import app
from selfhealing.cli.plugins import options_of

DOCS = Path(__file__).parent
_HARNESS = "selfhealing.harness"
_TABLES = {
    "Every experiment": "selfhealing.harness.runs.kinds:Experiment",
    "Robustness": f"{_HARNESS}.robustness.experiment:Robustness",
    "A defence": f"{_HARNESS}.robustness.experiment:Defence",
    "Smoothing": "selfhealing.api.heal_settings:Smoothing",
    "Tuning": "selfhealing.api.heal_settings:Tuning",
    "A norm ball": "selfhealing.api.threat:Ball",
    "Faults": f"{_HARNESS}.faults.experiment:Faults",
    "Retention": f"{_HARNESS}.retention.experiment:Retention",
    "Requirements": f"{_HARNESS}.requirements.experiment:Requirements",
    "Clients": f"{_HARNESS}.requirements.clients:Clients",
    "Navigation": f"{_HARNESS}.requirements.navigation.study:Navigation",
}
_FILLED_IN = {"kind", "method", "embedding", "controller"}
"""Keys that get their default before their schema checks them."""


def page(template):
    parts = {each.__name__: each for each in (claims, commands, experiment_keys, plugins)}
    text = template.read_text("utf-8")
    text = re.sub(
        r"^::: (\S+)(.*)", lambda m: _lines(documented(m[1], m[2].split())), text, flags=re.M
    )
    text = re.sub(r"<!-- generated: (\w+) -->", lambda m: _lines(parts[m[1]]()), text)
    source = template.relative_to(DOCS.parent).as_posix()
    note = f"<!-- Written by `python -m docs.generate`. Edit {source} or the docstrings. -->"
    return f"{note}\n\n" + re.sub(r"\n{3,}", "\n\n", text)


def _lines(lines):
    return "\n".join(lines).strip()


def plugins():
    for kind, entries in sorted(installed().entries.items()):
        if kind in ("claim", "kind", "experiment"):
            continue
        yield f"\n## {kind.capitalize()} plugins\n"
        for name, entry in _ours(entries):
            needs = f" It needs `{entry.ref.install}`." if entry.ref.install else ""
            yield f'\n<a id="{kind}-{name}"></a>\n\n### {name}\n\n{entry.ref.summary}.{needs}\n'
            try:
                plugin = resolve_name(entry.ref.target)
            except ModuleNotFoundError:  # the source can be read without importing it
                yield from documented(entry.ref.target.replace(":", "."))
                continue
            yield inspect.cleandoc(plugin.__doc__ or "")
            if issubclass(plugin, BaseModel):
                yield from _options(plugin)


def experiment_keys():
    listed = []
    for title, target in _TABLES.items():
        schema = resolve_name(target)
        yield f"\n## {title}\n\n{inspect.cleandoc(schema.__doc__ or '')}"
        # A key that a table inherits from an earlier one is listed there.
        parents = [parent for parent in listed if parent in schema.__mro__[1:]]
        inherited = {key for parent in parents for key in parent.model_fields}
        yield from _options(schema, inherited - schema.__annotations__.keys())
        listed.append(schema)
    yield "\n## Built-in experiments\n\n| name | runs |\n|---|---|"
    for name, entry in _ours(installed().entries["experiment"]):
        yield row(f"`{name}`", entry.ref.summary)


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"\n## {name}\n\n{command.help}\n"
        if command.params:
            yield "| argument | meaning |\n|---|---|"
        for each in command.params:
            option = each.param_type_name == "option"
            typed = f"{each.opts[0]} {each.metavar or ''}" if option else each.name.upper()
            default = f" The default is `{each.default}`." if each.default else ""
            yield row(f"`{typed.strip()}`", (each.help or "") + default)


def claims():
    for name, entry in _ours(installed().entries["claim"]):
        claim = build("claim", name)
        yield f"\n## {name}\n\n**{claim.source}.** {entry.ref.summary}.\n"
        for check in claim.checks():
            if isinstance(check, Misprint):
                correction = _literal(check.correction)
                yield f"- **False as printed:** {_literal(check.says)}. Correction: {correction}"
            else:
                yield f"- **Checked:** {_literal(check.says)}."
        yield "\n" + inspect.cleandoc(type(claim).__doc__ or "").replace("*", "\\*")


def _ours(entries):
    return [(name, entry) for name, entry in entries.items() if entry.origin == "selfhealing"]


def _options(schema, without=()):
    options = {name: each for name, each in options_of(schema).items() if name not in without}
    if options:
        yield "\n| key | default | meaning |\n|---|---|---|"
    for name, option in options.items():
        default = "" if option["default"] is None else f"`{json.dumps(option['default'])}`"
        required = option["required"] and name not in _FILLED_IN
        meaning, annotation = option["description"], schema.model_fields[name].annotation
        if get_origin(annotation) is Literal:
            meaning += f" One of {', '.join(f'`{each}`' for each in get_args(annotation))}."
        yield row(f"`{name}`", "required" if required else default, meaning)


def _literal(text):
    return text.replace("*", "\\*").replace("_", "\\_")


def main():
    pages = {
        DOCS / template.relative_to(DOCS / "templates"): page(template)
        for template in sorted(DOCS.glob("templates/**/*.md"))
    }
    for path, text in pages.items():
        if "--check" not in sys.argv:
            path.write_text(text, "utf-8")
        elif path.read_text("utf-8") != text:
            sys.exit(f"{path.name} is out of date: run python -m docs.generate")


if __name__ == "__main__":
    main()
