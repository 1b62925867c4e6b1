import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score
from torch import nn

import selfhealing as sh
from selfhealing.api.tasks import SeveralLabels


def test_average_precision_equals_scikit_learns_with_ties_and_repeats():
    labels, scores = torch.rand(80, 4) < 0.3, torch.randn(80, 4).round(decimals=1)
    measure = SeveralLabels().aggregate(labels.long(), scores)
    for rows in (np.arange(80), np.random.default_rng(0).choice(80, 80)):
        assert measure(torch.tensor(rows)) == pytest.approx(
            average_precision_score(labels[rows], scores[rows])
        )


def test_pgd_finds_the_closed_form_when_each_label_reads_its_own_feature():
    x = torch.rand(150, 3) * 0.6 + 0.2
    model, y = nn.Linear(3, 3), (x > 0.5).long()
    model.weight.data, model.bias.data = 10 * torch.eye(3), torch.full((3,), -5.0)
    result = sh.evaluate(
        sh.heal(model, (x, y), embedding={"name": "pca", "rank": 3}), (x, y), eps=0.1
    )
    expected = average_precision_score(y, x - 0.1 * (2 * y - 1))
    assert result.clean.value == 1
    assert result.robust.low < result.robust.value == pytest.approx(expected, abs=1e-6)
    assert "no significant difference: robust mean average precision" in result.verdict
    with pytest.raises(sh.InputError, match="is for the task classes"):
        sh.evaluate(model, (x, y), eps=0.1, attacks=["fmn"])
