"""The user's data, in the one form that every step of healing takes."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from selfhealing._internal.torch.batches import AnyBatch, joined
from selfhealing._internal.torch.state import seeded
from selfhealing.api.data import Listed, Samples
from selfhealing.api.errors import InputError
from selfhealing.api.ragged import Ragged, gathered
from selfhealing.api.task import PredictionTask
from selfhealing.api.tasks import Classes, settled
from selfhealing.api.tensors import AnyTensors

BATCH_SIZE = 128
"""The most samples in one pass of the model, unless `batch_size` is given."""
_SLACK = 1.25
"""A stream is thinned only when this much more than is wanted has gathered, which saves copies."""
_LARGE = 2**15
"""Pictures of this many values take enough memory to be worth keeping as bytes."""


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
        self._gather: Callable[[], Samples] | None = None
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
        self.bounds: Any = None
        """The range of valid input values or, of several inputs, each one's by its key."""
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
            with seeded(0):  # so that it makes no difference which step asks first
                self._samples = (self._gather or self._gathered)()
        return self._samples

    def drop_labels(self) -> None:
        """Go on as if the data had no labels."""
        stream = self._stream
        self._stream = lambda: ((inputs, None) for inputs, _ in stream())
        self._begun = self._samples = self.example_labels = None
        self.labelled = False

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

    def thinned(self, most: int, must_stop: Callable[[], bool] = lambda: False) -> "FittingData":
        """Return a uniform sample of at most `most` tensors, which may differ in size.

        It is drawn when it is first needed, from the batches that come before `must_stop`. If there
        are no labels, each is 0.
        """
        if self._samples is not None:
            return self.with_samples(self._samples.split(most, 0)[0])
        if self._gather is not None:  # which has thinned it once already
            return self.with_samples(self.samples.split(most, 0)[0])
        part = copy.copy(self)
        part._gather = partial(self._drawn, most, must_stop)
        part._stream = lambda: part.samples.batches(min(BATCH_SIZE, len(self.example)))
        part._begun, part.size = None, self.size and min(most, self.size)
        return part

    def count(self) -> int:
        """Return the number of samples. A stream is read for that."""
        return self.size or len(self.samples)

    def preview(self) -> Samples:
        """Return as many samples as there are, but only the first batch's, so that none is read."""
        if self._samples is not None or not isinstance(self.example, AnyTensors):
            return self.samples
        rows = torch.arange(self.count()) % len(self.example)
        labels = torch.zeros(len(self.example)) if not self.labelled else self.example_labels
        assert labels is not None
        return Samples(self.example, labels, rows, self.task)

    def _drawn(self, most: int, must_stop: Callable[[], bool]) -> Samples:
        parts: list[_Drawn] = []
        count = 0
        for inputs, labels in self.batches():
            labels = torch.zeros(len(inputs)).long() if labels is None else labels
            keys = torch.rand(len(inputs), dtype=torch.float64)
            parts.append(_Drawn(keys, _compact(inputs.cpu()), labels.cpu()))
            if (count := count + len(inputs)) > _SLACK * most:
                parts, count = _with_smallest_keys(parts, most), most
            if must_stop():
                break
        _, kept_inputs, kept_labels = zip(*_with_smallest_keys(parts, most), strict=True)
        del parts
        if len({inputs.dtype for inputs in kept_inputs}) > 1:
            kept_inputs = tuple(x / 255 if x.dtype == torch.uint8 else x for x in kept_inputs)
        return self._as_samples(gathered(kept_inputs), _joined_labels(kept_labels))

    def with_own_labels(self, batches: Iterator[AnyBatch]) -> "FittingData":
        """Return a copy that is labelled by the model's answers on `batches`, which are its own."""
        scorer = self._scorer(self.example)
        labels = torch.cat([self.task.own_labels(scorer(inputs)).cpu() for inputs, _ in batches])
        every_label = labels.new_zeros(len(self.samples.labels), *labels.shape[1:])
        every_label[self.samples.ids] = labels
        return self.with_samples(replace(self.samples, labels=every_label))

    def _gathered(self) -> Samples:
        scorer, inputs, labels = self._scorer(self.example), [], []
        for batch, given in self.batches():
            inputs.append(batch.cpu() if isinstance(batch, Tensor) else batch)
            labels.append((self.task.own_labels(scorer(batch)) if given is None else given).cpu())
        if isinstance(self.example, Tensor) and len({batch.shape[1:] for batch in inputs}) > 1:
            raise InputError("these inputs differ in size: resize them, or heal by feedback")
        samples = self._as_samples(joined(inputs), _joined_labels(labels))
        samples.task.check_labels(samples.labels, scorer(self.example[:2]))
        return samples

    def _as_samples(self, inputs: Any, labels: Tensor) -> Samples:
        task, labels = settled(self.task, labels)
        source = inputs if isinstance(inputs, AnyTensors | Ragged) else Listed(inputs)
        return Samples(source, labels, torch.arange(len(labels)), task)


def _compact(inputs: AnyTensors) -> AnyTensors:
    """Return large pictures as bytes, if `Samples` would give back exactly these values."""
    is_large = isinstance(inputs, Tensor) and inputs.ndim == 4 and inputs[0].numel() >= _LARGE
    if not isinstance(inputs, Tensor) or not is_large or inputs.dtype != torch.float32:
        return inputs
    pixels = (255 * inputs).round_().clamp_(0, 255).to(torch.uint8)
    return pixels if (pixels / 255).equal(inputs) else inputs


def _joined_labels(parts: Sequence[Tensor]) -> Tensor:
    if len({part.shape[1:] for part in parts}) > 1:
        raise InputError("the labels differ in shape, which only masks and maps of amounts may")
    return torch.cat(list(parts))


class _Drawn(NamedTuple):
    """Samples with a random key each. Those with the smallest keys are a uniform sample."""

    keys: Tensor
    inputs: AnyTensors
    labels: Tensor


def _with_smallest_keys(parts: list[_Drawn], count: int) -> list[_Drawn]:
    keys = torch.cat([part.keys for part in parts])
    if len(keys) <= count:
        return parts
    largest = keys.kthvalue(count).values
    kept = []
    while parts:  # each is let go as it is thinned, so that the samples are never held twice
        part = parts.pop(0)
        if (rows := part.keys <= largest).any():
            kept.append(_Drawn(part.keys[rows], part.inputs[rows], part.labels[rows]))
    return kept
