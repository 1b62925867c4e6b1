"""A sweep: the same experiment at every combination of some keys' values."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

from selfhealing.api.errors import InputError
from selfhealing.harness.core.paths import short_paths
from selfhealing.harness.runs.source import assign

MOST_SETTINGS = 1000


def flattened(sweep: Any, prefix: str = "") -> Any:
    """TOML reads an unquoted `a.b = [...]` as nested tables. This gives the dotted keys back."""
    if not isinstance(sweep, Mapping):
        return sweep
    flat: dict[str, Any] = {}
    for key, value in sweep.items():
        nested = isinstance(value, Mapping)
        flat |= flattened(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def settings(
    base: Mapping[str, Any], sweep: Mapping[str, Sequence[Any]]
) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    """Each combination's label, its swept values, and `base` with those values in."""
    if (count := prod(map(len, sweep.values()))) > MOST_SETTINGS:
        raise InputError(f"the sweep has {count} settings, and the limit is {MOST_SETTINGS}")
    for values in product(*sweep.values()):
        changed, swept = copy.deepcopy(dict(base)), dict(zip(sweep, values, strict=True))
        for key, value in swept.items():
            assign(changed, key, copy.deepcopy(value))
        yield setting_label(swept, sweep), swept, changed


def setting_label(swept: Mapping[str, Any], sweep: Mapping[str, Sequence[Any]]) -> str:
    """The name of some swept values. A path keeps what tells it from the key's other values."""
    found = []
    for key, value in swept.items():
        found.append(short_paths([_label(key, v, sweep[key]) for v in (value, *sweep[key])])[0])
    return ", ".join(found)


def _label(key: str, value: Any, others: Sequence[Any]) -> str:
    """A table is known by its name, and by the keys on which those of that name differ."""
    if not isinstance(value, Mapping):
        return value if isinstance(value, str) else f"{key.rpartition('.')[2]} {json.dumps(value)}"
    alike = [
        each
        for each in others
        if isinstance(each, Mapping) and each.get("name") == value.get("name")
    ]
    apart = [
        name for name in value if name == "name" or any(o.get(name) != value[name] for o in alike)
    ]
    return " ".join(str(value[name]) for name in apart)
