"""The work on one shard of samples. It depends on its arguments alone, so it can be stored."""

from dataclasses import asdict, dataclass, replace
from math import ceil

import torch
from torch import Tensor, nn

from selfhealing.api.attack import MinimumNorm, PassCounter, Target
from selfhealing.api.scores import placement
from selfhealing.api.threat import Ball, Region
from selfhealing.harness.batches import batch_size_for
from selfhealing.harness.classifier import Classifier
from selfhealing.harness.evaluation.adapt.views import Survey, survey
from selfhealing.harness.evaluation.judge import Judge
from selfhealing.harness.evaluation.settings import Evaluation
from selfhealing.harness.evaluation.suite import Suite
from selfhealing.harness.guard import frozen, seeded
from selfhealing.harness.healing.smoothed import ABSTAIN, Smoothed
from selfhealing.harness.registry import build
from selfhealing.harness.storage import Record
from selfhealing.harness.threats import Threat


def shard_size(inputs: Tensor) -> int:
    """Up to 512 samples and about 32 MiB, which bounds the attacks' own memory."""
    return max(16, min(512, 2**23 // inputs[0].numel()))


@dataclass(frozen=True)
class Shard:
    """Some samples under one threat."""

    inputs: Tensor
    labels: Tensor
    transferred: Tensor | None
    """The worst inputs for the undefended model."""
    threat: Threat
    how: Evaluation
    seed: int

    def attack(self, model: nn.Module) -> Record:
        with frozen(model, self.seed):
            device = placement(model)[0]
            inputs, labels = self.inputs.to(device), self.labels.to(device)
            counter = PassCounter(self.how.batch_size or batch_size_for(inputs))
            ball = self.threat if isinstance(self.threat, Ball) else Ball(eps=0)
            region = ball.around(inputs, self.how.bounds)
            found = _survey(model, ball, region, counter)
            judge = Judge(found.real, region, labels)
            suite = Suite(judge, found, self.how.attacks, self.how.effort)
            columns = self._attacked(suite) if ball.eps else self._unattacked(judge)
            if self.how.rho is not None and isinstance(self.threat, Ball):
                rate = judge.error_rate(draws=max(100, ceil(10 / self.how.rho)))
                columns |= {"error_rate": rate, "probabilistic": rate <= self.how.rho}
            if isinstance(model, Smoothed) and isinstance(self.threat, Ball):
                columns |= _certificates(model, ball, inputs, labels)
            robust, predictions = judge.final()
            if self.transferred is not None:
                robust = robust.minimum(columns.setdefault("oblivious", robust))
            columns |= {
                "prediction": judge.predictions,
                "clean": judge.clean,
                "robust": robust,
                "adversarial_prediction": predictions,
                "margin": judge.margins,
                "distance": region.distance(judge.points),
                "adversarial": judge.points,
            }
            notes = {
                "sources": judge.sources,
                "broken": suite.broken,
                "findings": [asdict(finding) for finding in suite.findings()],
                "passes": {"forward": counter.forward, "backward": counter.backward},
            }
            return Record(columns, notes)

    def corrupted(self, inputs: Tensor) -> Tensor:
        """The corrupted inputs, with the same noise for every model."""
        assert not isinstance(self.threat, Ball)
        with seeded(self.seed):
            changed = self.threat.apply(inputs.clone(), self.how.bounds)
        return changed if self.how.bounds is None else changed.clamp(*self.how.bounds)

    def _attacked(self, suite: Suite) -> dict[str, Tensor]:
        judge, columns = suite.judge, {}
        suite.run()
        if minimal := self._minimum_norm():
            columns["min_distance"] = suite.distances(minimal)
        if self.transferred is not None:
            points = self.transferred.to(judge.points)
            columns["oblivious"] = judge.outcome(points, judge.labels)[0].minimum(judge.clean)
            everyone = torch.arange(len(points), device=points.device)
            suite.broken["transfer"] = judge.submit("transfer", everyone, points)
        if minimal:
            known = judge.region.distance(judge.points).where(judge.right < 0.5, torch.inf)
            columns["min_distance"] = (
                columns["min_distance"].minimum(known).where(judge.clean >= 0.5, 0)
            )
        suite.unbounded()
        return columns

    def _unattacked(self, judge: Judge) -> dict[str, Tensor]:
        if not isinstance(self.threat, Ball):
            judge.impose("corruption", self.corrupted(judge.region.centre))
        return {}

    def _minimum_norm(self) -> MinimumNorm | None:
        chosen = [each for each in self.how.attacks or () if isinstance(each, MinimumNorm)]
        return chosen[0] if chosen else build("attack", "fmn") if self.how.curve else None


def _survey(model: nn.Module, ball: Ball, region: Region, counter: PassCounter) -> Survey:
    """A smoothed model is attacked through its noisy voter, and judged by its vote."""
    real = Classifier.probe(model, region.centre)
    if not isinstance(model, Smoothed):
        return survey(real, ball, region, counter)
    found = survey(Classifier.probe(model.voter, region.centre), ball, region, counter)
    findings = [each for each in found.findings if each.code != "randomness"]
    return replace(found, real=Target(real, counter), findings=findings)


def _certificates(model: Smoothed, ball: Ball, inputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """The proven L2 radius of each right answer, and whether it covers the threat's ball."""
    classes, radii = model.certify(inputs)
    longest = ball.eps * (inputs[0].numel() ** 0.5 if ball.norm == "linf" else 1)
    radii = radii * (classes == labels)
    return {
        "certified": radii > longest,
        "certified_radius": radii,
        "abstained": classes == ABSTAIN,
    }
