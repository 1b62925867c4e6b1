"""`train`: fit a model that must satisfy stated requirements."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast

import torch
from pydantic import BaseModel
from torch import nn

from selfhealing.api.data import Trainer
from selfhealing.api.errors import InputError
from selfhealing.api.measurement import ConstrainedTrainer
from selfhealing.api.options import Options, parse
from selfhealing.api.requirements import Constraint, Constraints, Loss, Task
from selfhealing.api.scores import class_scores, placement
from selfhealing.api.state import in_eval_mode, seeded
from selfhealing.api.text import TextTrainer
from selfhealing.api.threat import Ball, Bounds
from selfhealing.harness.batches import check_labels
from selfhealing.harness.checkpoints import checkpoint_file
from selfhealing.harness.classifier import run_checked
from selfhealing.harness.evaluation.settings import Evaluation, test_set
from selfhealing.harness.registry import Spec, build, installed
from selfhealing.harness.requirements.result import Trained, assessed, with_history
from selfhealing.harness.requirements.tasks import task_of, with_unlabelled


def train(
    model: nn.Module,
    data: Any,
    requirements: Sequence[Spec] | None = None,
    *,
    trainer: Spec = "primal-dual",
    held_out: Any = 0.2,
    unlabelled: Any = None,
    loss: Loss | None = None,
    bounds: Bounds | Literal["auto"] = "auto",
    checkpoint: str | Path | None = None,
    seed: int = 0,
    **options: Any,
) -> Trained:
    """Train `model` in place to the least loss that meets `requirements`.

    Args:
        model: A module that returns logits. Its modes and the global random state are kept.
        data: (x, y), (x, y, groups), a Dataset or DataLoader of those, or a data set plugin.
        requirements: Constraint plugins, or functions f(model, x, y) that must be at most 0.
        trainer: `"primal-dual"`, `"resilient"` or `"penalty"`. Any other trainer, such as
            `"pgd-at"`, trains on its own loss, and the requirements are only measured.
        held_out: Data to measure on, or the share to set aside when `data` has no test part.
            With None, all of `data` is trained on.
        unlabelled: More inputs, which requirements bind and the loss ignores.
        loss: From outputs and targets to a loss for each sample, in place of cross-entropy.
        bounds: The range that perturbed inputs stay in. The default is the data set's own or,
            for arrays, (0, 1) if all inputs lie there and otherwise none.
        checkpoint: A file written after each epoch. If it exists, training goes on from it.
        seed: The same seed and first weights give the same result.
        options: The trainer's options, such as `epochs`, `batch_size` and `optimiser`.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    chosen, constraints = _trainer(trainer, requirements, options)
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.inference_mode(False), torch.enable_grad(), seeded(seed):
            task = replace(task_of(data, held_out, model, classify=loss is None), loss=loss)
            task = task if unlabelled is None else with_unlabelled(task, unlabelled, model)
            task = _bounded(_checked(task, model), bounds, [chosen, *constraints])
            with nullcontext() if checkpoint is None else checkpoint_file(checkpoint):
                return fitted(chosen, model, task, constraints)()
    finally:
        for module, mode in modes:
            module.train(mode)


def fitted(
    trainer: Trainer, model: nn.Module, task: Task, constraints: Sequence[Constraint]
) -> Callable[[], Trained]:
    """Train with any trainer. Call what this returns to measure the model.

    It is measured against the trainer's own requirements or, if that takes none, `constraints`.
    """
    if isinstance(trainer, ConstrainedTrainer):
        wanted = [each.requirement(task) for each in trainer.requirements]
        history = trainer.fit(model, task, wanted)
        assess = partial(assessed, model, task, wanted, history.checked, trainer.tolerance)
        return lambda: with_history(assess(), task, history)
    if task.loss is not None or task.train.labelled is not None:
        raise InputError(
            "this trainer has a loss of its own, on labelled samples: "
            "for `loss` or `unlabelled`, use 'primal-dual', 'resilient' or 'penalty'"
        )
    wanted = [each.requirement(task) for each in constraints]
    trainer.train(model, task.splits())
    return partial(assessed, model, task, wanted, task.train)


class _Wanted(Options):
    requirements: Constraints = ()


def _trainer(
    spec: Spec, requirements: Any, options: dict[str, Any]
) -> tuple[Trainer, Sequence[Constraint]]:
    """The trainer with `options`, and the constraints that its model is measured against."""
    wanted = {} if requirements is None else {"requirements": requirements}
    named = {"name": spec} if isinstance(spec, str) else spec
    if isinstance(named, Mapping):
        kind = installed().find("trainer", str(named.get("name"))).load()
    else:
        kind = type(named)
    options = options | (wanted if "requirements" in getattr(kind, "model_fields", ()) else {})
    if isinstance(named, Mapping):
        named = {**named, **options}
    elif isinstance(named, BaseModel):
        named = parse(kind, {**dict(named), **options})
    elif options:
        raise InputError(f"this trainer takes no options, such as {next(iter(options))!r}")
    trainer = build("trainer", named)
    if isinstance(trainer, TextTrainer) and not isinstance(trainer, Trainer):
        raise InputError("this trainer fine-tunes a language model: give it texts")
    if isinstance(trainer := build("trainer", trainer, Trainer), ConstrainedTrainer):
        return cast(Trainer, trainer), trainer.requirements
    return trainer, parse(_Wanted, wanted).requirements


def _checked(task: Task, model: nn.Module) -> Task:
    """Refuse data that doesn't fit the model, before any work."""
    if len(task.train) < 2:
        raise InputError("training needs two or more samples")
    with torch.no_grad(), in_eval_mode(model):
        output = run_checked(model, task.train.samples.take(slice(2))[0].to(placement(model)[0]))
    if task.loss is not None:
        return task
    classes = class_scores(output).shape[1]
    for part in (task.train, task.held_out or task.train):
        check_labels(part.labels, classes)
    return replace(task, classes=task.classes or tuple(map(str, range(classes))))


def _bounded(task: Task, bounds: Bounds | Literal["auto"], plugins: Sequence[object]) -> Task:
    if bounds != "auto":
        task = replace(task, bounds=parse(Evaluation, {"bounds": bounds}).bounds)
        if task.bounds and any(isinstance(each, Ball) for each in plugins):
            inputs = task.train.samples.take()[0]
            test_set((inputs, torch.zeros(len(inputs))), nn.Identity(), task.bounds)
        return task
    if task.bounds is not None or task.columns:
        return task
    inside = all(
        ((x >= -1e-5) & (x <= 1 + 1e-5)).all() for x, _ in task.train.samples.batches(4096)
    )
    return replace(task, bounds=(0.0, 1.0) if inside else None)
