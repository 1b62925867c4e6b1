"""All that a monitor remembers of its stream, in bounded memory. The caller holds a lock."""

from collections import deque
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from selfhealing._internal.monitoring.diagnosis import Diagnosis
from selfhealing._internal.monitoring.observer import Observation
from selfhealing._internal.torch.batches import joined
from selfhealing._internal.torch.precision import without_autocast
from selfhealing.api.tensors import bytes_per_sample, shapes_of
from selfhealing.harness.core.stats import Share
from selfhealing.harness.monitoring import accuracy
from selfhealing.harness.monitoring.alarm import AT_ONCE, Alarm
from selfhealing.harness.monitoring.calibration import Calibration
from selfhealing.harness.monitoring.status import Event, Kind, Point

WINDOW, _WINDOW_BYTES, _FEWEST_KEPT = 512, 2**28, 16
"""The latest samples are kept, up to so many and so many bytes."""
ANSWERS_KEPT = 100_000
"""A late label counts if its sample is among this many latest ones."""
_MOST_EVENTS, _MOST_POINTS = 200, 400
_STALE = 1 / 8
"""An estimate of accuracy is made again once this share of its samples are new."""
_SHORTEST_PART, _CHANGE = 16, 8.0
"""Under an alarm, another shift has begun if the means of two parts of the window lie this many
times further apart than chance would put them, in squared distance."""


class Recent:
    """The latest rows of a stream, with their positions."""

    def __init__(self) -> None:
        self._parts: deque[tuple[Tensor, Any]] = deque()
        self._count = 0

    def add(self, positions: Tensor, rows: Any, most: int = WINDOW) -> None:
        if len(positions) > most:
            positions, rows = positions[-most:].clone(), rows[-most:].clone()
        self._parts.append((positions, rows))
        self._count += len(positions)
        while self._count - len(self._parts[0][0]) >= most:
            self._count -= len(self._parts.popleft()[0])

    def since(self, position: int) -> list[tuple[Tensor, Any]]:
        parts = (part for part in self._parts if part[0][-1] >= position)
        return [(own[own >= position], rows[own >= position]) for own, rows in parts]

    def joined_since(self, position: int) -> tuple[Tensor, Tensor]:
        if not (parts := self.since(position)):
            return torch.zeros(0, dtype=torch.long), torch.zeros(0, 1)
        positions, rows = (torch.cat(column)[-WINDOW:] for column in zip(*parts, strict=True))
        return positions, rows


class Stream:
    def __init__(self, calibration: Calibration, run_length: float, spacing: int) -> None:
        self.calibration, self.spacing = calibration, spacing
        self.seen = 0
        self.damage = Alarm(calibration.clean.profile, run_length)
        self.mix = None if calibration.mix is None else Alarm(calibration.mix, run_length)
        self.since = 0
        """Where the present period began: that of a shift, or of clean inputs."""
        self.served_since = 0
        """Where it began, or a repair came or went, whichever is later."""
        self.mix_had_changed = False
        """Whether the classes' shares had changed before the present alarm."""
        self.right = self.labelled = 0
        """Of the late labels since `served_since`."""
        with torch.inference_mode(False):
            self.answers = torch.full((ANSWERS_KEPT,), -1, dtype=torch.int32)
            """By position, in a ring. An answer becomes -1 once its label has come."""
        self.events: deque[Event] = deque(maxlen=_MOST_EVENTS)
        self.timeline: list[Point] = []
        self.point_spacing = AT_ONCE // 2
        self._inputs, self._coordinates, self._logits = Recent(), Recent(), Recent()
        self._waiting: list[tuple[Tensor, Observation]] = []
        self._weighed = 0
        """The position up to which samples have been weighed. It trails `seen` in a large batch."""
        self.by_inverse: Share | None = None
        """The accuracy without a repair, as the inverse of a named fault shows it."""
        self.is_repaired = False
        self.estimate: tuple[int, Share] | None = None
        """The latest estimate without labels, and the number of samples at the time."""

    def add(self, inputs: Any, seen: Observation) -> Tensor:
        """Take in one batch, and return its samples' positions."""
        positions = torch.arange(self.seen, self.seen + len(inputs))
        self.seen += len(inputs)
        if seen.logits is not None:
            latest = slice(-ANSWERS_KEPT, None)
            self.answers[positions[latest] % ANSWERS_KEPT] = seen.classes[latest].int()
        watched = positions
        if self.spacing > 1:
            rows = (positions % self.spacing == 0).nonzero()[:, 0]
            watched, inputs, seen = positions[rows], inputs[rows], seen.of(rows)
        if len(watched):
            most = max(_FEWEST_KEPT, min(WINDOW, _WINDOW_BYTES // bytes_per_sample(inputs)))
            self._inputs.add(watched, inputs, most)
            self._waiting.append((watched, seen))
        # Fewer samples aren't worth the time, until someone asks.
        if sum(len(own) for own, _ in self._waiting) >= AT_ONCE // 4:
            self.catch_up()
        return positions.clone()

    def catch_up(self) -> None:
        """Weigh the samples that are waiting."""
        if not self._waiting:
            return
        waiting, self._waiting = self._waiting, []
        positions = torch.cat([own for own, _ in waiting])
        seen = Observation.joined(part for _, part in waiting)
        with without_autocast(positions.device):
            for rows in torch.arange(len(positions)).split(AT_ONCE):
                self._weigh(positions[rows], seen.of(rows))

    def _weigh(self, positions: Tensor, seen: Observation) -> None:
        self._weighed = int(positions[-1]) + 1
        coordinates, groups = self.damage.detector.profile.coordinates(seen.features, seen.classes)
        self._coordinates.add(positions, torch.cat([coordinates, groups[:, None]], 1))
        if seen.logits is not None:
            self._logits.add(positions, seen.logits)
        self._follow(self.damage.update(coordinates, groups, positions))
        if self.damage.is_on:
            self._look_for_another_shift(int(positions[-1]))
        if self.mix is not None and not self.damage.is_on:
            profile = self.mix.detector.profile
            answers = functional.one_hot(seen.classes % len(profile.centre), len(profile.centre))
            self.mix.update(*profile.coordinates(answers.float(), 0 * groups), positions)
        self._add_point(int(positions[-1]))

    def _follow(self, changes: list[tuple[int, int | None]]) -> None:
        for position, onset in changes:
            if onset is None:
                self._begin(position, "end", position, "the inputs look clean again")
            else:
                self.mix_had_changed = self.mix is not None and self.mix.is_on
                self._begin(onset, "alarm", position, f"the shift began near sample {onset:,}")

    def _look_for_another_shift(self, position: int) -> None:
        positions, rows = self._coordinates.joined_since(self.since)
        if len(rows) < 2 * _SHORTEST_PART:
            return
        # A repair changes the answers, so the classes' means are put back.
        whatever_the_class = self.damage.detector.profile.with_class(
            rows[:, :-1], rows[:, -1].long()
        )
        if (split := _split(whatever_the_class)) is None:
            return
        onset, rows = int(positions[split]), rows[split:]
        if split < _SHORTEST_PART and self.served_since == self.since:  # it began a little later
            self.since = onset
            self._serve_anew(onset)
            return
        self.damage.restart(onset)
        self.damage.update(rows[:, :-1], rows[:, -1].long(), positions[split:])
        if self.damage.is_on:
            self._begin(onset, "change", position, f"another shift began near sample {onset:,}")
        else:
            self._begin(onset, "end", position, "the inputs look clean again")

    def _begin(self, onset: int, kind: Kind, position: int, description: str) -> None:
        self.since, self.by_inverse = onset, None
        self._serve_anew(max(onset, self.served_since))
        self.events.append(Event(position, kind, description))
        if self.mix is not None:
            self.mix.restart(position)

    def explain(self, found: Diagnosis) -> None:
        """Add the cause to the present shift's event, and estimate accuracy by a named one."""
        estimator, cause = self.calibration.estimator, found.description
        self.by_inverse = (
            estimator.by_inverse(*found.answers) if estimator and found.answers else None
        )
        for place in reversed(range(len(self.events))):
            if (event := self.events[place]).kind in ("alarm", "change"):
                words = f"since about sample {self.since:,}, {cause}"
                self.events[place] = Event(event.position, event.kind, words)
                return

    def note_repair(self, kind: Kind, description: str) -> None:
        self.events.append(Event(self.seen, kind, description))
        self.is_repaired = kind == "repair"
        self._serve_anew(self.seen)

    def _serve_anew(self, position: int) -> None:
        """Forget the accuracy of the answers before `position`."""
        self.served_since, self.right, self.labelled, self.estimate = position, 0, 0, None

    def inputs(self) -> list[Any]:
        """Return the kept inputs of the present period, in batches of one shape each."""
        parts = [rows for _, rows in self._inputs.since(self.since)]
        return [joined(list(alike)) for _, alike in groupby(parts, shapes_of)]

    def watched_in_period(self) -> int:
        return (self.seen - self.since) // self.spacing

    def accuracy(self) -> Share | None:
        if self.by_inverse is not None and not self.is_repaired:
            return accuracy.with_labels(self.by_inverse, self.right, self.labelled)
        estimator, old = self.calibration.estimator, self.estimate
        is_stale = old is None or self._weighed - old[0] > _STALE * old[1].n * self.spacing
        if estimator is not None and is_stale:
            logits = self._logits.joined_since(self.served_since)[1]
            if len(logits) >= accuracy.FEWEST_SAMPLES:
                is_on = self.damage.is_on
                estimate = estimator.estimate(logits, is_on, is_on and self.mix_had_changed)
                self.estimate = self._weighed, estimate
        prior = self.estimate and self.estimate[1]
        return accuracy.with_labels(prior, self.right, self.labelled)

    def add_labels(self, positions: Tensor, labels: Tensor) -> int:
        """Count the labels of the present period's answers, once each. Return their number."""
        order = positions.argsort()
        positions, labels = positions[order], labels[order]
        answers = self.answers[positions % ANSWERS_KEPT]
        is_first = positions.diff(prepend=positions.new_tensor([-1])) > 0
        counts = is_first & (answers >= 0)
        counts &= positions >= max(self.served_since, self.seen - ANSWERS_KEPT)
        self.right += int((answers == labels)[counts].sum())
        self.labelled += int(counts.sum())
        self.answers[positions[counts] % ANSWERS_KEPT] = -1
        return int(counts.sum())

    @property
    def evidence(self) -> float:
        return max(0.0, self.damage.evidence / self.damage.detector.level)

    def _add_point(self, position: int) -> None:
        if self.timeline and position < self.timeline[-1].position + self.point_spacing:
            return
        self.timeline.append(Point(position, self.evidence, self.accuracy()))
        if len(self.timeline) > _MOST_POINTS:
            pairs = zip(self.timeline[::2], self.timeline[1::2], strict=False)
            kept = [max(pair, key=lambda point: point.evidence) for pair in pairs]
            self.timeline, self.point_spacing = [*kept, self.timeline[-1]], 2 * self.point_spacing


def _split(rows: Tensor) -> int | None:
    """Return where the rows' mean changes most, if that is far beyond chance."""
    before = torch.arange(1.0, count := len(rows))
    sums = (rows - rows.mean(0)).cumsum(0)[:-1]
    between = sums.square().sum(1) * count / (before * (count - before))
    # Steps between neighbours give the variance whether or not the mean has changed.
    within = rows.diff(dim=0).square().sum(1).mean() / 2
    split = int(between.argmax()) + 1
    is_clear = between[split - 1] > _CHANGE * within + 1e-6
    return split if is_clear and count - split >= _SHORTEST_PART else None
