"""Threats and bounds as users write them.

Images may have their channels first or last. L0, patches, `"blur"` and `"transformed"` go by the
shape, and refuse one that doesn't show the layout, such as (3, 3, 3). Then add `"channels":
"first"` or `"last"` to the threat's table. `"transformed"` rotates, unless its `by` names another
family.

`eps` and both `bounds` may be arrays that broadcast over one sample, by NumPy's rules. One value
per channel of an image has the shape (3, 1, 1). A budget of 0 fixes a value, so a mask times a
number limits the attacker to a region. Under L2 and L1, the change is measured in units of the
budgets: ‖δ / eps‖ ≤ 1.

Images that are already normalised need no rewriting: give `eps=8 / 255 / std` and `bounds=((0 -
mean) / std, (1 - mean) / std)`.

`target` is a class for all samples, or a list with one for each. With one class for all, the
samples of that class are left out of every figure, and the result says how many. A list in which a
target equals its sample's label is refused. `heal` ignores a target, since fitting against all
wrong classes covers it. In an experiment file, `target` goes at the top or in one threat's table.

`heal` fits against a union by drawing one of its threats for each batch. An experiment with several
threats gets a `union` row for each model, beside the row of each threat.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import AfterValidator, BeforeValidator
from torch import Tensor

from selfhealing._internal.registry.corruptions import as_corruption
from selfhealing._internal.registry.lookup import build, installed
from selfhealing._internal.registry.threats import Union, WithTarget, members, threat_settings
from selfhealing.api.errors import InputError, unknown
from selfhealing.api.options import parse
from selfhealing.api.region import clipped
from selfhealing.api.threat import Ball, Bounds, Limits, edges
from selfhealing.harness.core.paths import short_paths

NO_THREAT = "no threat"
_KINDS = ("threat", "corruption")
"""The kinds of plugin that a threat's name is looked up in, in order."""
_UNNAMED = ("target", "bounds", "channels")
"""The settings that a threat's name doesn't list with the others."""
_RESIZING_ERROR = 1e-5
"""How far outside the bounds, as a share of their range, a value is put down to rounding."""


def settings_of(threat: Any) -> dict[str, Any]:
    """Return the threat as results have it. They are empty if there is none."""
    return {} if threat is None else threat_settings(threat)


def aimed(threat: Any, target: Any) -> Any:
    """Give `threat` the `target`, unless that is None or the threat has its own."""
    if target is None or isinstance(threat, WithTarget):
        return threat
    if isinstance(threat, Union):
        return Union(tuple(aimed(member, target) for member in threat.members))
    plain = target.tolist() if hasattr(target, "tolist") else target
    if isinstance(plain, str):
        return WithTarget(threat, plain)
    several = isinstance(plain, list | tuple)
    numbers = plain if several else [plain]
    if not all(type(number) in (int, float) and number % 1 == 0 for number in numbers):
        raise InputError(f"target must be a class, or one for each sample, not {repr(target)[:40]}")
    return WithTarget(threat, tuple(map(int, plain)) if several else int(plain))


def each_threat(change: Callable[[Any], Any], threat: Any) -> Any:
    """Apply `change` to `threat`, or to each of its members. Targets stay."""
    if isinstance(threat, Union):
        return Union(tuple(each_threat(change, member) for member in threat.members))
    if isinstance(threat, WithTarget):
        return WithTarget(change(threat.threat), threat.target)
    return change(threat)


def named_threat(norm: str | None, eps: Any, threat: Any) -> Any:
    """Return the unparsed threat that the arguments of `heal` and `evaluate` name, or None."""
    if eps is not None and threat is not None:
        raise InputError("give either eps or a threat: a list as threat is a union")
    if eps is None and norm is not None:
        raise InputError('norm goes with eps: in a threat, write it as {"norm": ..., "eps": ...}')
    return threat if eps is None else {"norm": norm or "linf", "eps": eps}


def parse_threat(spec: Any) -> Any:
    """Make a threat from a name, a table, a list of those, or an instance."""
    if isinstance(spec, list | tuple):
        listed = tuple(member for item in spec for member in members(parse_threat(item)))
        if not listed:
            raise InputError("a union of threats can't be empty")
        return Union(listed) if len(listed) > 1 else listed[0]
    if not isinstance(spec, str | Mapping):
        return as_corruption(spec)
    table = {"name": spec} if isinstance(spec, str) else dict(spec)
    target = table.pop("target", None)
    if table.keys() == {"union"}:
        return aimed(parse_threat(table["union"]), target)
    if isinstance(table.get("eps"), Mapping):
        table.setdefault("name", "columns")
    if "name" not in table:
        return aimed(parse(Ball, table), target)
    for kind in _KINDS:
        if installed().has(kind, str(table["name"])):
            return aimed(build(kind, table), target)
    known = [name for kind in _KINDS for name in installed().entries[kind]]
    raise unknown("threat", table["name"], known)


def threat_name(settings: Mapping[str, Any]) -> str:
    """Name a threat in a few words, such as "linf 8/255", "blur 1.5" or "l2 0.5 to class 3"."""
    if not settings:
        return NO_THREAT
    words = [_shown(value) for key, value in settings.items() if key not in _UNNAMED]
    if "label" in settings:
        words = [str(settings["label"])]
    elif "union" in settings:
        words = ["union of", " and ".join(map(threat_name, settings["union"]))]
    target = settings.get("target")
    if target is not None:
        words.append("to set targets" if np.ndim(target) else f"to class {target}")
    return " ".join(words)


def _shown(value: Any) -> str:
    """Write a value as it was most likely typed: in 255ths, if they are exact and no decimal is."""
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {_shown(part)}" for key, part in value.items())
    if isinstance(value, list | tuple):
        flat = np.ravel(value).tolist()
        return f"[{', '.join(map(_shown, flat))}]" if len(flat) < 5 else f"≤ {_shown(max(flat))}"
    if not isinstance(value, float):
        return short_paths([str(value)])[0]
    pixels = round(255 * value, 2)
    short_decimal = float(f"{value:.4g}") == value
    in_255ths = abs(pixels / 255 - value) <= 1e-7 * abs(value)
    return f"{pixels:g}/255" if in_255ths and not short_decimal else f"{value:.4g}"


def _check_order(bounds: Bounds) -> Bounds:
    if bounds is None:
        return None
    low, high = map(np.asarray, bounds)
    if (low > high).any() or (low == high).all():
        raise ValueError(f"give (low, high) with low below high, not {str(bounds)[:60]}")
    return bounds


BoundsField = Annotated[
    tuple[Limits, Limits] | None,
    BeforeValidator(lambda spec: None if spec is False or str(spec) == "none" else spec),
    AfterValidator(_check_order),
]
"""`[low, high]`. TOML has no None, so there `"none"` or `false` stands for it."""


def within(inputs: Tensor, bounds: Bounds) -> Tensor:
    """Return `inputs` without their rounding errors. Those outside `bounds` are refused."""
    limits = edges(bounds, inputs)
    if limits is None:
        return inputs
    low, high = (torch.as_tensor(edge).to(inputs).expand(inputs.shape[1:]) for edge in limits)
    least, most = inputs.aminmax(dim=0)
    slack = _RESIZING_ERROR * (high - low)
    outside = (least < low - slack) | (most > high + slack)
    if outside.any():
        at = tuple(outside.nonzero()[0].tolist())
        # The message covers all values that have the same bounds as the first one outside.
        same = (low == low[at]) & (high == high[at])
        where = "" if same.all() else f" at {list(at)}"
        raise InputError(
            f"inputs{where} run from {least[same].min():.3g} to "
            f"{most[same].max():.3g}, outside the bounds {low[at]:g} to {high[at]:g}: "
            "give bounds=(low, high) with eps in the same units, or, if the inputs are "
            "normalised, pass raw ones and move the normalisation into the model"
        )
    if high.min() >= 255 and most.max() <= 1 + _RESIZING_ERROR:
        raise InputError(
            f"the bounds reach {high.max():g}, but inputs only {most.max():.3g}: use bounds=(0, 1)"
        )
    return clipped(inputs, limits)
