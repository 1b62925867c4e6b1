"""The pluggy hooks through which every part, built-in or not, is registered."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pluggy

PROJECT = "selfhealing"
hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)


@dataclass(frozen=True)
class Ref:
    """A named plugin that is imported only when it is used."""

    name: str
    target: str | Callable[..., Any]
    """`"module:attribute"`, or the class or a defence's function; for an experiment, its path."""
    summary: str = ""
    needs: tuple[str, ...] = ()
    """Top-level modules that must be installed."""
    install: str = ""
    """The command that installs them."""
    example: Mapping[str, Any] = field(default_factory=dict)
    """Options for `selfhealing check`, if it needs any or its defaults are slow."""
    heavy: bool = False
    """Whether it needs files, downloads or minutes, so that `check` runs it only by name."""


def extra(name: str) -> str:
    """The command that installs one of this package's extras."""
    return f"pip install '{PROJECT}[{name}]'"


class Specifications:
    """The hooks. Each returns or yields a `Ref` for every plugin of its kind."""

    @_hookspec
    def register_attacks(self) -> Iterable[Ref]:
        """Searches for inputs that fool a model: `attack.Attack` or `text.Rewriter`."""
        raise NotImplementedError

    @_hookspec
    def register_causes(self) -> Iterable[Ref]:
        """Faults of a pipeline, which a monitor can name and undo: `cause.Cause`."""
        raise NotImplementedError

    @_hookspec
    def register_claims(self) -> Iterable[Ref]:
        """Theorems for `selfhealing verify` to check: `claim.Claim`."""
        raise NotImplementedError

    @_hookspec
    def register_constraints(self) -> Iterable[Ref]:
        """Requirements that a model is trained to meet: `requirements.Constraint`."""
        raise NotImplementedError

    @_hookspec
    def register_controllers(self) -> Iterable[Ref]:
        """Rules that map a model's states to controls: `control.Controller`."""
        raise NotImplementedError

    @_hookspec
    def register_corrections(self) -> Iterable[Ref]:
        """Repairs of a picture, which feedback applies by its errors: `correction.Correction`."""
        raise NotImplementedError

    @_hookspec
    def register_corruptions(self) -> Iterable[Ref]:
        """Changes to inputs that ignore the model: `threat.Corruption`."""
        raise NotImplementedError

    @_hookspec
    def register_datasets(self) -> Iterable[Ref]:
        """Labelled data: `data.Dataset`, `table.TableSource` or `text.TextSource`."""
        raise NotImplementedError

    @_hookspec
    def register_defences(self) -> Iterable[Ref]:
        """Ways to defend a model, to compare with healing: `defence.Defence`, or a function."""
        raise NotImplementedError

    @_hookspec
    def register_dynamics(self) -> Iterable[Ref]:
        """How users leave and join a service: `retention.Dynamics`."""
        raise NotImplementedError

    @_hookspec
    def register_embeddings(self) -> Iterable[Ref]:
        """Models of where clean states lie: `control.Embedding`."""
        raise NotImplementedError

    @_hookspec
    def register_experiments(self) -> Iterable[Ref]:
        """Experiments to run by name. The target is the path of a TOML file."""
        raise NotImplementedError

    @_hookspec
    def register_faults(self) -> Iterable[Ref]:
        """Damage to a model's weights: `fault.Fault`."""
        raise NotImplementedError

    @_hookspec
    def register_kinds(self) -> Iterable[Ref]:
        """Kinds of experiment, with their keys, work and report: `selfhealing.kinds.Kind`."""
        raise NotImplementedError

    @_hookspec
    def register_methods(self) -> Iterable[Ref]:
        """Methods of healing, of which `heal` chooses one: `method.Method`."""
        raise NotImplementedError

    @_hookspec
    def register_modalities(self) -> Iterable[Ref]:
        """Kinds of input, with how they are scored and attacked: `modality.Modality`."""
        raise NotImplementedError

    @_hookspec
    def register_models(self) -> Iterable[Ref]:
        """Architectures and loaders of trained models: `data.Model` or `text.TextModel`."""
        raise NotImplementedError

    @_hookspec
    def register_policies(self) -> Iterable[Ref]:
        """Ways to choose a service's model over time: `retention.Policy`."""
        raise NotImplementedError

    @_hookspec
    def register_tasks(self) -> Iterable[Ref]:
        """What a model's labels and outputs mean: `task.PredictionTask`."""
        raise NotImplementedError

    @_hookspec
    def register_threats(self) -> Iterable[Ref]:
        """What an attacker may do to an input: `threat.Threat`, or a modality's own type."""
        raise NotImplementedError

    @_hookspec
    def register_trainers(self) -> Iterable[Ref]:
        """Ways to fit a model's weights: `data.Trainer`, of which `text.TextTrainer` is one."""
        raise NotImplementedError


HOOKS = {
    "attack": "register_attacks",
    "cause": "register_causes",
    "claim": "register_claims",
    "constraint": "register_constraints",
    "controller": "register_controllers",
    "correction": "register_corrections",
    "corruption": "register_corruptions",
    "dataset": "register_datasets",
    "defence": "register_defences",
    "dynamics": "register_dynamics",
    "embedding": "register_embeddings",
    "experiment": "register_experiments",
    "fault": "register_faults",
    "kind": "register_kinds",
    "method": "register_methods",
    "modality": "register_modalities",
    "model": "register_models",
    "policy": "register_policies",
    "task": "register_tasks",
    "threat": "register_threats",
    "trainer": "register_trainers",
}
"""Each kind of plugin, with the hook that lists plugins of that kind."""
