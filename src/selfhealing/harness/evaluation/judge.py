"""The judge: it checks every proposal, runs the real model on it, and keeps the worst case.

An attack only proposes inputs. The model runs at its own precision, and without TF32. An attack
that crashes, returns NaN or breaks the threat's limits fails the whole evaluation. An input on
which the model returns NaN counts as a wrong answer.

A random model is judged on 32 fresh draws. Each sample then counts as its rate of right answers at
the worst input found, so `robust` is an expected accuracy.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from selfhealing.api.attack import Target
from selfhealing.api.criterion import Criterion
from selfhealing.api.errors import AttackError, InputError, brief
from selfhealing.harness.core.guard import without_tf32

_Value = TypeVar("_Value")
RANDOM_DRAWS = 32
"""Calls of a random model per judgement."""
_FALL = 0.5
"""A sample falls when its rate of right answers drops this far, more than a few unlucky draws."""


class Judgement(NamedTuple):
    """How the model did on one input for each sample."""

    right: Tensor
    """Whether the model withstood the input; for a random model, how often."""
    margins: Tensor
    """Positive where the model is wrong."""
    answers: Tensor


class Judge:
    """The worst input so far for each sample of one shard. A batch is a tensor or a list."""

    def __init__(
        self,
        model: Target,
        validate: Callable[[str, Any, Any], Any],
        inputs: Any,
        labels: Tensor,
        random: bool = False,
        repeatable: bool = False,
    ) -> None:
        """A `repeatable` model is known to score the same batch in the same way each time."""
        self.model, self.validate, self.inputs, self.labels = model, validate, inputs, labels
        self.criterion: Criterion = model.criterion
        self.counter, self.random = model.counter, random
        self._remembers = repeatable and isinstance(inputs, Tensor)
        self._last: tuple[Tensor, Judgement] | None = None
        self.points = rows_of(inputs, self.everyone)
        self.clean = self.outcome(self.points, labels)
        if self.clean.margins.isposinf().any():
            raise InputError("the model's scores hold NaN on clean inputs")
        self.right, self.margins = self.clean.right.clone(), self.clean.margins.clone()
        self.sources = [""] * len(labels)
        """The attack that found each of `points`."""

    def outcome(self, points: Any, labels: Tensor, criterion: Criterion | None = None) -> Judgement:
        """Run the real model on `points` and judge it. Nothing is checked or kept.

        A corrupted shard is asked about several times in a row, and takes only one pass.
        """
        if not self._remembers or criterion is not None or not labels.equal(self.labels):
            return self._run(points, labels, criterion or self.criterion)
        if self._last is None or not points.equal(self._last[0]):
            self._last = points.clone(), self._run(points, labels, self.criterion)
        return Judgement(*(values.clone() for values in self._last[1]))

    def _run(self, points: Any, labels: Tensor, criterion: Criterion) -> Judgement:
        def judge_batch(rows: slice) -> list[Tensor]:
            scores, truth = self.model(points[rows]), labels[rows]
            valid = ~scores.isnan().flatten(1).any(1)  # NaN is never a right answer
            margins, answers = criterion.margin(scores, truth), criterion.answers(scores, truth)
            return [criterion.correct(scores, truth) & valid, margins, answers]

        with torch.no_grad(), without_tf32():
            count = RANDOM_DRAWS if self.random else 1
            draws = [self.counter.batched(len(labels), judge_batch) for _ in range(count)]
        right, margins, answers = map(torch.stack, zip(*draws, strict=True))
        return Judgement(right.float().mean(0), margins.mean(0), answers[0])

    def apart(self, rows: Tensor, labels: Tensor) -> "Judge":
        """Return a judge for a side search on `rows`. It checks no limits, so gives no result."""
        inputs = rows_of(self.inputs, rows)
        return Judge(self.model, _unchecked, inputs, labels, self.random)

    @property
    def everyone(self) -> Tensor:
        """All rows."""
        return torch.arange(len(self.labels), device=self.labels.device)

    @property
    def alive(self) -> Tensor:
        """The rows that no attack has broken yet."""
        return (self.right > 0).nonzero()[:, 0]

    def nearest_misses(self, count: int) -> Tensor:
        """Return the `count` unbroken rows that came closest to breaking, the closest first."""
        alive = self.alive
        return alive[self.margins[alive].argsort(descending=True, stable=True)[:count]]

    def examine(self, source: str, rows: Tensor, proposals: Any) -> tuple[Any, Judgement, int]:
        """Return the checked proposals, their outcome, and how many samples they would break."""
        points = self.validate(source, rows_of(self.inputs, rows), proposals)
        outcome = self.outcome(points, self.labels[rows])
        fell = self.right[rows] - outcome.right >= _FALL
        fell |= self.criterion.worsened(self.margins[rows], outcome.margins)
        return points, outcome, int(fell.sum())

    def submit(self, source: str, rows: Tensor, proposals: Any) -> int:
        """Keep the proposals that are worse for the model, and return how many samples fell."""
        points, outcome, fell = self.examine(source, rows, proposals)
        self.keep(source, rows, points, outcome)
        return fell

    def keep(self, source: str, rows: Tensor, points: Any, outcome: Judgement) -> None:
        """Of the `points` that were examined, take those that are worse than the present ones."""
        less_right = outcome.right < self.right[rows]
        as_right = outcome.right == self.right[rows]
        worse = less_right | (as_right & (outcome.margins > self.margins[rows]))
        self.right[rows[worse]] = outcome.right[worse]
        self.margins[rows[worse]] = outcome.margins[worse]
        for place, row in zip(worse.nonzero()[:, 0].tolist(), rows[worse].tolist(), strict=True):
            self.points[row], self.sources[row] = points[place], source

    def impose(self, source: str, proposals: Any) -> None:
        """Take `proposals` whether they are worse or not, as a corruption's are."""
        self.points, outcome, _ = self.examine(source, self.everyone, proposals)
        self.right, self.margins = outcome.right.minimum(self.clean.right), outcome.margins
        self.sources = [source] * len(self.labels)

    def final(self) -> Judgement:
        """Return the outcome of a fresh pass over the worst inputs.

        A random model gets new draws, since the ones that chose a point flatter it. A
        deterministic one must also have been right before, in case batch mates sway it.
        """
        outcome = self.outcome(self.points, self.labels) if any(self.sources) else self.clean
        if not self.random:
            return outcome._replace(right=outcome.right.minimum(self.right))
        untouched = self.right.new_tensor([not source for source in self.sources]).bool()
        return outcome._replace(right=self.clean.right.where(untouched, outcome.right))


def _unchecked(_source: str, _originals: Any, proposals: Any) -> Any:
    return proposals


def rows_of(batch: Any, rows: Tensor) -> Any:
    """Copy some of a batch, so that work in place on it changes nothing else."""
    return batch[rows] if isinstance(batch, Tensor) else [batch[row] for row in rows.tolist()]


def guarded(source: str, work: Callable[[], _Value]) -> _Value:
    """Run an attack's `work` with gradients on.

    An attack that crashes fails the evaluation: its samples never count as survivors.
    """
    try:
        with torch.enable_grad():
            return work()
    except (InputError, AttackError):
        raise
    except Exception as error:
        raise AttackError(f"the attack {source} crashed: {brief(error)}") from error
