"""Multi-label tasks: mean average precision in place of accuracy (Section 3.5.5).

No sample is simply right or wrong, so each keeps the input of highest loss. Intervals and the
paired test come from resampling the samples.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from selfhealing.api.attack import PassCounter
from selfhealing.api.errors import InputError
from selfhealing.api.scores import margin, placement
from selfhealing.api.threat import Ball
from selfhealing.harness.batches import batch_size_for
from selfhealing.harness.classifier import Classifier
from selfhealing.harness.evaluation.adapt.views import survey
from selfhealing.harness.evaluation.judge import guarded, validate_proposals
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.evaluation.shards import Shard
from selfhealing.harness.guard import frozen
from selfhealing.harness.registry import build, describe
from selfhealing.harness.stats import CONFIDENCE, Share
from selfhealing.harness.storage import Record

_RESAMPLES = 400
_STEPS = {"quick": 20, "standard": 50, "thorough": 200}


def attack_labels(shard: Shard, model: nn.Module) -> Record:
    """PGD on the summed binary cross-entropy, through every view, and transfer."""
    attacks = shard.how.attacks or [
        build("attack", {"name": "pgd", "steps": _STEPS[shard.how.effort]})
    ]
    if others := {describe("attack", each)["name"] for each in attacks} & {
        "cascade",
        "apgd",
        "fmn",
        "square",
        "autoattack",
    }:
        raise InputError(f"{min(others)} needs one class per sample: multi-label data takes pgd")
    with frozen(model, shard.seed):
        inputs, labels = (t.to(placement(model)[0]) for t in (shard.inputs, shard.labels))
        ball = shard.threat if isinstance(shard.threat, Ball) else Ball(eps=0)
        region, counter = (
            ball.around(inputs, shard.how.bounds),
            PassCounter(shard.how.batch_size or batch_size_for(inputs)),
        )
        found = survey(Classifier.probe(model, inputs), ball, region, counter)
        columns = {"clean": found.real.scores(inputs)}
        proposals = [
            validate_proposals(
                "pgd",
                region,
                guarded(
                    "pgd",
                    partial(each.propose, view.target, region[torch.arange(len(inputs))], labels),
                ),
            )
            for view in found.views
            if view.use != "reserve" or not found.sound
            for each in attacks
        ]
        worst = inputs if isinstance(shard.threat, Ball) else shard.corrupted(inputs)
        if shard.transferred is not None:
            proposals.append(shard.transferred.to(inputs))
            columns["oblivious"] = found.real.scores(proposals[-1])
        losses = torch.stack([margin(found.real.scores(x), labels) for x in (worst, *proposals)])
        worst = torch.stack([worst, *proposals])[
            losses.nan_to_num(torch.inf).argmax(0), torch.arange(len(inputs))
        ]
        columns |= {"robust": found.real.scores(worst), "adversarial": worst}
        notes = {
            "findings": [asdict(each) for each in (*found.findings, *found.doubts)],
            "broken": {},
        }
        return Record(
            columns, {**notes, "passes": {"forward": counter.forward, "backward": counter.backward}}
        )


def mean_average_precision(labels: Tensor, scores: Tensor) -> Callable[[NDArray[np.int64]], float]:
    """The mean, over classes that occur, of average precision on the given rows.

    It equals scikit-learn's, but sorts once for all resamples.
    """
    ranked, order = scores.nan_to_num(-torch.inf).sort(0, descending=True)
    hits = labels.gather(0, order).double()
    last_tied = (
        torch.searchsorted((-ranked).T.contiguous(), (-ranked).T.contiguous(), right=True).T - 1
    )

    def on(rows: NDArray[np.int64]) -> float:
        weights = torch.bincount(torch.as_tensor(rows), minlength=len(labels))[order]
        found = weights * hits
        precision = (found.cumsum(0) / weights.cumsum(0).clamp(min=1)).gather(0, last_tied)
        return float(((found * precision).sum(0) / found.sum(0)).nanmean().nan_to_num())

    return on


@dataclass(frozen=True, eq=False, repr=False)
class MultiLabelResult(Result):
    """Its shares are mean average precision. Its table holds each sample's scores."""

    measure = "mean average precision"

    def _precision(self, name: str) -> Callable[[NDArray[np.int64]], float]:
        def stacked(column: str) -> Tensor:
            return torch.tensor(self.samples[column].tolist())

        # The highest losses needn't give the lowest precision, and robust is the worst case.
        names = (
            [name]
            if name != "robust"
            else [n for n in ("clean", "oblivious", "robust") if n in self.samples]
        )
        measures = [mean_average_precision(stacked("label"), stacked(each)) for each in names]
        return lambda rows: min(measure(rows) for measure in measures)

    def _interval(self, statistic: Callable[[NDArray[np.int64]], float]) -> Share:
        rows = np.arange(len(self.samples))
        drawn = np.random.default_rng(0).choice(rows, (_RESAMPLES, len(rows)))
        tail = (1 - CONFIDENCE) / 2
        low, high = np.quantile([statistic(each) for each in drawn], [tail, 1 - tail]).tolist()
        value = statistic(rows)
        return Share(value, min(low, value), max(high, value), len(rows))

    def _share(self, name: str) -> Share:
        return self._interval(self._precision(name))

    @property
    def comparison(self) -> None:
        """McNemar's test needs right and wrong answers. The verdict has a paired interval."""

    def _change(self, baseline: Result) -> tuple[int, str]:
        assert isinstance(baseline, MultiLabelResult)
        after, before = self._precision("robust"), baseline._precision("robust")
        gain = self._interval(lambda rows: after(rows) - before(rows))
        return (gain.low > 0) - (gain.high < 0), f"changed by {gain} (paired bootstrap)"
