"""The conformance kit: the checks that every plugin, built-in or not, must pass."""

from collections.abc import Callable, Iterator
from inspect import signature
from typing import Any

from pydantic import BaseModel

from selfhealing._internal.registry.lookup import build, installed, plugin_kind
from selfhealing._internal.torch.state import seeded
from selfhealing.api.errors import AttackError, InputError, NotInstalledError, brief
from selfhealing.api.options import NeedsResources
from selfhealing.testing import (
    attacks,
    causes,
    control,
    corrections,
    defences,
    faults,
    learning,
    methods,
    retention,
    statements,
    tasks,
)

__all__ = ["Unchecked", "assert_conforms", "problems"]

_CHECKS: dict[str, Callable[[Any], Iterator[str]]] = {
    "attack": attacks.check_attack,
    "cause": causes.check_cause,
    "claim": statements.check_claim,
    "constraint": learning.check_constraint,
    "controller": control.check_controller,
    "correction": corrections.check_correction,
    "corruption": attacks.check_corruption,
    "dataset": learning.check_dataset,
    "defence": defences.check_defence,
    "dynamics": retention.check_dynamics,
    "embedding": control.check_embedding,
    "experiment": statements.check_experiment,
    "fault": faults.check_fault,
    "kind": statements.check_kind,
    "method": methods.check_method,
    "modality": attacks.check_modality,
    "model": learning.check_model,
    "policy": retention.check_policy,
    "task": tasks.check_task,
    "threat": attacks.check_threat,
    "trainer": learning.check_trainer,
}


class Unchecked(InputError):
    """The checks can't run here, for want of a package or an option."""


def problems(kind: str, plugin: Any, /, **options: Any) -> list[str]:
    """What is wrong with `plugin`, a name or an instance, and how to fix it."""
    kind = plugin_kind(kind)
    try:
        with seeded(0):
            made = _built(kind, plugin, options) if isinstance(plugin, str) else plugin
            _require_resources(made)
            return list(_CHECKS[kind](made))
    except Unchecked:
        raise
    except NotInstalledError as error:
        raise Unchecked(str(error)) from None
    except (InputError, AttackError) as error:
        return [str(error)]
    except Exception as error:  # a plugin can fail in any way
        return [f"It crashed with {brief(error)}. Its kind's protocol is in selfhealing.api."]


def assert_conforms(kind: str, plugin: Any, /, **options: Any) -> None:
    """For a plugin's own tests."""
    if found := problems(kind, plugin, **options):
        raise AssertionError("\n".join(found))


def _require_resources(plugin: Any) -> None:
    """Raise `Unchecked` if a package or a download that the plugin needs is absent."""
    try:
        # A `check` that takes arguments is another protocol's, such as a modality's.
        if isinstance(plugin, NeedsResources) and not signature(plugin.check).parameters:
            plugin.check()
    except InputError as error:
        raise Unchecked(str(error)) from None


def _built(kind: str, name: str, options: dict[str, Any]) -> Any:
    entry = installed().find(kind, name)
    if entry.missing:
        raise Unchecked(f"Not installed: {entry.ref.install}")
    if kind in ("claim", "experiment", "kind"):
        return entry.ref
    options, factory = {**entry.ref.example, **options}, entry.load()
    fields = (
        factory.model_fields if isinstance(factory, type) and issubclass(factory, BaseModel) else {}
    )
    if needed := [
        key for key, field in fields.items() if field.is_required() and key not in options
    ]:
        raise Unchecked(f"It needs {', '.join(needed)}: use --set, or give its Ref an `example`.")
    return build(kind, {"name": name, **options})
