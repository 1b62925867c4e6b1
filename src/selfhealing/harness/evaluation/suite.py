"""Attacking one shard of samples: the attacks through each view, then checks on the attacks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from selfhealing.api.attack import Attack, Goal, MinimumNorm, Target
from selfhealing.harness.evaluation.adapt.views import Survey, View
from selfhealing.harness.evaluation.findings import Finding
from selfhealing.harness.evaluation.judge import Judge, guarded, validate_proposals
from selfhealing.harness.registry import build, describe

Effort = Literal["quick", "standard", "thorough"]
_QUERIES = {"quick": 300, "standard": 1500, "thorough": 5000}
_CHECKED, _CHECK_QUERIES, _POLISH_STEPS = 8, 100, 10


@dataclass
class Suite:
    """With `chosen` attacks, only they and transfer count, and the checks merely report."""

    judge: Judge
    survey: Survey
    chosen: Sequence[Attack] | None
    effort: Effort

    def __post_init__(self) -> None:
        self.broken: Counter[str] = Counter()
        """Samples that each stage broke after the earlier ones had failed."""

    @property
    def exact(self) -> Target:
        return self.survey.views[0].target

    def run(self) -> None:
        suspect = not self.survey.sound
        self._gradients(self.survey.views[:1], suspect)
        self.broken["exact survivors"] = len(self.judge.alive)
        suspect = suspect or self._black_box_does_better()
        # That search beats a chosen attack may only mean that the attack is weak.
        masked = suspect and (self.chosen is None or not self.survey.sound)
        self._gradients([v for v in self.survey.views[1:] if masked or v.use != "reserve"], masked)
        self._polish()
        if suspect or (self.effort == "thorough" and self.chosen is None):
            queries = _QUERIES[self.effort] // self.exact.draws
            count = len(self.judge.labels) // (1 if suspect else 10)
            rows = self.judge.nearest_misses(max(4 * _CHECKED, count * (self.chosen is None)))
            self._check("black-box", "square", rows, self._square(rows, queries))

    def unbounded(self) -> None:
        """With a budget that covers every input, a working attack leaves no survivor."""
        rows, region = self.judge.alive[:_CHECKED], self.judge.region
        low, high = region.bounds or (0, 20 * float(region.centre.abs().max()))
        whole = region.size(torch.full_like(region.centre, high - low))
        if len(rows):
            free = Judge(
                self.survey.real, replace(region, radius=whole)[rows], self.judge.labels[rows]
            )
            trial = Suite(
                free,
                self.survey,
                [build("attack", {"name": "cascade", "effort": "quick"})],
                "quick",
            )
            trial._gradients(self.survey.views, suspect=True)
            self.broken["unbounded survivors"] = int((free.right > 0.5).sum())

    def distances(self, attack: MinimumNorm) -> Tensor:
        """The least perturbation that `attack` finds, or infinity. The judge sees it too."""
        judge, region = self.judge, self.judge.region
        nearest = torch.full_like(region.radius, torch.inf)
        rows = (judge.clean >= 0.5).nonzero()[:, 0]
        part, labels, name = region[rows], judge.labels[rows], _name(attack)
        views = [v for v in self.survey.views if v.use == "always" or not self.survey.sound]
        for view in views if len(rows) else ():
            points = guarded(name, partial(attack.nearest, view.target, part, labels))
            points = validate_proposals(name, replace(part, radius=part.radius + torch.inf), points)
            distance, fooled = part.distance(points), judge.outcome(points, labels)[0] < 0.5
            nearest[rows] = nearest[rows].minimum(distance.where(fooled, torch.inf))
            if (inside := fooled & (distance <= part.radius)).any():
                judge.submit(name, rows[inside], points[inside])
        return nearest

    def findings(self) -> list[Finding]:
        """What probing found, and which masking turned out to matter."""
        survey, luck = self.survey, max(1, len(self.judge.labels) // 100)
        doubts = survey.doubts if self.broken["exact survivors"] else []
        shown = [v.finding for v in survey.views if v.finding and self.broken[v.name] > luck]
        return [*survey.findings, *doubts, *shown]

    def _gradients(self, views: Sequence[View], suspect: bool) -> None:
        for view in views:
            for attack in self._attacks(brief=view.use == "briefly" and not suspect):
                if len(rows := self.judge.alive):
                    source = _name(attack) + (f" ({view.name})" if view.name else "")
                    points = self._proposals(attack, view.target, rows)
                    self.broken[view.name] += self.judge.submit(source, rows, points)

    def _attacks(self, brief: bool) -> Sequence[Attack]:
        if self.chosen is not None:
            return () if brief else self.chosen
        cascade = build("attack", {"name": "cascade", "effort": "quick" if brief else self.effort})
        return (
            [cascade, build("attack", "apgd")]
            if self.effort == "thorough" and not brief
            else [cascade]
        )

    def _proposals(self, attack: Attack, target: Target, rows: Tensor) -> Tensor:
        # Indexing copies, so an attack that works in place can't move the judge's own inputs.
        region, labels = self.judge.region[rows], self.judge.labels[rows]
        return guarded(_name(attack), lambda: attack.propose(target, region, labels))

    def _square(self, rows: Tensor, queries: int) -> Tensor:
        if not len(rows):
            return self.judge.points[rows]
        logits = next((v.target for v in self.survey.views if v.name == "logits"), self.exact)
        return self._proposals(
            build("attack", {"name": "square", "queries": queries}), logits, rows
        )

    def _black_box_does_better(self) -> bool:
        """Whether a short random search gets further than the gradient did on many samples."""
        rows = self.judge.nearest_misses(_CHECKED)
        if not len(rows):
            return False
        points, before = self._square(rows, _CHECK_QUERIES), self.judge.margins[rows]
        reached = self.judge.outcome(points, self.judge.labels[rows])[1]
        return bool((reached > before + 0.02 * before.abs()).float().mean() > 0.3)

    def _polish(self) -> None:
        """Frank-Wolfe steps from where the attacks stopped, on the nearest misses."""
        rows = self.judge.nearest_misses(4 * _CHECKED)
        if not len(rows):
            return
        region, labels, points = (
            self.judge.region[rows],
            self.judge.labels[rows],
            self.judge.points[rows],
        )
        rivals = self.exact.scores(points).scatter(1, labels[:, None], -torch.inf).argmax(1)
        for step in range(_POLISH_STEPS):
            _, gradient = self.exact.gradient(points, Goal(labels, rivals))
            points = points.lerp(region.furthest(gradient), 1 / (step + 2))
        self._check("polish", "polish", rows, points)

    def _check(self, stage: str, source: str, rows: Tensor, points: Tensor) -> None:
        if not len(rows):
            return
        if self.chosen is None:
            self.broken[stage] += self.judge.submit(source, rows, points)
        else:
            right = self.judge.outcome(points, self.judge.labels[rows])[0]
            self.broken[stage] += int((self.judge.right[rows] - right >= 0.5).sum())


def _name(attack: object) -> str:
    return str(describe("attack", attack)["name"]).rpartition(":")[2].rpartition(".")[2]
