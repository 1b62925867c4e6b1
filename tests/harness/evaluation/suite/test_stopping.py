"""How long the default suite goes on with a kind of attack, and on which samples."""

import pytest
import torch

from selfhealing.api.attack import Target
from selfhealing.api.threat import Ball
from selfhealing.harness.evaluation.judge import Judge
from selfhealing.harness.evaluation.suite import trials
from selfhealing.harness.evaluation.suite.default_suite import Suite
from selfhealing.harness.evaluation.suite.views import Survey


@pytest.mark.parametrize(("early", "lucky_round"), [([38, 39], 2), ([38, 39], 3), ([], 1)])
def test_restarts_go_on_as_far_out_as_their_kind_has_broken_samples(early, lucky_round):
    """A restart gains nothing until it is lucky, so its gains alone would end the search."""
    gaps = torch.arange(1.0, 101)[:, None] / 100
    model = Target(lambda x: torch.cat([x, torch.zeros_like(x)], 1))
    labels, region = torch.zeros(100).long(), Ball(eps=2).around(gaps, None)
    judge = Judge(model, lambda _source, _own, points: points, gaps, labels)

    def propose(batch):
        falling = {0: early, lucky_round: [35, 60]}.get(batch.round, [])
        return batch.best.masked_fill(torch.isin(batch.region.centre, gaps[falling]), -0.001)

    suite = Suite(judge, region, Survey(model), None, "standard")
    suite._pursue(trials.Contender("restarts", trials.SOFTENED, propose, everyone=True))
    assert (judge.right == 0).nonzero()[:, 0].tolist() == ([35, *early] if early else [])
