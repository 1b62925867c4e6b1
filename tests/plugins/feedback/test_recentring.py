"""Recentring of inner states, against its equation and on a model that it must help."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import selfhealing as sh
from selfhealing._internal.torch.state import seeded
from selfhealing.api.control import Site
from selfhealing.plugins.feedback import effort
from selfhealing.plugins.feedback.recentring import recentred, recentred_sites
from selfhealing.plugins.feedback.statistics import Statistics

SITE = Site("block", features=3, grid=(4, 5), feature_axis=1)


def test_a_features_mean_is_clipped_to_the_usual_range():
    states = torch.randn(300, 20, 3) + torch.randn(300, 1, 3) * torch.tensor([0.1, 1, 5]) + 2
    fit = Statistics().start(SITE)
    fit.update(states)
    damaged = states[:50] + 3 * torch.randn(50, 1, 3)
    strength = torch.rand(50)
    result = recentred(damaged, fit.projection(1.0), strength)

    usual, before = states.mean(1).numpy(), damaged.mean(1).numpy()
    clipped = before.clip(*(usual.mean(0) + sign * 1.5 * usual.std(0) for sign in (-1, 1)))
    shift = strength.numpy()[:, None] * (clipped - before)
    np.testing.assert_allclose(result, damaged.numpy() + shift[:, None], atol=1e-3)
    assert 0.2 < (clipped == before).mean() < 0.8


@pytest.mark.parametrize(
    ("count", "chosen"), [(1, [0]), (5, [0, 1, 2, 3]), (13, [0, 3, 6, 9]), (0, [])]
)
def test_the_sites_spread_over_the_earlier_blocks(count, chosen):
    blocks = [replace(SITE, name=str(number)) for number in range(count)]
    assert [int(site.name) for site in recentred_sites(blocks)] == chosen


class Halves(nn.Module):
    """Says which half is brighter, but is misled by a mean that clean pictures never vary in."""

    def __init__(self):
        super().__init__()
        self.cells, self.head = nn.Sequential(nn.Conv2d(1, 1, 4, 4)), nn.Linear(16, 2, bias=False)
        self.cells[0].weight.data.fill_(1 / 16), self.cells[0].bias.data.fill_(-0.5)
        upper = 4.0 * (torch.arange(16) < 8)
        self.head.weight.data = torch.stack([upper, -upper])

    def forward(self, x):
        return self.head(self.cells(x).flatten(1))


def halves(count):
    labels = torch.arange(count) % 2
    sign = (1 - 2 * labels).view(-1, 1, 1, 1) * (1 - 2 * (torch.arange(16) >= 8))[:, None]
    return 0.5 + 0.05 * sign + 0.02 * torch.randn(count, 1, 16, 16), labels


@pytest.fixture(scope="module")
def healed():
    """Its one correction can't change a picture's mean, so any gain is recentring's."""
    with pytest.MonkeyPatch.context() as patch, seeded(0):
        patch.setattr(effort, "_corrections_work", lambda _: effort.Work(200, 200, 1))
        return sh.heal(
            Halves().eval(),
            halves(400),
            controller={"name": "feedback", "corrections": ["despeckle"], "steering": False},
            disturbances=lambda x: x + 0.3 * torch.rand(len(x), 1, 1, 1),
            max_drop=0.05,
        )


def test_it_wins_back_what_no_correction_can(healed):
    x, y = halves(100)
    assert healed.model(x + 0.25).argmax(1).eq(y).sum() == 50
    assert healed(x + 0.25).argmax(1).eq(y).sum() > 95
    assert all("recentring" in line for line in healed.describe(x + 0.25))


def test_a_clean_picture_beside_a_damaged_one_keeps_its_answer(healed):
    x = halves(40)[0]
    x[::2] += 0.25
    alone = healed.corrected(x).recentring == 0
    assert alone[1::2].sum() >= 17
    assert healed(x)[alone].equal(healed.model(x)[alone])


def test_it_is_saved_and_exported(healed, tmp_path):
    x = halves(4)[0] + torch.tensor([0, 0.1, 0.2, 0.3]).view(-1, 1, 1, 1)
    sh.save(healed, tmp_path / "controller.safetensors")
    assert sh.load(tmp_path / "controller.safetensors", healed.model)(x).equal(healed(x))
    sh.export(healed, tmp_path / "healed.pt2", halves(2)[0])
    torch.testing.assert_close(torch.export.load(tmp_path / "healed.pt2").module()(x), healed(x))
