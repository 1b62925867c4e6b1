"""A modality from outside the package, in one file, that is both healed and evaluated."""

import json

import pytest
import torch

import selfhealing as sh
from selfhealing._internal.registry.lookup import installed

BASKETS = """
import torch
import selfhealing as sh
from selfhealing.api.data import Listed, Samples, Splits
from selfhealing.api.modality import Evidence, Modality
from selfhealing.api.options import Plugin
from selfhealing.healers import Healer

ITEMS = ["apple", "nail", "junk"]
CLEAN = [["apple"] * a + ["nail"] * n for a in range(5) for n in range(5) if a != n]
LABELS = [int(each.count("nail") > each.count("apple")) for each in CLEAN]

class Counts(torch.nn.Module):
    def forward(self, baskets):
        return torch.tensor([[float(each.count(item)) for item in ITEMS] for each in baskets])

class Shop(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.counts, self.head = Counts(), torch.nn.Linear(3, 2, bias=False)
        self.head.weight.data = torch.tensor([[1.0, 0, 0], [0, 1, 9]])

    def forward(self, baskets):
        return self.head(self.counts(baskets))

class BasketHealer(Healer):
    def completed(self, settings):
        return super().completed({"sites": ["counts"], **settings})

class Baskets(Modality):
    @classmethod
    def accepts(cls, model):
        return isinstance(model, Shop)

    def healer(self):
        return BasketHealer(self)

    def scorer(self, model, inputs):
        return model

    def validate_proposals(self, threat, source, originals, proposals):
        return proposals

    def search(self, model, threat, judge, seed):
        if len(rows := judge.alive):
            judge.submit("adding", rows, [[*judge.inputs[row], threat.item] for row in rows])
        return Evidence()

class Add(Plugin):
    item: str = "junk"

class Store(Plugin):
    trained: bool = True

    def build(self, data):
        return Shop()

    def load(self):
        samples = Samples.of(Listed(CLEAN), torch.tensor(LABELS))
        return Splits(samples, samples, ("food", "tools"))

@sh.hookimpl
def register_modalities():
    yield sh.Ref("baskets", Baskets)

@sh.hookimpl
def register_threats():
    yield sh.Ref("add", Add)

@sh.hookimpl
def register_datasets():
    yield sh.Ref("store", Store)

@sh.hookimpl
def register_models():
    yield sh.Ref("shop", Store)
"""


@pytest.fixture(autouse=True)
def _plugin(tmp_path, monkeypatch):
    for kind, entries in installed().entries.items():
        monkeypatch.setitem(installed().entries, kind, dict(entries))
    monkeypatch.setattr(installed(), "sources", {})
    (tmp_path / "baskets.py").write_text(BASKETS)


def test_it_is_healed_saved_and_evaluated_from_python(tmp_path):
    """No clean basket holds junk, so the projection removes it. Junk makes any basket `tools`."""
    installed().add_file(tmp_path / "baskets.py")
    store = installed().find("dataset", "store").load()()
    model, (baskets, labels) = store.build(None), store.load().train.take()
    fitted = sh.heal(model, (baskets, labels), embedding={"name": "pca", "rank": 2})
    sh.save(fitted, tmp_path / "controller")
    healed = sh.load(tmp_path / "controller", model)
    torch.testing.assert_close(healed([["apple", "junk"]]), model([["apple"]]), atol=0.02, rtol=0)
    result = sh.evaluate(healed, (baskets, labels), threat="add")
    assert (result.baseline.robust.value, result.robust.value) == (0.5, 1)


def test_it_is_healed_and_evaluated_from_an_experiment_file(tmp_path, command):
    (tmp_path / "exp.toml").write_text(
        "plugins = ['baskets.py']\ndata = 'store'\nmodel = 'shop'\nthreats = ['add']\n"
        "defences = [{sites = ['counts'], embedding = {name = 'pca', rank = 2}}]"
    )
    status, shown, stderr = command("run", tmp_path / "exp.toml", "--out", tmp_path / "o", "--json")
    assert status == 0, stderr
    assert [row["robust"]["value"] for row in json.loads(shown)["rows"]] == [0.5, 1]
