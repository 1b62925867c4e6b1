"""Where code comes from, and what a function or a class refers to."""

import dis
import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

PACKAGE = Path(__file__).parents[2]
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_LONGEST_PATH = 4096


def is_installed(file: str) -> bool:
    """Return whether `file` is Python's, ours or a library's, and so not the user's own."""
    homes = (sysconfig.get_path("stdlib") + os.sep, f"{PACKAGE}{os.sep}", "<frozen ")
    return file.startswith(homes) or not _LIBRARY_FOLDERS.isdisjoint(Path(file).parts)


def file_of(cls: type) -> str | None:
    """Return the file of the class's module. Built-in modules count as Python's library."""
    if cls.__module__ in sys.builtin_module_names:
        return "<frozen builtin>"
    home = sys.modules.get(cls.__module__) or sys.modules.get(cls.__module__.partition(".")[0])
    return getattr(home, "__file__", None)


def file_digest(path: str | Path) -> str | None:
    """Return a hash of the file's bytes, or None if `path` names no file that can be read."""
    with suppress(OSError, ValueError):
        if len(str(path)) < _LONGEST_PATH and Path(path).is_file():
            hasher = hashlib.sha256()
            with Path(path).open("rb") as file:
                while block := file.read(2**20):
                    hasher.update(block)
            return hasher.hexdigest()
    return None


_installed_digest = cache(file_digest)


def source_digest(file: str | None) -> str | None:
    """Return a hash of a Python source file, or None for any other file and for our own."""
    if file is None or not file.endswith(".py") or file.startswith(str(PACKAGE)):
        return None
    return _installed_digest(file) if is_installed(file) else file_digest(file)


def captured(function: FunctionType) -> dict[str, Any]:
    """Return a function's default arguments and the variables of its closure."""
    values = {
        f"default {position}": value for position, value in enumerate(function.__defaults__ or ())
    }
    values |= {f"default {name}": value for name, value in (function.__kwdefaults__ or {}).items()}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that has no value yet
            values[name] = cell.cell_contents
    return values


def referred_to(function: FunctionType) -> dict[str, Any]:
    """Return a function's globals and imports, and what it takes from the user's modules."""
    instructions = [
        instruction
        for code in _with_nested_code(function.__code__)
        for instruction in dis.get_instructions(code)
    ]
    names = sorted(
        {name for code in _with_nested_code(function.__code__) for name in code.co_names}
    )
    referents = {f"attribute {name}": value for name, value in vars(function).items()}
    for instruction in instructions:
        if (
            instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
            and instruction.argval in function.__globals__
        ):
            referents[instruction.argval] = function.__globals__[instruction.argval]
        elif instruction.opname == "IMPORT_NAME":
            package = function.__globals__.get("__package__")
            for name in (instruction.argval, f".{instruction.argval}"):
                with suppress(Exception):  # the function meets the same fault, if it gets there
                    referents[f"import {name}"] = import_module(name, package)
    modules = [
        value for value in (referents | captured(function)).values() if _is_users_module(value)
    ]
    for module in modules:  # which grows by the submodules that are reached
        for name in (name for name in names if name in vars(module)):
            value = vars(module)[name]
            referents[f"{module.__name__}.{name}"] = value
            if _is_users_module(value) and value not in modules:
                modules.append(value)
    return referents


def members(cls: type) -> dict[str, Any]:
    """Return the methods and class attributes that were written in a class's body."""
    return {
        name: member
        for name, member in vars(cls).items()
        if (isinstance(member, FunctionType) or not name.startswith("__"))
        and type(member).__module__ != "_abc"
    }


def _is_users_module(value: Any) -> bool:
    if not isinstance(value, ModuleType):
        return False
    places = [getattr(value, "__file__", None), *getattr(value, "__path__", ())]
    return any(place and not is_installed(place) for place in places)


def _with_nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested_code(constant)
