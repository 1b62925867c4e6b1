"""The keys of a retention experiment."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, cast

from pydantic import BaseModel, Field, PositiveInt, field_validator, model_validator

from selfhealing._internal.registry.fields import Built
from selfhealing._internal.registry.lookup import describe
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Options
from selfhealing.api.retention import Dynamics, Policy
from selfhealing.api.table import TableSource
from selfhealing.harness.runs.kinds import Experiment

POLICIES = ("erm", "minimax", "dro", "pg", "trpo", "ppo", "optimal-control")


class Published(Options):
    """A paper's figures at the last step."""

    density: Number
    """Of the group that starts with the lowest density."""
    disparity: Number
    loss: Number


class Retention(Experiment):
    data: Annotated[TableSource, Built("dataset")]
    """A table with groups: `table`, `two-blobs`, `adult` or `compas`."""
    dynamics: tuple[Annotated[Dynamics, Built("dynamics")], ...] = Field(
        default=cast(Any, "bernoulli"), min_length=1
    )
    """How users leave and join. A list tries each."""
    policies: tuple[Annotated[Policy, Built("policy")], ...] = Field(
        default=cast(Any, POLICIES), min_length=1
    )
    """The ways of retraining to compare."""
    hidden: tuple[Annotated[int, Field(ge=1, le=4096)], ...] = ()
    """The widths of the classifier's hidden layers. With none it is linear."""
    users: PositiveInt = 1000
    """The most users from each group who take part at once."""
    start: dict[str, Number] = Field(default_factory=dict)
    """First densities by group. Defaults: a log's, or 0.6 for the largest and 0.4 for others."""
    horizon: int = Field(default=20, ge=1, le=10_000)
    """Steps in an episode."""
    steps: PositiveInt = 2000
    """The simulator steps that each policy may learn from, for each seed."""
    seeds: int = Field(default=5, ge=2, le=1000)
    """Independent fits of each policy."""
    episodes: PositiveInt = 200
    """Fresh episodes on which each fit is evaluated."""
    yardstick: bool = True
    """Whether to search for the best fixed classifier too, which may then be recommended."""
    published: dict[str, dict[str, Published]] = Field(default_factory=dict)
    """Figures to show beside ours, by dynamics and policy."""

    @field_validator("dynamics", "policies", mode="before")
    @classmethod
    def _one_or_many(cls, given: Any) -> Any:
        return given if isinstance(given, list | tuple) else [given]

    @model_validator(mode="after")
    def _consistent(self) -> "Retention":
        if self.steps < self.horizon:
            raise InputError(f"steps ({self.steps}) must cover one episode of {self.horizon}")
        labelled("dynamics", self.dynamics)
        labelled("policy", self.policies)
        return self


def labelled(kind: str, plugins: Sequence[Any]) -> dict[str, Any]:
    """Each plugin by its name, followed by what sets it apart.

    For dynamics that is any constant off its default. For policies, which are tuned, it is any
    difference from the first of that name.
    """
    firsts: dict[str, dict[str, Any]] = {}
    found = {}
    for plugin in plugins:
        options = describe(kind, plugin)
        first = firsts.setdefault(options["name"], options)
        apart = {key: value for key, value in options.items() if value != first[key]}
        if kind == "dynamics" and isinstance(plugin, BaseModel):
            apart = plugin.model_dump(mode="json", exclude_defaults=True)
            apart |= {key: value.name for key, value in plugin if isinstance(value, Path)}
        changes = ", ".join(f"{key}={_shown(value)}" for key, value in apart.items())
        label = f"{options['name']} ({changes})" if changes else options["name"]
        if label in found:
            raise InputError(f"the {kind} {label} is listed twice")
        found[label] = plugin
    return found


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return "; ".join(map(_shown, value)) or "none"
    if isinstance(value, dict):
        return " ".join(f"{key} {_shown(each)}" for key, each in value.items())
    return value if isinstance(value, str) else json.dumps(value)
