"""A threat and a modality from outside the package, in one file each."""

import json

import pytest
import torch
from torch import nn

import selfhealing as sh
from selfhealing._internal.registry.lookup import installed

THREAT = """
import torch
import selfhealing as sh
from selfhealing.api.norms import Sparse
from selfhealing.api.options import Plugin
from selfhealing.api.threat import Region

class Rows(Sparse):
    def size(self, vectors):
        return (vectors != 0).any(3).any(1).sum(1).to(vectors.dtype)

    def support(self, gains, radius):
        best = gains.sum((1, 3)).argmax(1)
        return torch.eye(gains.shape[2])[best][:, None, :, None]

class Stripe(Plugin):
    def around(self, inputs, bounds):
        return Region(inputs, Rows("rows"), torch.ones(len(inputs)), bounds)

@sh.hookimpl
def register_threats():
    yield sh.Ref("stripe", Stripe)
"""
MODALITY = """
import torch
import selfhealing as sh
from selfhealing.api.data import Listed, Samples, Splits
from selfhealing.api.modality import Evidence, Modality
from selfhealing.api.options import Plugin

BALLOTS = [[1] * ayes + [0] * noes for ayes in range(5) for noes in range(5) if ayes != noes]

class Majority(torch.nn.Module):
    def forward(self, ballots):
        return torch.tensor([[each.count(0) + 0.5, each.count(1)] for each in ballots])

class Ballots(Modality):
    @classmethod
    def accepts(cls, model):
        return isinstance(model, Majority)

    def scorer(self, model, inputs):
        return model

    def validate_proposals(self, threat, source, originals, proposals):
        if any(len(a) - len(b) > threat.lost for a, b in zip(originals, proposals)):
            raise sh.AttackError("too many votes are lost")
        return proposals

    def search(self, model, threat, judge, seed):
        for cut in (slice(threat.lost, None), slice(-threat.lost)):
            rows = judge.alive
            judge.submit("losing votes", rows, [judge.inputs[row][cut] for row in rows])
        return Evidence()

class Lose(Plugin):
    lost: int

class Election(Plugin):
    trained: bool = True

    def build(self, data):
        return Majority()

    def load(self):
        labels = torch.tensor([2 * sum(each) > len(each) for each in BALLOTS])
        samples = Samples.of(Listed(BALLOTS), labels)
        return Splits(samples, samples, ("no", "aye"))

@sh.hookimpl
def register_modalities():
    yield sh.Ref("ballots", Ballots)

@sh.hookimpl
def register_threats():
    yield sh.Ref("lose", Lose)

@sh.hookimpl
def register_datasets():
    yield sh.Ref("election", Election)

@sh.hookimpl
def register_models():
    yield sh.Ref("majority", Election)
"""


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    for kind, entries in installed().entries.items():
        monkeypatch.setitem(installed().entries, kind, dict(entries))
    monkeypatch.setattr(installed(), "sources", {})


@pytest.mark.slow
def test_a_threat_with_a_norm_of_its_own_finds_the_closed_form(tmp_path):
    (tmp_path / "stripe.py").write_text(THREAT)
    installed().add_file(tmp_path / "stripe.py")
    x, model = torch.rand(100, 1, 16, 2), nn.Sequential(nn.Flatten(), nn.Linear(32, 1))
    scores, weight = model(x)[:, 0].detach(), model[1].weight.detach().view(16, 2)
    slopes = -scores.sign().view(-1, 1, 1) * weight
    reach = torch.maximum(slopes * (1 - x[:, 0]), -slopes * x[:, 0]).sum(2).amax(1)
    result = sh.evaluate(model, (x, scores > 0), threat="stripe")
    assert result.samples["robust"].tolist() == (scores.abs() > reach).tolist()
    assert 0 < result.robust.value < 1


def test_a_modality_runs_from_an_experiment_file(tmp_path, command):
    (tmp_path / "ballots.py").write_text(MODALITY)
    (tmp_path / "exp.toml").write_text(
        "plugins = ['ballots.py']\ndata = 'election'\nmodel = 'majority'\ndefences = []\n"
        "curve = false\n"
        "threats = [{name = 'lose', lost = 2}]"
    )
    status, shown, stderr = command("run", tmp_path / "exp.toml", "--out", tmp_path / "o", "--json")
    assert status == 0, stderr
    (row,) = json.loads(shown)["rows"]
    leads = [(a - n, a, n) for a in range(5) for n in range(5) if a != n]
    safe = sum(lead > 2 if lead > 0 else max(n - 2, 0) >= a for lead, a, n in leads)
    assert (row["clean"]["value"], row["robust"]["value"]) == (1, safe / len(leads))


OWN_READER = """
from selfhealing.api.modality import ModelAndData

class Polls(Ballots):
    default_threats = (1,)

    @classmethod
    def accepts_dataset(cls, dataset):
        return dataset is Election

    @classmethod
    def experiment_model(cls, spec):
        return Election()

    @classmethod
    def experiment_threat(cls, spec):
        return Lose(lost=spec)

    @classmethod
    def load_experiment(cls, experiment, device, cache):
        return ModelAndData(Majority(), experiment.data.load(), cls(), (), "losing votes")

@sh.hookimpl
def register_modalities():
    yield sh.Ref("polls", Polls)
"""


def test_a_modality_that_accepts_the_data_set_reads_the_experiment(tmp_path, command):
    (tmp_path / "polls.py").write_text(MODALITY + OWN_READER)
    (tmp_path / "exp.toml").write_text(
        "plugins = ['polls.py']\ndata = 'election'\nmodel = 'majority'\ndefences = []"
    )
    status, shown, stderr = command("run", tmp_path / "exp.toml", "--out", tmp_path / "o", "--json")
    assert status == 0, stderr
    (row,) = json.loads(shown)["rows"]
    assert row["threat"] == {"name": "lose", "lost": 1}
    # A tie goes to the noes, so only the four ballots that the ayes lead by one can be turned.
    assert row["robust"]["value"] == 16 / 20
