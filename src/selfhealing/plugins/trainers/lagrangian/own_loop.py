"""`Lagrangian`: requirements in a training loop of the user's own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import isfinite
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, distributed, nn
from torch.distributed.nn.functional import all_reduce

from selfhealing._internal.registry.constraints import constraints_of
from selfhealing._internal.registry.lookup import Spec, build, describe, name_of
from selfhealing._internal.torch.precision import at_least_single, without_autocast
from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError, unknown
from selfhealing.api.requirements import (
    AmountConstraint,
    Batch,
    Part,
    Task,
    needs_inputs,
    squared_error,
)
from selfhealing.api.scores import class_scores, score_tensor
from selfhealing.api.tasks.classes import are_amounts
from selfhealing.plugins.trainers.lagrangian.dual import Dual, penalised
from selfhealing.plugins.trainers.lagrangian.multipliers import Multipliers
from selfhealing.plugins.trainers.lagrangian.options import LagrangianOptions
from selfhealing.plugins.trainers.lagrangian.trainers import Constrained

_NO_ROWS = torch.zeros(0, dtype=torch.long)
_TALLIED = ("counts", "since_check", "at_check")
_NEW_BASELINE = 0.1
_RECOUNTED_EVERY = 64
"""The groups' shares are brought up to date at each power of two steps, and then this often."""
_CHECKED_SAMPLES, _CHECKED_STEPS = 2000, 10
"""The rate of ascent adapts to the mean slack over at least so many samples and steps."""
_OF_A_LOOP = {*LagrangianOptions.model_fields, "requirements", "sample_rate"}
"""The options of a trainer that only its own loop has a use for."""


class Lagrangian:
    """The requirements' part of the loss, with the multipliers and surrogates that `train` has.

    Add its value to the loss, and call `step` after each step of the optimiser. It may be called
    several times before one step, and in each process under `torch.distributed`. A call without
    gradients, as in evaluation, changes nothing.

    It claims nothing: `audit` on held-out rows says whether a requirement is met. It aims at the
    level itself, so give a lower one than the audit is to show.

    Args:
        requirements: Constraints that read only the model's outputs.
        groups: The groups' names.
        classes: The classes' names, in the order of the scores. The default is their numbers.
        trainer: `primal-dual`, `resilient` or `penalty`, by name or as a table with its options.
    """

    def __init__(
        self,
        requirements: Any,
        groups: Sequence[Any] = (),
        *,
        classes: Sequence[Any] | None = None,
        trainer: Spec = "primal-dual",
    ) -> None:
        self._constraints = constraints_of(requirements)
        if not self._constraints:
            raise InputError("requirements is empty: see selfhealing plugins constraint")
        for constraint in filter(needs_inputs, self._constraints):
            name = name_of("constraint", constraint)
            raise InputError(f"{name} runs the model, and a Lagrangian has only scores: use train")
        options = build("trainer", trainer, Constrained)
        if unused := options.model_fields_set & _OF_A_LOOP:
            raise InputError(f"{min(unused)} is for train's own loop, and not for a Lagrangian")
        self._options = options.model_copy(update={"requirements": self._constraints})
        self._groups = pd.Index([] if isinstance(groups, str) else list(groups))
        if isinstance(groups, str) or not self._groups.is_unique:
            raise InputError("groups is a list of the groups' names, each once")
        self._classes = None if classes is None else tuple(map(str, classes))
        self._form: dict[str, Any] | None = None
        """What the first batch showed of the task."""

    def __call__(
        self,
        scores: Any,
        y: Tensor,
        groups: Any = None,
        *,
        losses: Tensor | None = None,
        previous: Tensor | None = None,
    ) -> Tensor:
        """Return the term to add to the batch's mean loss.

        Args:
            scores: The model's logits or predicted amounts.
            y: The class numbers or true amounts.
            groups: Each sample's group, by its name or by its position among the groups.
            losses: Each sample's loss, for requirements on it. The default is cross-entropy or the
                squared error.
            previous: The previous model's class for each sample, for `churn`.
        """
        scores = score_tensor(scores)
        if not scores.requires_grad:
            if torch.is_grad_enabled():
                raise InputError("the scores have no gradient: give the model's own output")
            return torch.zeros((), device=scores.device)
        with without_autocast(scores.device):
            batch = self._batch(scores.to(at_least_single(scores.dtype)), y, groups, previous)
            if losses is not None:
                if losses.shape != (len(scores),):
                    raise InputError("losses has a value for each sample: use reduction='none'")
                batch.losses = losses.to(batch.scores.dtype)
            terms, is_finite = [], isfinite(batch.scores.detach().sum())
            for own, tally in zip(self._dual.multipliers, self._tallies, strict=True):
                contrast = own.requirement.contrast
                cells = None if contrast is None else contrast(batch.part).cell_of
                measured = own.terms(batch, cells)
                terms.append(measured.terms)
                if is_finite:  # a loss scaler skips a batch that overflows
                    tally.add(measured.slack, measured.true, cells)
            total = penalised(batch.scores.new_zeros(()), terms, self._weights)
            # Without a weight it is still part of the graph, so that it can be the whole loss.
            return total if total.requires_grad else total + scores.flatten()[:0].sum()

    def step(self) -> None:
        """Move the multipliers, by the batches since the last step in all processes."""
        if self._form is None:
            raise InputError("call the Lagrangian on a batch before its first step")
        if _is_distributed():
            on_device = torch.cat([tally.pending for tally in self._tallies]).to(self._device)
            distributed.all_reduce(on_device)
            totals = on_device.cpu().split([len(tally.pending) for tally in self._tallies])
            for tally, total in zip(self._tallies, totals, strict=True):
                tally.pending = total
        if not any(tally.pending.any() for tally in self._tallies):
            return  # there was no batch, or only one that overflowed
        self._steps += 1
        recounts = self._steps.bit_count() == 1 or self._steps % _RECOUNTED_EVERY == 0
        slacks = [tally.finish(recounts, self._steps == 1) for tally in self._tallies]
        self._weights = self._dual.ascend(slacks, _NO_ROWS)

    @property
    def multipliers(self) -> dict[str, float]:
        """Each constraint's multiplier, by its name. It is empty before the first batch."""
        return {
            name: value
            for own in (self._dual.multipliers if self._form else ())
            for name, value in zip(own.requirement.names, own.mean.tolist(), strict=True)
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the state after a step, as tensors and plain values."""
        state: dict[str, Any] = {"settings": self._settings(), "form": self._form}
        if self._form is not None:
            state |= {"steps": self._steps, "weights": list(self._weights)}
            state["requirements"] = [tally.state_dict() for tally in self._tallies]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the state of a Lagrangian with the same requirements and groups."""
        if state.get("settings") != self._settings():
            raise InputError("this state is of other requirements or groups")
        self._form = None
        if state["form"] is not None:
            self._start(state["form"])
            self._steps, self._weights = state["steps"], [own.cpu() for own in state["weights"]]
            for tally, saved in zip(self._tallies, state["requirements"], strict=True):
                tally.load_state_dict(saved)

    def _settings(self) -> list[Any]:
        described = [describe("constraint", constraint) for constraint in self._constraints]
        return [described, [*map(str, self._groups)]]

    def _batch(self, scores: Tensor, y: Any, groups: Any, previous: Tensor | None) -> Batch:
        labels = torch.as_tensor(y, device=scores.device)
        numbers = None if groups is None else self._group_numbers(groups)
        for name, column in (("y", labels), ("groups", numbers), ("previous", previous)):
            if column is not None and column.shape[:1] != scores.shape[:1]:
                raise InputError(f"there are {len(scores)} scores, and {name} has another length")
        if numbers is None and len(self._groups):
            raise InputError("give each sample's group, as the third argument")
        self._device = scores.device
        if self._form is None:
            self._start(self._form_of(scores, labels, previous is not None))
        if self._task.classes:
            scores, labels = class_scores(scores), labels.flatten().long()
        part = Part(Samples(scores, labels.cpu(), torch.arange(len(scores))), numbers)
        part = part if previous is None else replace(part, previous=previous.cpu())
        return _ScoredBatch(self._task, part, scores, labels)

    def _group_numbers(self, groups: Any) -> Tensor:
        values = (
            groups.cpu().numpy() if isinstance(groups, Tensor) else np.asarray(groups)
        ).ravel()
        by_position = values.dtype.kind in "biuf" and self._groups.dtype.kind not in "biuf"
        known = np.arange(len(self._groups)) if by_position else self._groups.to_numpy()
        # A comparison with each of a few groups is several times quicker than pandas' lookup.
        matches = known[:, None] == values
        if not (is_known := matches.any(0)).all():
            raise unknown("group", str(values[is_known.argmin()]), map(str, self._groups))
        return torch.from_numpy(np.arange(len(known)) @ matches)

    def _form_of(self, scores: Tensor, labels: Tensor, has_previous: bool) -> dict[str, Any]:
        for_amounts = (isinstance(c, AmountConstraint) and c.for_amounts for c in self._constraints)
        if any(for_amounts) or _mean(labels.new_tensor(are_amounts(labels)).float()) > 0:
            amounts = labels.float()
            variance = float(_mean((amounts - _mean(amounts)).square()))
            return {"classes": [], "variance": variance, "has_previous": False}
        count = class_scores(scores).shape[1]
        if self._classes is not None and len(self._classes) != count:
            raise InputError(f"there are {len(self._classes)} classes, and scores for {count}")
        return {
            "classes": [*(self._classes or map(str, range(count)))],
            "has_previous": has_previous,
        }

    def _start(self, form: dict[str, Any]) -> None:
        """Make the requirements, on two rows that stand for the data's form."""
        zeros, classes = torch.zeros(2, dtype=torch.long), tuple(form["classes"])
        labels = zeros if classes else torch.tensor([0, (2 * form["variance"]) ** 0.5])
        previous = zeros if form["has_previous"] else None
        part = Part(Samples(zeros, labels, torch.arange(2)), zeros, previous=previous)
        groups, loss = tuple(map(str, self._groups)), None if classes else squared_error
        self._task = Task(part, classes=classes, groups=groups, loss=loss)
        multipliers = [
            Multipliers(constraint.requirement(self._task), part, self._options.start(place))
            for place, constraint in enumerate(self._constraints)
        ]
        self._dual = Dual(self._options, multipliers)
        self._tallies = [_Tally(own, self._options) for own in multipliers]
        self._weights, self._steps, self._form = self._dual.standing_weights(_NO_ROWS), 0, form


class _Tally:
    """What `train` reads off the whole data, gathered for one requirement as the batches come."""

    def __init__(self, multipliers: Multipliers, options: LagrangianOptions) -> None:
        self.multipliers, self.options, contrast = multipliers, options, multipliers.contrast
        self.sizes = [len(multipliers.values)] * 3 + [len(contrast.members) if contrast else 0]
        self.pending = torch.zeros(sum(self.sizes), dtype=torch.float64)
        """Since the last step: sums of slacks and values, their counts, and the cells' sizes."""
        self.counts = torch.zeros(self.sizes[-1], dtype=torch.float64)
        self.since_check = torch.zeros(3, self.sizes[0], dtype=torch.float64)
        """The sum of the slacks, their count, and the number of steps."""
        self.at_check = self.since_check[0]
        self._recount(self.counts)

    def add(self, slack: Tensor, true: Tensor, cells: Tensor | None) -> None:
        if isfinite(slack.sum()):
            counts = (~true.isnan()).sum(0)
            by_cell = self.counts if cells is None else cells.bincount(minlength=len(self.counts))
            self.pending += torch.cat([slack * counts, true.nansum(0), counts, by_cell])

    def finish(self, recounts: bool, is_first: bool) -> Tensor:
        """Return the step's slack, and begin the next step."""
        slack, values, counts, by_cell = torch.split(self.pending, self.sizes)
        own, counts = self.multipliers, counts.clamp(min=1)
        self.pending, self.counts = torch.zeros_like(self.pending), self.counts + by_cell
        if own.contrast is not None:
            own.baseline = own.baseline.lerp(values / counts, 1.0 if is_first else _NEW_BASELINE)
            if recounts or not (own.contrast.sizes > 0).equal(self.counts > 0):
                self._recount(self.counts)
        self._adapt(slack, counts)
        return slack / counts

    def _adapt(self, slack: Tensor, counts: Tensor) -> None:
        own = self.multipliers
        self.since_check = self.since_check + torch.stack([slack, counts, torch.ones_like(slack)])
        total, count, steps = self.since_check
        if count[0] >= _CHECKED_SAMPLES and steps[0] >= _CHECKED_STEPS:
            now = total / count + own.inset - self.options.relaxation(own.values)
            own.adapt(self.at_check, now)
            self.at_check, self.since_check = now, torch.zeros_like(self.since_check)

    def _recount(self, counts: Tensor) -> None:
        if (contrast := self.multipliers.contrast) is not None:
            self.multipliers.compare_by(replace(contrast, counts=counts))

    def state_dict(self) -> dict[str, Tensor]:
        contrast = self.multipliers.contrast
        in_use = self.counts if contrast is None else contrast.sizes
        own = {name: getattr(self, name) for name in _TALLIED}
        return {**self.multipliers.state_dict(), **own, "in_use": in_use}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        saved = {name: values.to("cpu", torch.float64) for name, values in state.items()}
        vars(self).update({name: saved.pop(name) for name in _TALLIED})
        self._recount(saved.pop("in_use"))
        vars(self.multipliers).update(saved)


class _ScoredBatch(Batch):
    """A batch that the user's loop has run the model on."""

    def __init__(self, task: Task, part: Part, scores: Tensor, labels: Tensor) -> None:
        self.model, self.task, self.part, self.done = _NO_MODEL, task, part, 1.0
        self.rows, self.labels = part.samples.ids, labels
        self.inputs = self.scores = scores

    def mean(self, values: Tensor) -> Tensor:
        return _mean(values)


_NO_MODEL = nn.Identity()


def _is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _mean(values: Tensor) -> Tensor:
    """Return the mean over every process's batch, with its gradient."""
    if not _is_distributed():
        return values.mean()
    totals: Tensor = all_reduce(torch.stack([values.sum(), values.new_tensor(values.numel())]))
    return totals[0] / totals[1]
