"""How a model of tensors and its data are read for healing."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from inspect import Parameter, Signature
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset, Subset

from selfhealing._internal.models.probabilities import AsLogits, gives_probabilities
from selfhealing._internal.models.scorer import Scorer, run_checked
from selfhealing._internal.registry.lookup import name_of
from selfhealing._internal.registry.threats import members
from selfhealing._internal.torch.batches import AnyBatch, batch_size_for
from selfhealing.api.closed_loop import ClosedLoop
from selfhealing.api.data import Samples, TaskTrainer
from selfhealing.api.errors import InputError
from selfhealing.api.fitting_data import BATCH_SIZE, FittingData
from selfhealing.api.heal_settings import HealSettings
from selfhealing.api.scores import placement
from selfhealing.api.task import PredictionTask
from selfhealing.api.tasks import Classes, Masks, SeveralOutputs, with_shorthands
from selfhealing.api.tensors import Tensors, as_arguments, parts_of, shapes_of
from selfhealing.api.threat import Bounds, Threat
from selfhealing.harness.healing.apparent_task import task_to_heal
from selfhealing.harness.healing.healer import Healer
from selfhealing.harness.healing.unlabelled import (
    check_answers_in_the_labels,
    check_gives_class_scores,
)
from selfhealing.harness.inputs.batches import any_batches, sample_count
from selfhealing.harness.inputs.published import read_shifted, read_to_fit
from selfhealing.harness.inputs.threats import parse_threat, within

_CHECKED_AT_ONCE = 256
"""Inputs are read from disk to be checked against the bounds, and large ones must fit."""
_GOLDEN_RATIO = 0.6180339887498949
"""Its multiples, modulo 1, spread evenly between 0 and 1."""


@dataclass(frozen=True)
class TensorHealer(Healer):
    bounds: Bounds
    tolerance: float | None
    ignore_index: int | None
    task: PredictionTask | None
    """It is None until the first batch has shown it, unless the modality names it."""

    def threat(self, spec: Any) -> Any:
        return parse_threat(spec)

    def read(self, data: Any, model: nn.Module, settings: HealSettings) -> FittingData:
        given: Any = read_to_fit(model, data) if isinstance(data, str | PathLike) else data
        size = sample_count(given, model)
        is_indexed = isinstance(given, Dataset) and not isinstance(given, IterableDataset)
        if settings.minutes and size and is_indexed:  # any part that there is time for is uniform
            given = Subset(given, torch.randperm(size).tolist())
        stream = partial(any_batches, given, model, settings.batch_size or BATCH_SIZE)
        samples = given if isinstance(given, Samples) else None
        read = FittingData(stream, partial(self.scorer, model), samples)
        read.bounds, read.bounds_given = self.bounds, "bounds" in self.modality.model_fields_set
        if isinstance(read.example, Tensors):
            _check_takes_several_inputs(settings, read.bounds_given)
        for threat in members(settings.threat):
            if isinstance(threat, Threat):  # which refuses what doesn't apply, before any work
                threat.around(read.example, self.bounds)
        if read.bounds_given:
            within(read.example, self.bounds)
        read.size = size
        return read

    def for_task(
        self, model: nn.Module, data: FittingData, settings: HealSettings
    ) -> tuple[Healer, FittingData]:
        named = with_shorthands(settings.task or self.task, self.tolerance, self.ignore_index)
        task = task_to_heal(model, data, named, settings.method.takes_any_model)
        _check_can_fit(task, settings)
        if type(task) is Classes:  # its labels are read once all of them are known
            return self, data
        healer = replace(self, task=task)
        return healer, data.for_task(task, partial(healer.scorer, model))

    def check_data(self, model: nn.Module, data: FittingData, settings: HealSettings) -> None:
        """Refuse to assume that the model's outputs are class scores, where they may not be."""
        # A size that the user fixed is fitted whatever the outputs mean.
        is_judged = settings.trainer or settings.max_drop is not None
        is_judged = is_judged or settings.method.takes_any_model or not settings.embedding.sized
        is_assumed = settings.task is None and type(data.task) in (Classes, Masks)
        if is_judged and is_assumed and not data.labelled:
            check_gives_class_scores(model, data)
        elif is_assumed and settings.method.takes_any_model and type(data.task) is Classes:
            check_answers_in_the_labels(model, data)

    def read_shifted(self, data: Any, model: nn.Module, like: Any, most: int | None) -> Samples:
        if isinstance(data, str | PathLike):
            data = read_shifted(model, data, shapes_of(like)[0])

        def inputs_alone() -> Iterator[AnyBatch]:
            return ((inputs, None) for inputs, _ in any_batches(data, model))

        read = FittingData(inputs_alone, partial(Scorer.probe, model))
        try:
            run_checked(model, read.example[:2])
        except InputError as error:
            shapes = (" and ".join(map(str, shapes_of(batch))) for batch in (read.example, like))
            raise InputError("shifted inputs have shape {}, not {}".format(*shapes)) from error
        return read.thinned(most or sys.maxsize).samples

    def checked_batches(self, model: nn.Module, samples: Samples, size: int) -> Iterator[AnyBatch]:
        return any_batches(samples, model, size)

    def batches(self, model: nn.Module, samples: Samples, size: int) -> list[AnyBatch]:
        return super().batches(model, samples, min(size, batch_size_for(samples.take(slice(1))[0])))

    def check_bounds(self, data: FittingData) -> None:
        if isinstance(data.example, Tensors):  # whose bounds are their own ranges
            return
        for inputs, _ in data.samples.batches(_CHECKED_AT_ONCE):
            within(inputs, data.bounds)

    def arguments(self, model: nn.Module, batch: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
        device, dtype = placement(model)
        return as_arguments(batch.to(device, dtype or batch.dtype, copy=True))

    def scorer(self, model: nn.Module, batch: Any) -> Callable[[Any], Tensor]:
        return (self.task or Classes()).scorer(model, batch)

    def scores_in(self, model: nn.Module, batch: Any, output: Any) -> Tensor:
        return (self.task or Classes()).read(output)

    def trainable(self, healed: ClosedLoop, samples: Samples, batch_size: int | None) -> nn.Module:
        return _with_logits(super().trainable(healed, samples, batch_size), healed.model, samples)

    def teacher(self, model: nn.Module, samples: Samples, batch_size: int | None) -> nn.Module:
        return _with_logits(super().teacher(model, samples, batch_size), model, samples)

    def probe(self, model: nn.Module, input_shape: Sequence[int] | None) -> Any:
        """The input comes from a formula, since a generator may change between releases."""
        if input_shape is None:  # several inputs, whose masks and ids can't be made up
            return None
        shape, (device, dtype) = torch.Size([2, *input_shape]), placement(model)
        steps = torch.arange(shape.numel(), dtype=torch.float64)
        inputs = (steps * _GOLDEN_RATIO % 1).reshape(shape)
        return run_checked(model, inputs.to(dtype or torch.float32).to(device))

    def graph(self, model: nn.Module, example: Any) -> tuple[nn.Module, Mapping[Any, Tensor], int]:
        first = next(any_batches(example, model, 8))[0]
        run_checked(model, first)
        inputs = parts_of(first.to(placement(model)[1] or first.dtype))
        return (
            (_SeveralInputs(model, first) if isinstance(first, Tensors) else _OneInput(model)),
            inputs,
            1,
        )


def _check_takes_several_inputs(settings: HealSettings, bounds_given: bool) -> None:
    if not settings.method.takes_any_model:
        name = name_of("method", settings.method)
        raise InputError(f"the method {name} takes a model of one input: feedback takes several")
    if bounds_given:
        raise InputError("bounds is for a model of one input: each of several has its own range")


def _check_can_fit(task: PredictionTask, settings: HealSettings) -> None:
    """Refuse a method or a trainer that would take the task's scores for class scores."""
    method, trainer = settings.method, settings.trainer
    if method.needs_class_scores and not task.class_scores:
        raise InputError(
            f"{name_of('method', method)} is for classifiers: heal this model by feedback, "
            "which is the default, or against a threat"
        )
    if isinstance(task, SeveralOutputs) and not method.takes_any_model:
        raise InputError(f"the method {name_of('method', method)} takes the task of one output")
    fits_any_task = isinstance(trainer, TaskTrainer) and trainer.fits_any_task
    if trainer is not None and not (task.class_scores or fits_any_task):
        raise InputError(
            f"the trainer {name_of('trainer', trainer)} is for classifiers, not for the task "
            f"{name_of('task', task)}"
        )


def _with_logits(module: nn.Module, model: nn.Module, samples: Samples) -> nn.Module:
    """A loss needs logits, so a model that gives probabilities is shown without its softmax."""
    inputs = samples.take(slice(4))[0].to(*placement(model))
    return AsLogits(module) if _gives_probabilities(model, inputs, samples.task) else module


def _gives_probabilities(model: nn.Module, inputs: Any, task: PredictionTask) -> bool:
    if not isinstance(task, Masks):
        return task.class_scores and gives_probabilities(model, inputs)
    scorer = Scorer.probe(model, inputs)
    scores = scorer(inputs)
    sum_to_one = scores.min() >= 0 and (scores.sum(1) - 1).abs().max() < 1e-3
    return scorer.threshold > 0 or bool(sum_to_one)


class _OneInput(nn.Module):
    """The exporter needs each argument by name."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.healed = model

    def forward(self, inputs: Tensor) -> Any:
        return self.healed(inputs)


class _SeveralInputs(nn.Module):
    """The same for several inputs, whose names aren't known until now."""

    def __init__(self, model: nn.Module, example: Tensors) -> None:
        super().__init__()
        self.healed = model

        def forward(*args: Tensor, **kwargs: Tensor) -> Any:
            return self.healed(*args, **kwargs)

        names = (key if isinstance(key, str) else f"input_{key}" for key in example.parts)
        parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        forward.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        self.forward = forward
