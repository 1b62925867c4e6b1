"""The work on one shard of samples. It depends on its arguments alone, so it can be stored."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing.api.attack import Meter, MinimumNorm
from selfhealing.api.scores import placement
from selfhealing.api.threat import Ball, Corruption
from selfhealing.harness.classifier import Classifier
from selfhealing.harness.evaluation.adapt.views import Survey, survey
from selfhealing.harness.evaluation.judge import Judge
from selfhealing.harness.evaluation.settings import Evaluation
from selfhealing.harness.evaluation.suite import Suite
from selfhealing.harness.guard import borrowed, seeded
from selfhealing.harness.registry import build
from selfhealing.harness.storage import Record

Threat = Ball | Corruption
_PROBED = 24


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
            classifier = Classifier.probe(model, inputs)
            fitting = (2**21 if device.type == "cpu" else 2**24) // inputs[0].numel()
            meter = Meter(
                self.how.batch_size or max(4, min(128 if device.type == "cpu" else 512, fitting))
            )
            ball = self.threat if isinstance(self.threat, Ball) else Ball(eps=0)
            region = ball.around(inputs, self.how.bounds)
            probed = torch.randperm(len(inputs))[: max(2, min(_PROBED, meter.batch_size))]
            found = survey(classifier, ball, region[probed.to(device)], meter)
            if not isinstance(self.threat, Ball):
                region = Ball(eps=torch.finfo(torch.float32).max).around(inputs, self.how.bounds)
            judge = Judge(found.real, region, labels)
            columns, notes = self._run(judge, found)
            robust, predictions = judge.final()
            columns |= {"clean": judge.clean, "prediction": judge.predictions}
            columns |= {"robust": robust.minimum(columns.get("oblivious", robust))}
            columns |= {"adversarial_prediction": predictions, "margin": judge.margins}
            columns |= {"distance": region.distance(judge.points), "adversarial": judge.points}
            passes = {"forward": meter.forward, "backward": meter.backward}
            return Record(columns, {**notes, "sources": judge.sources, "passes": passes})

    def _run(self, judge: Judge, found: Survey) -> tuple[dict[str, Tensor], dict[str, Any]]:
        everyone = torch.arange(len(judge.labels), device=judge.labels.device)
        columns: dict[str, Tensor] = {}
        suite = Suite(judge, found, self.how.attacks, self.how.effort)
        if not isinstance(self.threat, Ball):
            with seeded(self.seed):  # the same noise for every model
                changed = self.threat.apply(judge.region.centre.clone(), self.how.bounds)
            judge.submit(
                "corruption", everyone, changed.clamp(*self.how.bounds or (-torch.inf, None))
            )
        elif self.threat.eps:
            suite.run()
        if self.transferred is not None:
            points = self.transferred.to(judge.points)
            attacked = isinstance(self.threat, Ball) and self.threat.eps > 0
            right = judge.outcome(points, judge.labels)[0] if attacked else judge.right
            columns["oblivious"] = right.minimum(judge.clean)
            suite.broken["transfer"] = judge.submit("transfer", everyone, points)
        if found.views:
            suite.unbounded()
            if minimal := self._minimum_norm():
                columns["min_distance"] = suite.distances(minimal)
        findings = [*found.findings, *(found.doubts if suite.broken["exact survivors"] else ())]
        noticed = max(1, len(everyone) // 100)
        findings += [v.finding for v in found.views if v.finding and suite.broken[v.name] > noticed]
        return columns, {"broken": suite.broken, "findings": [asdict(each) for each in findings]}

    def _minimum_norm(self) -> MinimumNorm | None:
        chosen = [each for each in self.how.attacks or () if isinstance(each, MinimumNorm)]
        return chosen[0] if chosen else build("attack", "fmn") if self.how.curve else None
