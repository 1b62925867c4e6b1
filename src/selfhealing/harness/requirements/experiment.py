"""The keys of a requirements experiment."""

from collections.abc import Mapping
from typing import Annotated, Any, cast

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from selfhealing._internal.registry.constraints import Constraints, listed
from selfhealing._internal.registry.fields import Built
from selfhealing._internal.registry.lookup import build, describe, option_names
from selfhealing.api.data import Dataset, Model, Trainer
from selfhealing.api.errors import InputError
from selfhealing.api.measurement import ConstrainedTrainer
from selfhealing.api.options import Number
from selfhealing.api.threat import Ball, Corruption
from selfhealing.harness.evaluation.settings import Effort
from selfhealing.harness.inputs.shorthands import as_table, data_table, model_table
from selfhealing.harness.requirements.clients import Clients
from selfhealing.harness.requirements.navigation.study import Navigation
from selfhealing.harness.requirements.verdicts.decisions import Guarantee
from selfhealing.harness.runs.kinds import Experiment

_FOR_NAVIGATION = ("kind", "description", "seed", "plugins", "penalties", "confidence")


class Requirements(Experiment, Guarantee):
    data: Annotated[Dataset, Built("dataset"), BeforeValidator(data_table)] | None = None
    """A data set, or a table with groups. Its test part decides what is met."""
    independent: bool = False
    """Your word that no row repeats another, for a table that is too coarse to show it."""
    model: Annotated[Model, Built("model"), BeforeValidator(model_table)] = cast(Any, "mlp")
    """The model to train."""
    requirements: Constraints = ()
    """The constraint plugins that it must meet."""
    trainers: Annotated[
        tuple[Annotated[dict[str, Any], BeforeValidator(as_table)], ...], BeforeValidator(listed)
    ] = Field(default=({"name": "primal-dual"},), min_length=1)
    """Any trainers. Each may have a `title`, and a constrained one its own `requirements`."""
    training: dict[str, Any] = Field(default_factory=dict)
    """Options for every trainer that has them, such as `epochs`."""
    penalties: tuple[Annotated[Number, Field(ge=0)], ...] = (0.0,)
    """Also train with each of these fixed weights. 0 is the unconstrained model."""
    levels: tuple[Number, ...] = ()
    """Also train `primal-dual` with the first requirement at each of these levels."""
    threat: Ball | None = None
    """Attack each model with the default suite."""
    effort: Effort = "standard"
    """How hard the default suite attacks, under `threat`."""
    rho: Number | None = Field(default=None, ge=0.001, lt=1)
    """Also find the share that is right on all but this fraction of random perturbations."""
    train_samples: int | None = Field(default=None, ge=2)
    """Train on a seeded random subset of this size. `samples` is that of the held-out data."""
    labelled: PositiveInt | None = None
    """Hide the labels of all but this many training samples."""
    clients: Clients | None = None
    """Divide the data among simulated clients with unlike classes."""
    planted: tuple[Annotated[Corruption, Built("corruption")], ...] = ()
    """Repeat the experiment with each of these applied to all the data."""
    navigation: Navigation | None = None
    """Learn a safe policy, in place of a classifier."""

    @model_validator(mode="after")
    def _consistent(self) -> "Requirements":
        if self.navigation is not None:
            if given := sorted(self.model_fields_set - {*_FOR_NAVIGATION, "navigation"}):
                raise InputError(f"`{given[0]}` has no meaning beside `navigation`")
            return self
        if self.data is None:
            raise InputError("give `data`, or a `navigation` table")
        if self.rho is not None and self.threat is None:
            raise InputError("rho needs a `threat` to draw perturbations from")
        if self.effort != "standard" and self.threat is None:
            raise InputError("effort needs a `threat` to attack under")
        if self.levels and not self.requirements:
            raise InputError("`levels` needs `requirements`")
        known = {key for _, each in self.lineup().values() for key in describe("trainer", each)}
        for key in self.training.keys() - (known - {"name"}):
            raise InputError(f"training: none of the trainers has the option {key!r}")
        return self

    def lineup(self) -> dict[str, tuple[str, Trainer]]:
        """By title, each trainer with the curve of the trade-off plot that it is on, if any."""
        specs = [("", dict(each)) for each in self.trainers]
        for level in self.levels:
            first = {**describe("constraint", self.requirements[0]), "level": level}
            changed = [first, *self.requirements[1:]]
            spec = {"name": "primal-dual", "title": f"level {level:g}", "requirements": changed}
            specs.append(("levels", spec))
        for weight in self.penalties if self.requirements else ():
            title = f"penalty {weight:g}" if weight else "unconstrained"
            specs.append(("penalties", {"name": "penalty", "title": title, "weight": weight}))
        trainers = {}
        for curve, spec in specs:
            title = str(spec.pop("title", spec.get("name")))
            if title in trainers:
                raise InputError(f"two trainers are called {title!r}: give each a `title`")
            trainers[title] = (curve, self._trainer(spec))
        return trainers

    def _trainer(self, spec: Mapping[str, Any]) -> Trainer:
        """Build a trainer, with those of the experiment's shared options that it takes."""
        accepted = option_names("trainer", spec)
        shared = {"requirements": self.requirements, **self.training}
        shared = {key: value for key, value in shared.items() if key in accepted}
        trainer: Trainer = build("trainer", {**shared, **spec}, Trainer)
        if isinstance(trainer, ConstrainedTrainer):
            if not trainer.requirements:
                raise InputError(f"{spec['name']} needs `requirements`")
        elif self.labelled:
            raise InputError(f"{spec['name']} would see hidden labels: use penalties = [0]")
        return trainer
