"""The work on one shard of samples. It depends on its arguments alone, so it can be stored."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing.api.attack import Meter, MinimumNorm
from selfhealing.api.scores import placement
from selfhealing.api.threat import Ball, Corruption
from selfhealing.harness.batches import batch_size_for
from selfhealing.harness.classifier import Classifier
from selfhealing.harness.evaluation.adapt.views import survey
from selfhealing.harness.evaluation.judge import Judge
from selfhealing.harness.evaluation.settings import Evaluation
from selfhealing.harness.evaluation.suite import Suite
from selfhealing.harness.guard import borrowed, seeded
from selfhealing.harness.registry import build, describe
from selfhealing.harness.storage import Record

Threat = Ball | Corruption


def threat_settings(threat: Threat) -> dict[str, Any]:
    """The threat as an experiment file has it."""
    return threat.model_dump() if isinstance(threat, Ball) else describe("corruption", threat)


def threat_name(settings: Mapping[str, Any]) -> str:
    """For example "linf 0.1", or "blur 1.5"."""
    return " ".join(
        f"{each:.4g}" if isinstance(each, float) else str(each) for each in settings.values()
    )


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
        with borrowed(model, self.seed):
            device = placement(model)[0]
            inputs, labels = self.inputs.to(device), self.labels.to(device)
            meter = Meter(self.how.batch_size or batch_size_for(inputs))
            ball = self.threat if isinstance(self.threat, Ball) else Ball(eps=0)
            region = ball.around(inputs, self.how.bounds)
            found = survey(Classifier.probe(model, inputs), ball, region, meter)
            judge = Judge(found.real, region, labels)
            suite = Suite(judge, found, self.how.attacks, self.how.effort)
            columns = self._attacked(suite) if ball.eps else self._unattacked(judge)
            if self.how.rho is not None and isinstance(self.threat, Ball):
                rate = judge.error_rate(draws=max(100, ceil(10 / self.how.rho)))
                columns |= {"error_rate": rate, "probabilistic": rate <= self.how.rho}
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
                "passes": {"forward": meter.forward, "backward": meter.backward},
            }
            return Record(columns, notes)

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
            with seeded(self.seed):  # the same noise for every model
                changed = self.threat.apply(judge.region.centre.clone(), self.how.bounds)
            judge.impose("corruption", changed)
        return {}

    def _minimum_norm(self) -> MinimumNorm | None:
        chosen = [each for each in self.how.attacks or () if isinstance(each, MinimumNorm)]
        return chosen[0] if chosen else build("attack", "fmn") if self.how.curve else None
