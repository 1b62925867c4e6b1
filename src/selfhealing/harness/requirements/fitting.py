"""Training with any trainer, and then measuring the model against its requirements."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import BaseModel
from torch import Tensor, nn

from selfhealing._internal.models.probabilities import AsLogits, gives_probabilities
from selfhealing._internal.registry.constraints import constraints_of
from selfhealing._internal.registry.lookup import Spec, build, option_names
from selfhealing.api.data import Trainer
from selfhealing.api.errors import InputError
from selfhealing.api.measurement import ConstrainedTask, ConstrainedTrainer
from selfhealing.api.options import parse
from selfhealing.api.requirements import Constraint, Requirement, Task, reads_only_outputs
from selfhealing.api.scores import placement
from selfhealing.api.text import TextTrainer
from selfhealing.harness.requirements.path import weakest_that_passes
from selfhealing.harness.requirements.result import Trained, assessed, with_history
from selfhealing.harness.requirements.verdicts.decisions import Guarantee
from selfhealing.harness.requirements.verdicts.margins import SamplingMargins


def trainer_of(
    spec: Spec,
    requirements: Any,
    options: Mapping[str, Any],
    defaults: Mapping[str, Any] = {},
    texts: bool = False,
) -> tuple[Any, Sequence[Constraint]]:
    """Build the trainer with `options`, and list the constraints that its model is judged by.

    One that is given by name also gets those of `defaults` that it has and wasn't given.
    """
    named = {"name": spec} if isinstance(spec, str) else spec
    accepted = option_names("trainer", named)
    if requirements not in (None, (), []) and "requirements" in accepted:
        options = {**options, "requirements": requirements}
    _refuse_conflicts(named, options)
    if isinstance(named, Mapping):
        defaults = {key: value for key, value in defaults.items() if key in accepted}
        named = {**defaults, **named, **options}
    elif isinstance(named, BaseModel):
        named = parse(type(named), {**dict(named), **options})
    elif options:
        raise InputError(f"this trainer takes no options, such as {next(iter(options))!r}")
    trainer = build("trainer", named)
    if texts and not isinstance(trainer, TextTrainer):
        raise InputError("a language model needs the trainer 'lora', 'lora-at' or 'freelb'")
    if not texts and isinstance(trainer, TextTrainer):
        raise InputError("this trainer fine-tunes a language model, which this model is not")
    if not texts and isinstance(build("trainer", trainer, Trainer), ConstrainedTrainer):
        return trainer, trainer.requirements
    return trainer, constraints_of(() if requirements is None else requirements)


def _refuse_conflicts(trainer: object, options: Mapping[str, Any]) -> None:
    """Refuse an option that the trainer already states with another value."""
    stated: Mapping[str, Any] = {}
    if isinstance(trainer, Mapping):
        stated = trainer
    elif isinstance(trainer, BaseModel):
        stated = {key: value for key, value in trainer if key in trainer.model_fields_set}
    for key, value in stated.items():
        if key in options and options[key] != value:
            raise InputError(f"`{key}` is given twice: as an argument, and among the trainer's")


def fitted(
    trainer: Trainer,
    model: nn.Module,
    task: Task,
    constraints: Sequence[Constraint],
    guarantee: Guarantee,
    unconstrained: Callable[[], nn.Module] | None = None,
) -> Callable[[], Trained]:
    """Train `model` in place. Call what this returns to measure it.

    It is measured against the trainer's own requirements or, if that takes none, `constraints`.
    Of the held-out rows, training learns only how many there are. With the `unconstrained`
    model too, those rows then choose the weakest correction of it that they pass.
    """
    few = task.train.samples.take(slice(4))[0].to(*placement(model))
    if not (task.classes and gives_probabilities(model, few)):
        return _fitted(trainer, model, task, constraints, guarantee, unconstrained)
    if (loss := task.loss) is not None:  # the user's own, which takes the model's own output
        task = replace(task, loss=lambda logits, labels: loss(_squashed(logits), labels))
    plain = unconstrained and (lambda: AsLogits(unconstrained()))
    measure = _fitted(trainer, AsLogits(model), task, constraints, guarantee, plain)
    return lambda: replace(measure(), model=model)


def requirements_on(
    task: Task, constraints: Sequence[Constraint], guarantee: Guarantee
) -> list[Requirement]:
    """What `constraints` demand. A setting that none of them would act on is refused."""
    wanted = [each.requirement(task) for each in constraints]
    if task.strata and not any(each.strata for each in wanted):
        raise InputError("`within` needs a requirement that compares groups")
    counts = guarantee.confidence and any(each.per_sample for each in wanted)
    if guarantee.exceptions != Guarantee().exceptions and not counts:
        raise InputError("`exceptions` needs a per-sample requirement, and a confidence")
    return wanted


def plain_trainer(trainer: Any, model: nn.Module, task: Task) -> Callable[[], nn.Module] | None:
    """Give a function that trains a copy of `model`, as it is now, without requirements."""
    try:
        copy = deepcopy(model)
    except (TypeError, RuntimeError):  # it holds a lock, say, so there is no plain model
        return None

    def trained() -> nn.Module:
        few = task.train.samples.take(slice(4))[0].to(*placement(copy))
        squashes = task.classes and gives_probabilities(copy, few)
        trainer.train(AsLogits(copy) if squashes else copy, ConstrainedTask(task))
        return copy

    return trained


def _squashed(logits: Tensor) -> Tensor:
    return logits.sigmoid() if logits.numel() == len(logits) else logits.exp()


def _fitted(
    trainer: Trainer,
    model: nn.Module,
    task: Task,
    constraints: Sequence[Constraint],
    guarantee: Guarantee,
    unconstrained: Callable[[], nn.Module] | None = None,
) -> Callable[[], Trained]:
    if isinstance(trainer, ConstrainedTrainer):
        wanted, margins = requirements_on(task, trainer.requirements, guarantee), None
        if guarantee.confidence and task.held_out:
            margins = SamplingMargins(guarantee.confidence, len(task.held_out))
        history = trainer.train(model, ConstrainedTask(task, wanted, margins))
        judging, tolerance = guarantee, trainer.tolerance
        plain = unconstrained() if unconstrained and wanted else None
        on_outputs = all(map(reads_only_outputs, trainer.requirements))
        if plain is not None and margins and history.selected and on_outputs:
            confidence = weakest_that_passes(model, plain, task, wanted, margins, tolerance)
            judging = guarantee.model_copy(update={"confidence": confidence})
        judge = partial(assessed, model, task, wanted, history.checked, judging, tolerance, plain)
        return lambda: with_history(
            replace(judge(), confidence=guarantee.confidence), task, history
        )
    part = task.train
    if task.loss is not None or part.labelled is not None or part.weights is not None:
        raise InputError(
            "this trainer has its own loss on classes: for numbers, weights, `loss` or "
            "`unlabelled`, use 'primal-dual', 'resilient' or 'penalty'"
        )
    wanted = requirements_on(task, constraints, guarantee)
    trainer.train(model, task.splits())
    return partial(assessed, model, task, wanted, part, guarantee)
