"""Reading and measuring the clean data, once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from time import monotonic
from typing import Any

import pandas as pd
import torch
from torch import nn
from torch.nn import functional

from selfhealing._internal.monitoring.clean import Clean
from selfhealing._internal.monitoring.observer import Observer
from selfhealing._internal.monitoring.profile import Profile
from selfhealing._internal.torch.batches import batch_size_for
from selfhealing._internal.torch.precision import without_autocast
from selfhealing.api.closed_loop import ClosedLoop
from selfhealing.api.errors import InputError
from selfhealing.api.heal_settings import HealSettings
from selfhealing.api.scores import placement
from selfhealing.api.tensors import Tensors
from selfhealing.harness.core.guard import frozen
from selfhealing.harness.healing.fitting import ModelFitting
from selfhealing.harness.healing.heal import read_data
from selfhealing.harness.healing.healer import healer_for
from selfhealing.harness.inputs.published import read_to_watch
from selfhealing.harness.monitoring.accuracy import Estimator

_FEWEST_SAMPLES = 100
_MOST_CLASSES = 64
"""The mix of more classes than this is watched by their numbers' remainders."""
_NO_LABELS = "There is no estimate of accuracy, since the clean data had no labels."
_NO_CLASSES = "There is no estimate of accuracy, since that needs one class for each sample."


@dataclass(frozen=True)
class Calibration:
    """All that a monitor knows of the clean data. It holds no sample."""

    clean: Clean
    mix: Profile | None
    """Of a classifier's answers."""
    estimator: Estimator | None
    by_name: bool
    """Whether the model's several inputs came by name, and not by position."""

    @property
    def why_no_estimate(self) -> str | None:
        if self.estimator is not None:
            return None
        return _NO_LABELS if self.clean.observer.classifies else _NO_CLASSES


def read_clean(model: nn.Module, data: Any, settings: HealSettings, seed: int) -> ModelFitting:
    """Keep a bounded, uniform sample of the clean data, with the task that it shows."""
    healer = healer_for(model)
    if healer.name != "tensors":
        raise InputError(f"a monitor watches pictures, signals and tables, not {healer.name}")
    if isinstance(model, ClosedLoop) and model.outer is not None:
        raise InputError("this healed model runs many passes for each answer: monitor its `model`")
    if isinstance(data, str | PathLike):
        data = read_to_watch(model.model if isinstance(model, ClosedLoop) else model, data)
    with frozen(model, seed), without_autocast(placement(model)[0]):
        healer, read = read_data(healer, model, data, settings, started := monotonic())
        healer.check_data(model, read, settings)
        read = read.with_samples(read.samples)
        read.task = read.samples.task  # which only all of the labels together may show
    return ModelFitting(healer, model, read, settings, seed, None, started)


def column_names(data: Any) -> list[str] | None:
    """Return the names of a data frame's columns, if the inputs are one."""
    inputs = data[0] if isinstance(data, tuple | list) and data else data
    return [*map(str, inputs.columns)] if isinstance(inputs, pd.DataFrame) else None


def calibrated(fitting: ModelFitting, columns: Sequence[str] | None) -> Calibration:
    samples, model = fitting.data.samples, fitting.model
    if len(samples) < _FEWEST_SAMPLES:
        raise InputError(
            f"a monitor takes {_FEWEST_SAMPLES} clean samples or more, not {len(samples)}"
        )
    with frozen(model, fitting.seed), without_autocast(placement(model)[0]):
        samples = samples.part(samples.by_size(torch.arange(len(samples))))
        size = fitting.settings.batch_size or batch_size_for(fitting.data.example)
        batches, labels = zip(*fitting.batches(samples, size), strict=True)
        observer = Observer.of(fitting)
        bind = partial(fitting.rollout, observer.sites)
        clean, seen = Clean.measured(observer, bind, batches, columns, for_alarm=True)
        by_name = isinstance(batches[0], Tensors) and batches[0].by_name
        if seen.logits is None:
            return Calibration(clean, None, None, by_name)
        estimator = None
        if fitting.data.labelled:
            every_label = torch.cat([part.cpu() for part in labels if part is not None])
            samples.task.check_labels(every_label, seen.logits)
            estimator = Estimator.of(seen.logits, every_label)
        count = min(_MOST_CLASSES, seen.logits.shape[1])
        answers, one_group = functional.one_hot(seen.classes % count, count), 0 * seen.classes
        at_one_site = torch.zeros(count, dtype=torch.long)
        mix = Profile.of(answers.float(), one_group, at_one_site, at_one_site.bool())
        return Calibration(clean, mix, estimator, by_name)
