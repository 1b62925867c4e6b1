"""Choosing the method of healing from the arguments of `heal`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from selfhealing._internal.registry.lookup import build, installed, name_of
from selfhealing.api.errors import InputError
from selfhealing.api.method import COMMON_ARGUMENTS, Method


def chosen_method(given: Mapping[str, Any], modality: str) -> Method:
    """Return the method that `given` names, or else the first that its arguments ask for."""
    if "method" in given:
        method: Method = build("method", given["method"], Method)
        if not method.serves(modality):
            raise InputError(f"the method {name_of('method', method)} doesn't apply to {modality}")
        return method
    kinds = _methods_for(modality).values()
    for kind in sorted(kinds, key=lambda kind: kind.chosen_by not in given):
        if kind.chosen_by in given or kind.is_asked_for(given, modality):
            return kind()
    raise InputError(f"no method of healing takes these arguments for {modality}: name one")


def check_takes(method: Method, argument: str, modality: str) -> None:
    """Refuse an argument of `heal` that `method` would ignore, and say which methods take it."""
    if argument in COMMON_ARGUMENTS | method.arguments:
        return
    takers = [
        f"{name} ({kind.how_to_ask})"
        for name, kind in _methods_for(modality).items()
        if argument in kind.arguments
    ]
    if not takers:
        raise InputError(f"{argument} doesn't apply to {modality}")
    raise InputError(
        f"{argument} doesn't apply to the method {name_of('method', method)}. It is for "
        + " or ".join(takers)
    )


def _methods_for(modality: str) -> dict[str, type[Method]]:
    """Return the installed methods that serve `modality`, the built-in ones first."""
    methods = {}
    for name, entry in installed().entries["method"].items():
        with suppress(InputError):  # one that is broken or not installed stops no other
            kind = entry.load()
            if isinstance(kind, type) and issubclass(kind, Method) and kind.serves(modality):
                methods[name] = kind
    return methods
