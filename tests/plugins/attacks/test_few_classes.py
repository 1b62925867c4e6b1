"""Attacks that aim at the best few wrong classes also work where there are only one or two."""

import pytest
from stand_ins import Apply
from torch import nn

import selfhealing as sh


@pytest.mark.parametrize(
    "attack",
    [
        "cascade",
        "pgd",
        {"name": "apgd", "steps": 20},
        "fmn",
        {"name": "square", "queries": 300},
        "autoattack",
    ],
)
@pytest.mark.parametrize("classes", [2, 3])
def test_every_attack_runs_with_few_classes(mlp, digits, classes, attack):
    if attack == "autoattack":
        pytest.importorskip("pyautoattack")
    x, y = digits.test.take()
    model = nn.Sequential(mlp, Apply(lambda scores: scores[:, :classes]))
    result = sh.evaluate(
        model, (x[y < classes][:12], y[y < classes][:12]), eps=0.45, attacks=[attack]
    )
    assert result.robust.value == 0 < result.clean.value
