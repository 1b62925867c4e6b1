"""Importing users' model files, of which several may have the same name."""

import sys
from importlib import import_module, invalidate_caches
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

_earlier: dict[Path, set[str]] = {}
"""The last model's folder, and the modules that were loaded before that model was."""


def imported_from(folder: Path, name: str) -> ModuleType:
    """The module or file `name`. The last model's files are forgotten, its neighbours included.

    The folder stays on the path afterwards, since a model may import more when it runs.
    """
    file = (folder / Path(name).expanduser()).resolve() if name.endswith(".py") else None
    folder = file.parent if file else folder
    _forget_the_last_model()
    _earlier[folder] = set(sys.modules)
    sys.path.insert(0, str(folder))
    sys.path.extend({str(Path.cwd())} - set(sys.path))
    invalidate_caches()
    return import_module(name) if file is None else _executed(file)


def _executed(file: Path) -> ModuleType:
    """Another module that has the file's name keeps that name."""
    name = f"selfhealing_model_{file.stem}" if file.stem in sys.modules else file.stem
    spec = spec_from_file_location(name, file)
    assert spec is not None
    sys.modules[name] = module = module_from_spec(spec)
    try:
        exec(compile(file.read_bytes(), str(file), "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _forget_the_last_model() -> None:
    while _earlier:
        folder, before = _earlier.popitem()
        if str(folder) in sys.path:
            sys.path.remove(str(folder))
        for name in sys.modules.keys() - before:
            if _lies_in(folder, name.partition(".")[0], sys.modules[name]):
                del sys.modules[name]


def _lies_in(folder: Path, package: str, module: ModuleType) -> bool:
    """A library in a virtual environment below the folder doesn't count."""
    spec = getattr(module, "__dict__", {}).get("__spec__")
    if spec is None:
        return False
    if spec.origin is None:  # a folder without __init__.py
        return (folder / package).is_dir()
    place = Path(spec.origin)
    return place.parent == folder or place.is_relative_to(folder / package)
