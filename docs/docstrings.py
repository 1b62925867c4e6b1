"""A module's, class's or function's docstring as Markdown, read from the source."""

from functools import cache
from pathlib import Path

import griffe

_SOURCE = Path(__file__).parents[1] / "src"
_WIDTH = 88


@cache
def _package():
    return griffe.load("selfhealing", search_paths=[_SOURCE], docstring_parser="google")


def documented(path, members=()):
    """Yield the lines for the object at `path`. A class shows these members, or all public ones."""
    found = _package()[path.removeprefix("selfhealing.")]
    if found.is_module:
        yield found.docstring.value
    elif found.is_function:
        yield from _function(found, found.name)
    else:
        yield from _class(found, members)


def _class(found, names):
    own = found.all_members
    if "__init__" in own and found.docstring and "Args:" in found.docstring.value:
        yield from _signature(own["__init__"], found.name)
    yield from _text(found)
    chosen = [own[name] for name in names or own if not name.startswith("_")]
    ours = [each for each in chosen if each.docstring or names]
    if attributes := [each for each in ours if each.is_attribute]:
        yield "\n| attribute | meaning |\n|---|---|"
        for each in attributes:
            yield row(f"`{each.name}`", each.docstring.value if each.docstring else "")
    for each in ours:
        if each.is_function:
            yield f"\n### {found.name}.{each.name}\n"
            yield from _function(each, each.name)


def _function(found, name):
    yield from _signature(found, name)
    yield from _text(found)


def _signature(function, name):
    parts = []
    for each in function.parameters:
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(each.kind.value, "")
        if each.kind.value == "keyword-only" and not any(part[0] == "*" for part in parts):
            parts.append("*")
        if each.name not in ("self", "cls"):
            default = "" if stars or each.default is None else f"={each.default}"
            parts.append(f"{stars}{each.name}{default}")
    parts = [part.replace("'", '"') for part in parts]  # as ruff formats them
    call = f"{name}({', '.join(parts)})"
    if len(call) > _WIDTH:
        call = "".join([f"{name}(\n", *(f"    {part},\n" for part in parts), ")"])
    yield f"```py\n{call}\n```\n"


def _text(found):
    for section in found.docstring.parse("google", warnings=False) if found.docstring else ():
        if section.kind.value == "parameters":
            yield "\n| argument | meaning |\n|---|---|"
            yield from (row(f"`{each.name}`", each.description) for each in section.value)
        elif section.kind.value == "text":
            yield section.value
        elif section.kind.value == "returns":
            yield "\n**Returns.** " + " ".join(each.description for each in section.value)
        else:
            raise ValueError(f"{found.path} has a section of the kind {section.kind.value}")


def row(*cells):
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"
