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
    """Whether `file` is Python's, ours or a library's, and so not the user's own."""
    homes = (sysconfig.get_path("stdlib") + os.sep, f"{PACKAGE}{os.sep}", "<frozen ")
    return file.startswith(homes) or not _LIBRARY_FOLDERS.isdisjoint(Path(file).parts)


def file_of(cls: type) -> str | None:
    """The file of the class's module. Built-in modules count as files of Python's library."""
    if cls.__module__ in sys.builtin_module_names:
        return "<frozen builtin>"
    home = sys.modules.get(cls.__module__) or sys.modules.get(cls.__module__.partition(".")[0])
    return getattr(home, "__file__", None)


def file_digest(path: str | Path) -> str | None:
    """A hash of the file's bytes, or None if `path` names no file that can be read."""
    with suppress(OSError, ValueError):
        if len(str(path)) < _LONGEST_PATH and Path(path).is_file():
            found = hashlib.sha256()
            with Path(path).open("rb") as file:
                while block := file.read(2**20):
                    found.update(block)
            return found.hexdigest()
    return None


_installed_digest = cache(file_digest)


def source_digest(file: str | None) -> str | None:
    if file is None or not file.endswith(".py") or file.startswith(str(PACKAGE)):
        return None
    return _installed_digest(file) if is_installed(file) else file_digest(file)


def captured(function: FunctionType) -> dict[str, Any]:
    """A function's default arguments and the variables of its closure."""
    found = {f"default {n}": each for n, each in enumerate(function.__defaults__ or ())}
    found |= {f"default {name}": each for name, each in (function.__kwdefaults__ or {}).items()}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that has no value yet
            found[name] = cell.cell_contents
    return found


def referred_to(function: FunctionType) -> dict[str, Any]:
    """The globals that a function reads, its imports, and what it takes from the user's modules."""
    steps = [step for code in _nested(function.__code__) for step in dis.get_instructions(code)]
    names = sorted({name for code in _nested(function.__code__) for name in code.co_names})
    found = {f"attribute {name}": each for name, each in vars(function).items()}
    for step in steps:
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in function.__globals__:
            found[step.argval] = function.__globals__[step.argval]
        elif step.opname == "IMPORT_NAME":
            package = function.__globals__.get("__package__")
            for name in (step.argval, f".{step.argval}"):
                with suppress(Exception):  # the function meets the same fault, if it gets there
                    found[f"import {name}"] = import_module(name, package)
    modules = [each for each in (found | captured(function)).values() if _is_own_module(each)]
    for module in modules:  # which grows by the submodules that are reached
        for name in (name for name in names if name in vars(module)):
            found[f"{module.__name__}.{name}"] = each = vars(module)[name]
            if _is_own_module(each) and each not in modules:
                modules.append(each)
    return found


def members(cls: type) -> dict[str, Any]:
    """The methods and class attributes that were written in a class's body."""
    return {
        name: each
        for name, each in vars(cls).items()
        if (isinstance(each, FunctionType) or not name.startswith("__"))
        and type(each).__module__ != "_abc"
    }


def _is_own_module(value: Any) -> bool:
    if not isinstance(value, ModuleType):
        return False
    places = [getattr(value, "__file__", None), *getattr(value, "__path__", ())]
    return any(place and not is_installed(place) for place in places)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _nested(each)
