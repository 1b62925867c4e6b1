"""A model that returns a tuple or a mapping, in which each output has a task of its own."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

import torch
from pydantic import BeforeValidator, Field, PrivateAttr
from torch import Tensor

from selfhealing._internal.models.outputs import sample_outputs
from selfhealing._internal.models.prepared import as_logits
from selfhealing._internal.registry.fields import Built
from selfhealing.api.errors import InputError
from selfhealing.api.task import ClassCredit, OutputLoss, PredictionTask
from selfhealing.api.tasks.classes import Classes
from selfhealing.api.tasks.masks import Masks
from selfhealing.api.tensors import AnyTensors, Tensors, parts_of


def _by_key(outputs: Any) -> Any:
    pairs = enumerate(outputs) if isinstance(outputs, list | tuple) else dict(outputs).items()
    return {str(key): task for key, task in pairs}


class SeveralOutputs(PredictionTask):
    """A sample is right while every one of its outputs is. Only `heal` takes this task.

    A row of scores has each output's scores in turn, and a row of labels each output's labels.
    """

    outputs: Annotated[
        dict[str, Annotated[PredictionTask, Built("task")]],
        BeforeValidator(_by_key),
        Field(min_length=1),
    ]
    """Each output's task, by its name or in order. Any other output is kept as it is."""
    measure: ClassVar[str] = "share right on every output"
    _scores: dict[str, Tensor] = PrivateAttr(default_factory=dict)
    """No rows of each output's scores, which show their shape."""
    _probabilities: frozenset[str] = PrivateAttr(default=frozenset())
    """The outputs whose class scores are probabilities."""

    @property
    def unit(self) -> str:
        units = (f"{name}: {task.unit}" for name, task in self.outputs.items())
        return f"each output's own unit ({'; '.join(units)})"

    def for_example(self, output: Any, labels: AnyTensors | None) -> "SeveralOutputs":
        parts, given = self._parts(output), self._given(labels)
        tasks = {
            name: task.for_example(parts[name], given.get(name))
            for name, task in self.outputs.items()
        }
        task = self.model_copy(update={"outputs": tasks})
        task._probabilities = frozenset(
            name
            for name, part in parts.items()
            if isinstance(tasks[name], Classes | Masks) and ((part >= 0) & (part <= 1)).all()
        )
        task._scores = {name: tasks[name].read(part)[:0].cpu() for name, part in parts.items()}
        return task

    def fitted_to(self, scores: Tensor) -> "SeveralOutputs":
        tasks = {name: task.fitted_to(own) for name, task, own in self._split_scores(scores)}
        return self.model_copy(update={"outputs": tasks})

    def read(self, output: Any) -> Tensor:
        parts = self._parts(output)
        return _side_by_side([task.read(parts[name]) for name, task in self.outputs.items()])

    def other_outputs(self, output: Any) -> dict[str, Tensor]:
        outputs = sample_outputs(output)
        return {name: tensor for name, tensor in outputs.items() if name not in self.outputs}

    def labels_from(self, given: Any, inputs: Any) -> Tensor:
        """Return NaN in the place of an output without labels, which is held to its own answer."""
        labels, columns = self._given(given), []
        for name, task in self.outputs.items():
            width = self._no_labels(name).shape[1:].numel()
            if name not in labels:
                columns.append(torch.full((len(given), width), torch.nan, device=given.device))
                continue
            columns.append(own := task.labels_from(labels[name], inputs))
            task.check_labels(own, self._scores[name])
        return _side_by_side(columns)

    def own_labels(self, scores: Tensor) -> Tensor:
        return _side_by_side([task.own_labels(own) for _, task, own in self._split_scores(scores)])

    def completed_labels(self, labels: Tensor, scores: Tensor) -> Tensor:
        return labels.where(~labels.isnan(), self.own_labels(scores))

    def lead(self, scores: Tensor, labels: Tensor) -> Tensor:
        leads = [task.lead(*pair) for _, task, pair in self._split(scores, labels)]
        return torch.stack(leads).amax(0)

    def distance(self, scores: Tensor, reference: Tensor, temperature: float = 1.0) -> Tensor:
        """Return the sum of each output's own distance."""
        pairs = zip(self._split_scores(scores), self._split_scores(reference), strict=True)
        distances = [task.distance(own, aim, temperature) for (_, task, own), (_, _, aim) in pairs]
        return torch.stack(distances).sum(0)

    def credit(self, scores: Tensor, labels: Tensor) -> Tensor:
        credits = [task.credit(*pair) for _, task, pair in self._split(scores, labels)]
        return torch.stack(credits).mean(0)

    def credit_by_class(self, scores: Tensor, labels: Tensor) -> ClassCredit:
        """Return the classes of the first output that has any."""
        for _, task, pair in self._split(scores, labels):
            if len((credit := task.credit_by_class(*pair)).rows):
                return credit
        return super().credit_by_class(scores, labels)

    def losses_by_output(
        self, scores: Tensor, plain_scores: Tensor, labels: Tensor
    ) -> dict[str, OutputLoss]:
        losses = {}
        plain = {name: own for name, _, own in self._split_scores(plain_scores)}
        for name, task, (own, own_labels) in self._split(scores, labels):
            lost = task.credit(plain[name], own_labels) - task.credit(own, own_labels)
            losses[name] = OutputLoss(lost, task.unit)
            inner = task.losses_by_output(own, plain[name], own_labels)
            losses |= {f"{name}{column}": loss for column, loss in inner.items()}
        return losses

    def _parts(self, output: Any) -> dict[str, Tensor]:
        """Return each task's output, with probabilities as logits."""
        parts = sample_outputs(output)
        if missing := self.outputs.keys() - parts.keys():
            raise InputError(
                f"task names the output {min(missing)!r}, but the model returns "
                + ", ".join(map(repr, parts))
            )
        return {
            name: as_logits(parts[name]) if name in self._probabilities else parts[name]
            for name in self.outputs
        }

    def _given(self, labels: AnyTensors | None) -> dict[str, Tensor]:
        """Return the labels by their output's name. A single tensor is the first output's."""
        if labels is None:
            return {}
        if isinstance(labels, Tensors) and labels.by_name:
            given = {str(name): part for name, part in labels.parts.items()}
        else:
            given = dict(zip(self.outputs, parts_of(labels).values(), strict=False))
        if len(given.keys() & self.outputs.keys()) < len(parts_of(labels)):
            raise InputError(
                f"the labels are for {list(parts_of(labels))}, and the tasks for "
                f"{list(self.outputs)}"
            )
        return given

    def _no_labels(self, name: str) -> Tensor:
        """Return no rows of an output's labels, which show their shape and type."""
        scores = self._scores[name]
        return self.outputs[name].own_labels(scores.new_zeros(1, *scores.shape[1:]))[:0]

    def _split_scores(self, scores: Tensor) -> Iterator[tuple[str, PredictionTask, Tensor]]:
        if not self._scores:
            raise InputError("the task several-outputs is for heal: evaluate one output at a time")
        parts = _apart(scores, list(self._scores.values()))
        return zip(self.outputs, self.outputs.values(), parts, strict=True)

    def _split(
        self, scores: Tensor, labels: Tensor
    ) -> Iterator[tuple[str, PredictionTask, tuple[Tensor, Tensor]]]:
        outputs = list(self._split_scores(scores))
        parts = _apart(labels, [self._no_labels(name) for name in self.outputs])
        for (name, task, own), own_labels in zip(outputs, parts, strict=True):
            yield name, task, (own, own_labels)


def _side_by_side(parts: list[Tensor]) -> Tensor:
    rows = [part.reshape(len(part), -1) for part in parts]
    return torch.cat([row if row.is_floating_point() else row.float() for row in rows], 1)


def _apart(rows: Tensor, examples: list[Tensor]) -> list[Tensor]:
    """Undo `_side_by_side`, for parts with the shapes and types of `examples`."""
    columns = rows.split([example.shape[1:].numel() for example in examples], 1)
    return [
        part.reshape(len(rows), *example.shape[1:]).to(example.dtype)
        for part, example in zip(columns, examples, strict=True)
    ]
