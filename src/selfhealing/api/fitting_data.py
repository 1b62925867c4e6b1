"""The user's data, in the one form that every step of healing takes."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from selfhealing._internal.torch.batches import AnyBatch, joined
from selfhealing.api.data import Listed, Samples
from selfhealing.api.errors import InputError
from selfhealing.api.task import PredictionTask
from selfhealing.api.tasks import Classes, settled
from selfhealing.api.threat import Bounds

BATCH_SIZE = 128
"""The most samples in one pass of the model, unless `batch_size` is given."""
_SLACK = 1.25
"""A stream is thinned only when this much more than is wanted has gathered, which saves copies."""


class FittingData:
    """A stream of batches, which is gathered once if a step needs shuffled passes.

    `stream` starts a pass over the data. `scorer` takes a batch, and returns the function from
    such a batch to the model's scores. `samples` is all of the data, where that is at hand.
    """

    def __init__(
        self,
        stream: Callable[[], Iterator[AnyBatch]],
        scorer: Callable[[Any], Callable[[Any], Tensor]],
        samples: Samples | None = None,
    ) -> None:
        self._stream, self._scorer, self._samples = stream, scorer, samples
        begun = stream()
        first = next(begun)
        self._begun: Iterator[AnyBatch] | None = chain([first], begun)
        self.example, self.example_labels = first
        """The first batch."""
        self.labelled = self.example_labels is not None
        self.size = None if samples is None else len(samples)
        """The number of samples, if that is known without reading them."""
        self.task: PredictionTask = Classes()
        """What the labels mean. `samples.task` also tells several labels from one-hot rows."""
        self.bounds: Bounds = None
        """The range of valid input values."""
        self.bounds_given = False
        """Whether the user gave that range."""
        self.shifted: Samples | None = None
        """Unlabelled inputs from where the model will run."""

    def batches(self) -> Iterator[AnyBatch]:
        """Make one pass over the data, as (inputs, labels or None)."""
        begun, self._begun = self._begun, None
        return begun or self._stream()

    @property
    def samples(self) -> Samples:
        """All of the data. Unlabelled inputs take the model's own answers as labels."""
        if self._samples is None:
            self._samples = self._gathered()
        return self._samples

    def with_samples(self, samples: Samples) -> "FittingData":
        """Return a copy that holds `samples` in place of the data."""
        part = copy.copy(self)
        batch_size = min(BATCH_SIZE, len(self.example))
        part._stream, part._begun = partial(samples.batches, batch_size), None
        part._samples, part.size = samples, len(samples)
        return part

    def for_task(
        self, task: PredictionTask, scorer: Callable[[Any], Callable[[Any], Tensor]]
    ) -> "FittingData":
        """Return a copy whose labels are in the form that `task` takes."""

        def stream() -> Iterator[AnyBatch]:
            for inputs, labels in self.batches():
                yield inputs, None if labels is None else task.labels_from(labels, inputs)

        data = FittingData(stream, scorer)
        data.task, data.size = task, self.size
        data.bounds, data.bounds_given = self.bounds, self.bounds_given
        return data

    def thinned(self, most: int) -> "FittingData":
        """Return a uniform sample of at most `most` tensors. If there are no labels, each is 0."""
        if self._samples is not None:
            return self.with_samples(self._samples.split(most, 0)[0])
        parts: list[_Drawn] = []
        for inputs, labels in self.batches():
            labels = torch.zeros(len(inputs)).long() if labels is None else labels
            parts.append(_Drawn(torch.rand(len(inputs)), inputs.cpu(), labels.cpu()))
            if sum(len(part.keys) for part in parts) > _SLACK * most:
                parts = [_with_smallest_keys(parts, most)]
        kept = _with_smallest_keys(parts, most)
        return self.with_samples(self._as_samples(kept.inputs, kept.labels))

    def with_own_labels(self, batches: Iterator[AnyBatch]) -> "FittingData":
        """Return a copy that is labelled by the model's answers on `batches`, which are its own."""
        scorer = self._scorer(self.example)
        labels = torch.cat([self.task.own_labels(scorer(inputs)).cpu() for inputs, _ in batches])
        return self.with_samples(replace(self.samples, labels=labels))

    def _gathered(self) -> Samples:
        scorer, inputs, labels = self._scorer(self.example), [], []
        for batch, given in self.batches():
            inputs.append(batch.cpu() if isinstance(batch, Tensor) else batch)
            labels.append((self.task.own_labels(scorer(batch)) if given is None else given).cpu())
        samples = self._as_samples(joined(inputs), torch.cat(labels))
        samples.task.check_labels(samples.labels, scorer(self.example[:2]))
        return samples

    def _as_samples(self, inputs: Any, labels: Tensor) -> Samples:
        task, labels = settled(self.task, labels)
        source = inputs if isinstance(inputs, Tensor) else Listed(inputs)
        return Samples(source, labels, torch.arange(len(labels)), task)


class _Drawn(NamedTuple):
    """Samples with a random key each. Those with the smallest keys are a uniform sample."""

    keys: Tensor
    inputs: Tensor
    labels: Tensor


def _with_smallest_keys(parts: list[_Drawn], count: int) -> _Drawn:
    if len({part.inputs.shape[1:] for part in parts}) > 1:
        raise InputError("these inputs differ in shape: resize them, or name an embedding")
    every = _Drawn(*(torch.cat(column) for column in zip(*parts, strict=True)))
    rows = every.keys.argsort()[:count].sort().values
    return _Drawn(*(column[rows] for column in every))
