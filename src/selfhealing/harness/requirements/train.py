"""`train`: fit a model that must satisfy stated requirements."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import torch
from torch import Tensor, nn, optim

from selfhealing._internal.models.scorer import run_checked
from selfhealing._internal.registry.lookup import Spec, name_of
from selfhealing._internal.tables.encoding import find_column
from selfhealing._internal.torch.state import in_eval_mode, seeded
from selfhealing.api.errors import InputError
from selfhealing.api.labels import check_labels, class_labels
from selfhealing.api.measurement import ConstrainedTrainer
from selfhealing.api.options import parse
from selfhealing.api.requirements import (
    Constraint,
    Loss,
    OptimiserTrainer,
    Part,
    Task,
    reads_only_outputs,
    squared_error,
)
from selfhealing.api.scores import class_scores, placement
from selfhealing.api.tensors import Tensors, shapes_of
from selfhealing.api.threat import Ball, Bounds
from selfhealing.harness.evaluation.settings import Evaluation, test_set
from selfhealing.harness.inputs.texts import reads_text
from selfhealing.harness.requirements.fine_tuning import fine_tuned
from selfhealing.harness.requirements.fitting import (
    fitted,
    plain_trainer,
    trainer_of,
)
from selfhealing.harness.requirements.held_out import (
    USUAL_SHARE,
    by_id,
    checked_share,
    copies_in,
    divided,
    merged,
    people_of,
    share_to_decide,
    without_copies,
)
from selfhealing.harness.requirements.independence import (
    FITTED,
    doubted,
    is_trained,
    with_doubts,
)
from selfhealing.harness.requirements.labels_and_groups import (
    as_column,
    check_order,
    class_numbers,
    from_other_frame,
    row_weights,
)
from selfhealing.harness.requirements.result import Trained
from selfhealing.harness.requirements.tasks import (
    SparseRows,
    task_of,
    with_strata,
    with_unlabelled,
)
from selfhealing.harness.requirements.verdicts.decisions import Guarantee
from selfhealing.harness.training.checkpoints import checkpointing


def train(
    model: nn.Module,
    data: Any,
    requirements: Sequence[Spec] | None = None,
    *,
    trainer: Spec = "primal-dual",
    confidence: float | None = 0.95,
    exceptions: float = 0.01,
    held_out: Any = "auto",
    sample_weight: Any = None,
    class_weight: Any = None,
    previous: Any = None,
    ids: Any = None,
    within: Any = None,
    independent: bool = False,
    unlabelled: Any = None,
    loss: Loss | None = None,
    bounds: Bounds | Literal["auto"] = "auto",
    checkpoint: str | Path | None = None,
    tokenizer: Any = None,
    seed: int = 0,
    **options: Any,
) -> Trained:
    """Train `model` in place to the least loss that meets `requirements`.

    An adversarial loss is never met if the suite doesn't trust its own result, or under a loss of
    your own, which the suite can't attack. It is then undecided at best. Requirements don't apply
    to texts. With `checkpoint`, the state is saved after each epoch and every four minutes, and
    other code, data or settings start afresh.

    Args:
        model: A module that returns logits. Its modes and the global random state are kept.
        data: (x, y), (x, y, groups), a Dataset or DataLoader of those, or a data set plugin.
            x may be sparse, y may hold names or amounts, and groups may be several columns.
            For a model of several inputs, x is a tuple or a dict of them.
        requirements: Constraint plugins, or functions f(model, x, y) that must be at most 0.
        trainer: `"primal-dual"`, `"resilient"` or `"penalty"`. Any other trainer, such as
            `"pgd-at"`, trains on its own loss, and the requirements are only measured. A
            language model takes (texts, labels), and `"lora"`, `"lora-at"` or `"freelb"`.
        confidence: With which all that is called met holds on new rows. Training aims inside the
            levels by the sampling error, and the held-out rows decide. With None, it aims at the
            levels as stated, and `met` speaks only of the training data.
        exceptions: The share of new rows that may break a per-sample requirement.
        held_out: Data to decide on, or the share to set aside when `data` has no test part.
            `"auto"` is half, less of a large set, or a fifth if nothing is to be decided. With
            None, all of `data` is trained on. If a share of a table is set aside, and the
            requirements are on predictions, a plain copy of the model is trained too, and those
            rows choose how far to move from it. Data that you give here only decides.
        sample_weight: Each sample's weight in the loss. Requirements count every sample once.
        class_weight: `"balanced"`, or a mapping from class to its weight in the loss.
        previous: The previous model's class for each sample, for `churn`.
        ids: Who each sample is of. One id's samples stay on one side, and count once in the
            verdict. By default, copies of a sample do.
        within: Each sample's value of a column, inside each of which groups are compared.
        independent: Your word that no sample repeats another, and that the model was trained on
            none of them before. It is needed where the samples can't show that.
        unlabelled: More inputs, which requirements bind and the loss ignores.
        loss: From outputs and targets to a loss for each sample, in place of cross-entropy or,
            for amounts, the squared error.
        bounds: The range that perturbed inputs stay in. The default is the data set's own or,
            for arrays, (0, 1) if all inputs lie there and otherwise none.
        checkpoint: A folder in which training saves its state, so that the same call resumes.
        tokenizer: A language model's tokenizer. The default is the one published with it.
        seed: The same seed and first weights give the same result.
        options: The trainer's options, such as `epochs`, `batch_size` and `optimiser`.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    guarantee = parse(Guarantee, {"confidence": confidence, "exceptions": exceptions})
    texts = tokenizer is not None or reads_text(model)
    chosen, constraints = trainer_of(trainer, requirements, options, texts=texts)
    columns = {"sample_weight": sample_weight, "previous": previous, "ids": ids, "within": within}
    if texts:
        unused = {**columns, "requirements": requirements or None, "class_weight": class_weight}
        unused |= {
            "unlabelled": unlabelled,
            "loss": loss,
            "independent": independent or None,
            "bounds": None if bounds == "auto" else 1,
        }
        unused["confidence and exceptions"] = None if guarantee == Guarantee() else 1
        if given := [name for name, each in unused.items() if each is not None]:
            raise InputError(f"these don't apply to texts: {', '.join(given)}")
    x, y, *_ = (*data, None, None) if isinstance(data, tuple | list) else (None, None)
    check_order({"x": x, "y": y, **columns})
    saving = checkpointing(checkpoint, tokenizer, any_start=True)
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.inference_mode(False), torch.enable_grad(), seeded(seed), saving:
            if texts:
                return fine_tuned(chosen, model, tokenizer, data, held_out, seed)
            task = _checked(replace(task_of(data, held_out, model), loss=loss), model)
            _check_several_inputs(task, chosen, constraints)
            task = _with_columns(task, sample_weight, class_weight, previous)
            task = with_strata(task, constraints, within, _columns_of(x))
            decides = bool(guarantee.confidence and constraints)
            merge = decides and isinstance(chosen, ConstrainedTrainer) and unlabelled is None
            undivided = task.held_out is None
            if decides and held_out is not None:
                task = _with_doubts(task, model, ids, independent)
            task = _held_out(task, held_out, ids, decides, merge)
            task = task if unlabelled is None else with_unlabelled(task, unlabelled, model)
            if len(task.train) < 2:
                raise InputError("training needs two or more samples")
            task = _bounded(task, bounds, [chosen, *constraints])
            chooses = decides and undivided and _can_choose(chosen, task)
            plain = plain_trainer(chosen, model, task) if chooses else None
            return fitted(chosen, model, task, constraints, guarantee, plain)()
    finally:
        for module, mode in modes:
            module.train(mode)


def _check_several_inputs(task: Task, trainer: Any, constraints: Sequence[Constraint]) -> None:
    if not isinstance(task.train.samples.source, Tensors):
        return
    if not isinstance(trainer, ConstrainedTrainer):
        raise InputError("a model of several inputs takes 'primal-dual', 'resilient' or 'penalty'")
    for constraint in constraints:
        name = name_of("constraint", constraint)
        if name != "function" and not reads_only_outputs(constraint):
            raise InputError(f"{name} changes the model's input, and this model has several")


def _columns_of(inputs: Any) -> Callable[[str], Any] | None:
    if not isinstance(frame := from_other_frame(inputs), pd.DataFrame):
        return None
    return lambda name: frame[find_column(name, frame.columns)]


def _with_doubts(task: Task, model: nn.Module, ids: Any, independent: bool) -> Task:
    """Data that is given to be held out is taken to be new to the model."""
    undivided = task.held_out is None
    people = people_of(ids, len(task.train)) if ids is not None and undivided else None
    task = with_doubts(task, people, independent)
    seen = undivided and not independent and is_trained(model, task)
    return doubted(task, FITTED) if seen else task


def _can_choose(trainer: Any, task: Task) -> bool:
    """Say whether held-out rows can choose between this model and a plain one, at a small cost.

    Pictures take too long to train on twice, and an optimiser's instance can train only one model.
    """
    if (
        not isinstance(trainer, ConstrainedTrainer)
        or task.held_out is None
        or task.loss not in (None, squared_error)
    ):
        return False
    if isinstance(trainer, OptimiserTrainer) and isinstance(trainer.optimiser, optim.Optimizer):
        return False
    is_table = all(len(shape) <= 1 for shape in shapes_of(task.train.samples.take(slice(1))[0]))
    return is_table and all(map(reads_only_outputs, trainer.requirements))


def _held_out(task: Task, given: Any, ids: Any, decides: bool, merge: bool) -> Task:
    """`task` with the held-out rows that `given` asks for."""
    auto = isinstance(given, str) and given == "auto"
    share = share_to_decide(len(task.train)) if decides else USUAL_SHARE
    if not auto and (given is None or isinstance(given, str | int | float)):
        if (share := checked_share(given or 0)) and task.held_out is not None:
            raise InputError("this data has a test part of its own, so held_out can't be a share")
        task = replace(task, held_out=None)
    if task.held_out is None and share:
        rows = task.train.samples.ids
        people = copies_in(task.train) if ids is None else people_of(ids, len(task.train))
        task = divided(task, share, people)
        return merged(task, by_id(people, rows)) if merge and ids is None else task
    if ids is not None:
        raise InputError("`ids` say how to divide the data: give held_out as a share")
    if task.strata and task.held_out is not None:
        raise InputError("`within` has no values for separate held-out data: give a share")
    return without_copies(task) if decides else task


def _checked(task: Task, model: nn.Module) -> Task:
    """Tell classes from amounts, and refuse data that doesn't fit the model, before any work."""
    with torch.no_grad(), in_eval_mode(model), seeded(0):  # a probe must not move the seed
        output = run_checked(model, task.train.samples.take(slice(2))[0].to(placement(model)[0]))
    targets = task.train.labels
    if not targets.isfinite().all():
        raise InputError("the targets hold NaN or infinity")
    if task.loss is not None:
        whole = targets.ndim == 1 and not targets.is_floating_point() and targets.min() >= 0
        names = tuple(map(str, range(int(targets.max()) + 1))) if whole else ()
        return replace(task, classes=task.classes or names)
    if targets.is_floating_point():
        single = isinstance(output, Tensor) and output.numel() == len(output)
        if (targets % 1 != 0).any() or (single and (targets * (1 - targets) != 0).any()):
            return replace(task, loss=squared_error)
    classes = class_scores(output).shape[1]

    def with_classes(part: Part) -> Part:
        part = replace(
            part, samples=replace(part.samples, labels=class_labels(part.samples.labels))
        )
        check_labels(part.labels, classes)
        return part

    held_out = with_classes(task.held_out) if task.held_out else None
    names = task.classes or tuple(map(str, range(classes)))
    return replace(task, train=with_classes(task.train), held_out=held_out, classes=names)


def _with_columns(task: Task, sample_weight: Any, class_weight: Any, previous: Any) -> Task:
    part = task.train
    if previous is not None:
        cells = as_column(previous, "previous", len(part))
        previous = class_numbers(cells, task.classes, "previous")
    weights = row_weights(sample_weight, class_weight, part.labels, task.classes)
    return replace(task, train=replace(part, weights=weights, previous=previous))


def _bounded(task: Task, bounds: Bounds | Literal["auto"], plugins: Sequence[object]) -> Task:
    if bounds != "auto":
        task = replace(task, bounds=parse(Evaluation, {"bounds": bounds}).bounds)
        if task.bounds and any(isinstance(each, Ball) for each in plugins):
            inputs = task.train.samples.take()[0]
            test_set((inputs, torch.zeros(len(inputs))), nn.Identity(), task.bounds)
        return task
    source = task.train.samples.source
    if task.bounds is not None or task.columns or isinstance(source, SparseRows | Tensors):
        return task
    inside = all(
        ((x >= -1e-5) & (x <= 1 + 1e-5)).all() for x, _ in task.train.samples.batches(4096)
    )
    return replace(task, bounds=(0.0, 1.0) if inside else None)
