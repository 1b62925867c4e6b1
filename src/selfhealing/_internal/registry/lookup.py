"""Finding plugins by kind and name, and building them from what users type."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from types import FunctionType, ModuleType
from typing import Any

import pluggy
from pydantic import BaseModel

from selfhealing.api.errors import InputError, NotInstalledError, brief, unknown
from selfhealing.api.hooks import HOOKS, PROJECT, Ref, Specifications
from selfhealing.api.options import parse

Spec = str | Mapping[str, Any] | object
"""A plugin's name, a mapping with `name` and options, or an instance."""


@dataclass(frozen=True)
class Entry:
    """A registered plugin."""

    kind: str
    origin: str
    ref: Ref

    @property
    def missing(self) -> bool:
        """Whether it needs a package that isn't installed."""
        return any(find_spec(module) is None for module in self.ref.needs)

    def load(self) -> Any:
        """Import the plugin's class, or refuse if a package that it needs is missing."""
        if self.missing:
            needs = ", ".join(self.ref.needs)
            raise NotInstalledError(f"{self._title} needs {needs}: {self.ref.install}")
        return self.imported()

    def imported(self) -> Any:
        """Import the plugin's class, whether or not the packages that it needs are installed."""
        target = self.ref.target
        try:
            return resolve_name(target) if isinstance(target, str) else target
        except Exception as error:
            cause = brief(error)
            raise InputError(f"{self._title} from {self.origin} is broken: {cause}") from error

    @property
    def _title(self) -> str:
        return f"the {self.kind} {self.ref.name!r}"


def _normalised_name(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def _manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(Specifications)
    return manager


@dataclass
class Registry:
    """The plugins that are installed, and what went wrong with any others."""

    entries: dict[str, dict[str, Entry]] = field(default_factory=lambda: {k: {} for k in HOOKS})
    problems: list[str] = field(default_factory=list)
    sources: dict[str, bytes] = field(default_factory=dict)
    """The code of each local plugin file, by its name."""
    manager: pluggy.PluginManager = field(default_factory=_manager)

    def add(self, plugin: object, origin: str) -> None:
        """Register one module or object, in place of an earlier one of its name.

        Its hooks are called alone, so that a fault in them is put down to it and stops no other.
        """
        name = f"{origin}:{getattr(plugin, '__name__', id(plugin))}"
        if self.manager.has_plugin(name):
            self.manager.unregister(name=name)
        others = self.manager.get_plugins()
        try:
            self.manager.register(plugin, name)
            self.manager.check_pending()
            listed = [
                Entry(kind, origin, ref)
                for kind, hook in HOOKS.items()
                for refs in self.manager.subset_hook_caller(hook, others)()
                for ref in refs
            ]
        except Exception:
            self.manager.unregister(name=name)
            raise
        for entry in listed:
            owner = self.entries[entry.kind].get(entry.ref.name)
            if owner is None or owner.origin == origin:
                self.entries[entry.kind][entry.ref.name] = entry
            else:  # a name stays with its first owner
                self.problems.append(
                    f"{origin}: the {entry.kind} name {entry.ref.name!r} belongs to {owner.origin}"
                )

    def add_file(self, path: Path) -> None:
        """Register the hooks of a local Python file."""
        if path.suffix.lower() != ".py" or not path.is_file():
            raise InputError(f"the plugin file {path} is not a Python file")
        self.add_source(path.name, path.read_bytes(), str(path))

    def add_source(self, name: str, source: bytes, file: str | None = None) -> None:
        """Run the code of a local plugin file as a module, and register its hooks."""
        module = ModuleType(f"{PROJECT}_local_{Path(name).stem}")
        sys.modules[module.__name__], module.__file__ = module, file or name
        try:
            exec(compile(source, module.__file__, "exec"), vars(module))
            self.add(module, name)
        except Exception as error:
            raise InputError(
                f"the plugin file {module.__file__} is broken: {brief(error)}"
            ) from error
        self.sources[name] = source

    def has(self, kind: str, name: str) -> bool:
        return name in self.entries[kind] or _normalised_name(name) in self.entries[kind]

    def find(self, kind: str, name: str) -> Entry:
        named = self.entries[kind]
        entry = named.get(name) or named.get(_normalised_name(name))
        if entry is None:
            raise unknown(kind, name, sorted(named))
        return entry


@cache
def installed() -> Registry:
    """Return the registry of everything in the `selfhealing` entry point group, ours first."""
    registry = Registry()
    points = [
        (point.dist.name if point.dist else point.module, point)
        for point in entry_points(group=PROJECT)
    ]
    for origin, point in sorted(points, key=lambda pair: (pair[0] != PROJECT, pair[0])):
        try:
            registry.add(point.load(), origin)
        except Exception as error:
            registry.problems.append(f"{origin} ({point.value}) is broken: {brief(error)}")
    return registry


def plugin_kind(typed: str) -> str:
    """Return the kind of plugin that the user typed, in the singular or the plural."""
    for kind, hook in HOOKS.items():
        if typed.lower() in (kind, hook.removeprefix("register_")):
            return kind
    raise unknown("kind of plugin", typed, HOOKS)


def build(kind: str, spec: Spec, protocol: type | None = None) -> Any:
    """Return the plugin that `spec` stands for, checked against `protocol`."""
    if isinstance(spec, str):
        spec = {"name": spec}
    plugin = spec
    if isinstance(spec, Mapping):
        options = dict(spec)
        name = options.pop("name", None)
        if not isinstance(name, str):
            raise InputError(f"the {kind} needs a `name`")
        factory = installed().find(kind, name).load()
        if isinstance(factory, type) and issubclass(factory, BaseModel):
            plugin = parse(factory, options, name)
        elif options:
            raise InputError(f"the {kind} {name!r} takes no options")
        elif kind == "defence" and not isinstance(factory, type):
            plugin = factory  # a defence may be a plain function
        else:
            plugin = factory()
    if protocol is not None and (isinstance(plugin, type) or not isinstance(plugin, protocol)):
        raise InputError(
            f"{repr(spec)[:60]} is no {protocol.__name__}: give a name, a mapping with `name`, "
            f"or an instance of {protocol.__module__}.{protocol.__name__}"
        )
    return plugin


def option_names(kind: str, spec: Spec) -> frozenset[str]:
    """Name the options of the plugin that `spec` stands for.

    They are its pydantic fields, so any other class or factory has none.
    """
    if isinstance(spec, Mapping):
        spec = str(spec.get("name"))
    factory = installed().find(kind, spec).load() if isinstance(spec, str) else type(spec)
    if isinstance(factory, type) and issubclass(factory, BaseModel):
        return frozenset(factory.model_fields)
    return frozenset()


def name_of(kind: str, plugin: object) -> str:
    """Return the registered name of the plugin's class or function, or else its import path."""
    cls = plugin if isinstance(plugin, FunctionType) else type(plugin)
    target = f"{cls.__module__}:{cls.__qualname__}"
    entries = installed().entries[kind].items()
    return next((name for name, entry in entries if entry.ref.target in (target, cls)), target)


def describe(kind: str, plugin: object) -> dict[str, Any]:
    """Return the mapping from which `build` makes `plugin` again, if its class is registered."""
    options = plugin.model_dump(mode="json") if isinstance(plugin, BaseModel) else {}
    return {"name": name_of(kind, plugin), **options}
