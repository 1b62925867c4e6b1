"""The planted-example test (Zimmermann et al., 2022): can the attacks find what is known to exist?

For one sample at a time, the model's last layer is replaced by a readout that is right on many
random points of the region, and wrong on one point of its edge. All else about the model stays, so
whatever hides adversarial inputs from the attacks hides this one too.

It takes up to 20 samples of each shard, and 512 random points for each. `result.planted` is the
share that the attacks found. Below 95%, the result is untrusted. The diagnostic also says how many
of them 200 random guesses found: if that is nearly all, the test was too easy to show much. A model
with no visible last layer gets the readout on its scores, which is an easier test.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from selfhealing._internal.models.scorer import Scorer
from selfhealing._internal.torch.precision import rounded
from selfhealing.api.attack import Target
from selfhealing.api.errors import InputError
from selfhealing.api.modality import Evidence
from selfhealing.api.tasks import Classes
from selfhealing.api.threat import Region
from selfhealing.harness.evaluation.judge import Judge
from selfhealing.harness.evaluation.suite.default_suite import Suite
from selfhealing.harness.healing.hooks import hooked

_SAMPLES, _GUESSES = 20, 200
_INNER, _EDGE = 512, 16
"""The random points that the readout must get right, and the candidates for the planted one."""
_HARDNESS = 0.9
"""Where the boundary lies, from the furthest random point (0) to the planted one (1)."""


class _Planted(nn.Module):
    """The model with `readout` in place of its last linear layer or, if it shows none, after it."""

    def __init__(self, model: Scorer) -> None:
        super().__init__()
        self.model, self.scores = model.model, model
        self.readout: Callable[[Tensor, Tensor], Tensor] = lambda features, scores: scores
        widths = (model.classes, 1) if model.classes == 2 else (model.classes,)
        heads = [m for m in self.modules() if isinstance(m, nn.Linear) and m.out_features in widths]
        self.heads = heads[-1:]

    def forward(self, inputs: Tensor) -> Any:
        if not self.heads:
            return self.readout(scores := self.scores(inputs), scores)
        with hooked({self.heads[0]: lambda args, scores: self.readout(args[0].flatten(1), scores)}):
            return self.model(inputs)


def planted_test(
    suite: Suite, make_suite: Callable[[nn.Module, Region, Judge], Suite], evidence: Evidence
) -> None:
    """Add to `evidence` how many examples were planted, found, and hit by random guesses."""
    judge = suite.judge
    if judge.labels.ndim > 1:
        raise InputError("planted needs one class per sample")
    model = _Planted(cast(Scorer, suite.survey.real.forward))
    hits = torch.full_like(judge.right, torch.nan)
    evidence.counts["planted"] += 0  # so that a test which plants nothing is reported
    for row in torch.randperm(len(hits))[:_SAMPLES].tolist():
        region = suite.region[row : row + 1]
        scorer = Target(Scorer.probe(model, region.centre), judge.counter)
        if (point := _plant(model, scorer, region)) is None:
            continue
        label = torch.zeros_like(judge.labels[:1])
        side_judge = Judge(
            replace(scorer, criterion=Classes()),
            judge.validate,
            region.centre,
            label,
            suite.survey.real.draws > 1,
        )
        if side_judge.clean.right < 0.5 or side_judge.outcome(point, label).right >= 0.5:
            continue
        guesses = _on_the_edge(region, _GUESSES)
        make_suite(model, region, side_judge).run()
        hits[row] = float(side_judge.right < 0.5)
        evidence.counts["planted"] += 1
        evidence.counts["planted found"] += int(hits[row])
        evidence.counts["guessed"] += int(scorer.scores(guesses).argmax(1).any())
    evidence.columns["planted"] = hits


def _plant(model: _Planted, scorer: Target, region: Region) -> Tensor | None:
    """Fit the readout by linear discriminant analysis, and return the planted point."""
    seen: list[Tensor] = []

    def watch(features: Tensor, scores: Tensor) -> Tensor:
        seen[:] = [features.detach().cpu().double()]
        return scores

    def features(points: Tensor) -> Tensor:
        parts = []
        for part in points.split(scorer.counter.batch_size):
            scorer(part)
            parts.append(seen[0][: len(part)])
        return torch.cat(parts)

    model.readout, edge = watch, _on_the_edge(region, _EDGE if model.heads else _GUESSES)
    inner = region[torch.zeros(_INNER, dtype=torch.long)].resized(0.95).uniform()
    inner, outer = features(torch.cat([region.centre, inner])), features(edge)
    mean = inner.mean(0)
    centred = inner - mean
    # The ridge solution, from the samples' own products, since features may far outnumber them.
    gram = centred @ centred.T
    ridge = 1e-3 * gram.trace() / min(centred.shape) + 1e-300
    pulled = torch.linalg.solve(gram + ridge * torch.eye(len(gram)), centred @ (outer - mean).T)
    weights = outer - mean - pulled.T @ centred
    peaks, rest = ((outer - mean) * weights).sum(1), (centred @ weights.T).amax(0)
    best = int((peaks / rest.clamp(min=1e-300)).argmax())
    if peaks[best] <= rest[best]:
        return None
    level = float(rest[best].lerp(peaks[best], _HARDNESS))

    def readout(features: Tensor, scores: Tensor) -> Tensor:
        wide = features.to(torch.promote_types(features.dtype, torch.float32))
        along = (wide - rounded(mean, wide)) @ rounded(weights[best] / level, wide)
        # Class 0 is right and class 1 wrong. The lead at the clean input is about 5 logits.
        changed = torch.full_like(scores.flatten(1), -30)
        changed[:, 0] = 0
        changed[:, min(1, changed.shape[1] - 1)] = 5 * (along - 1)
        return changed.view_as(scores)

    model.readout = readout
    return edge[best : best + 1]


def _on_the_edge(region: Region, count: int) -> Tensor:
    copies = region[torch.zeros(count, dtype=torch.long)]
    return copies.furthest(torch.randn_like(copies.centre))
