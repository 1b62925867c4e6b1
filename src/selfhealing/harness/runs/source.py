"""Finding and reading an experiment's TOML, and applying `--set`. Imports no torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli

from selfhealing._internal.registry.lookup import installed
from selfhealing.api.errors import InputError

MOST_BYTES = 2**20


def locate(experiment: str) -> Path:
    """The file of an experiment, given its path or a built-in one's name."""
    path = Path(experiment).expanduser()
    if path.is_file():
        return path
    if path.suffix.lower() == ".toml" or len(path.parts) > 1:
        raise InputError(f"there is no experiment file {path}")
    return Path(str(installed().find("experiment", experiment).ref.target))


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"{path} is over 1 MiB, the limit for an experiment file")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, which TOML must be") from None


def read_settings(path: Path, overrides: Sequence[str] = (), full: bool = False) -> dict[str, Any]:
    """The file's tables, with each `KEY=VALUE` of `overrides` applied.

    With `full`, each key of the file's `[full]` table first replaces the value of that key.
    """
    try:
        settings = tomli.loads(read_text(path))
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    full_size = settings.pop("full", {})
    if not isinstance(full_size, dict) or (full and not full_size):
        raise InputError(f"{path.name} has no [full] table, which holds the keys of the full size")
    if full:
        settings.pop("minutes", None)
        for key, value in full_size.items():
            assign(settings, key, value)
    return overridden(settings, overrides)


def overridden(settings: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set takes KEY=VALUE, not {override!r}")
        assign(settings, key.strip(), toml_value(text.strip()))
    return settings


def toml_value(text: str) -> Any:
    """A TOML value, or else the text itself, so that names need no quotes."""
    try:
        return tomli.loads(f"value = {text}")["value"]
    except tomli.TOMLDecodeError:
        return text


def assign(settings: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key, such as `threats.0.eps`."""
    _assign(settings, key.split("."), value, key)


def _assign(holder: Any, path: list[str], value: Any, key: str) -> None:
    step: str | int = path[0]
    if isinstance(holder, list):
        if not path[0].isdecimal() or int(path[0]) >= len(holder):
            raise InputError(
                f"cannot set {key}: {path[0]!r} is no position in the list, 0 to {len(holder) - 1}"
            )
        step = int(path[0])
    elif not isinstance(holder, dict):
        raise InputError(f"cannot set {key}: {holder!r} has no keys")
    if len(path) == 1:
        holder[step] = value
        return
    if isinstance(holder, dict):
        holder.setdefault(step, {})
    if isinstance(holder[step], str):  # a plugin given by name alone is getting its first option
        holder[step] = {"name": holder[step]}
    _assign(holder[step], path[1:], value, key)
