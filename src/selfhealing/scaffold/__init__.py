"""Writing a new plugin package from templates."""

import keyword
import re
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from selfhealing._internal.registry.lookup import installed
from selfhealing.api.errors import InputError
from selfhealing.api.hooks import HOOKS


def write_package(kind: str, name: str, folder: Path | None) -> Path:
    """The folder, which must be new or empty."""
    name = name.strip().lower().replace("_", "-")
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name):
        raise InputError(f"a name is letters, digits and hyphens, such as my-{kind}, not {name!r}")
    if taken := installed().entries[kind].get(name):
        raise InputError(f"the {kind} name {name!r} belongs to {taken.origin}: choose another")
    folder, package = folder or Path(f"selfhealing-{name}"), f"selfhealing_{name.replace('-', '_')}"
    title = name.title().replace("-", "")
    values = {"kind": kind, "name": name, "package": package, "hook": HOOKS[kind]}
    values["cls"] = f"{title}{kind.title()}" if keyword.iskeyword(title) else title
    own = "experiment.toml" if kind == "experiment" else "plugin.py"
    files = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        f"src/{package}/__init__.py": "hooks.py",
        f"src/{package}/{own}": f"kinds/{kind}",
        f"tests/test_{package}.py": "test.py",
    }
    templates = Environment(
        loader=PackageLoader(__name__), undefined=StrictUndefined, keep_trailing_newline=True
    )
    # The class must not hide one that its own file imports.
    if re.search(
        rf"\b{title}\b", templates.get_template(f"kinds/{kind}.jinja").render(values, cls="")
    ):
        values["cls"] = f"My{title}"
    try:
        if folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} isn't empty: choose another name or --out")
        for path, template in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            text = templates.get_template(f"{template}.jinja").render(values)
            (folder / path).write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    return folder
