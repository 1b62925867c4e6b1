import pytest
import torch
from torch import nn

from selfhealing._internal.registry.lookup import installed
from selfhealing.api.control import Law
from selfhealing.api.retention import Plan
from selfhealing.plugins.attacks.pgd import PGD
from selfhealing.plugins.controllers.gains import Greedy
from selfhealing.plugins.embeddings.pca import PCA
from selfhealing.plugins.trainers.erm import ERM
from selfhealing.testing import Unchecked, assert_conforms, problems

OURS = [
    (kind, name)
    for kind, entries in installed().entries.items()
    for name, entry in entries.items()
    if kind != "claim" and not entry.ref.heavy  # tests/theory runs every claim in full
]
NEED_A_USERS_FILE = {
    ("dynamics", "from-log"),
    *(("model", name) for name in ("factory", "onnx", "pt2", "with-conventions")),
    *(("model", name) for name in ("huggingface", "huggingface-text")),
}


@pytest.mark.parametrize(("kind", "name"), OURS)
def test_every_installed_plugin_conforms(kind, name):
    try:
        assert_conforms(kind, name)
    except Unchecked as reason:
        if "pip install" not in str(reason) and (kind, name) not in NEED_A_USERS_FILE:
            raise
        pytest.skip(str(reason))


class Straying(PGD):
    def propose(self, target, region, labels):
        return (2 * super().propose(target, region, labels) - region.centre).clamp(0, 1)


class Helping(PGD):
    def propose(self, target, region, labels):
        return super().propose(target, region, (labels + 1) % 3) * 0 + region.centre


class Averaging(Law):
    def steer(self, index, state):
        return state - 0.1 * state.mean(0)


class Mixing(Greedy):
    def restore(self, projections, tensors):
        return Averaging(projections)


class Forgetful(nn.Module):
    def __init__(self, mean):
        super().__init__()
        self.mean = mean  # not a buffer

    def forward(self, state):
        return (state + self.mean) / 2


class Unsaved:
    sized = True

    def start(self, site):
        return self

    def update(self, state):
        self.mean = state.mean()

    def projection(self, share):
        return Forgetful(self.mean)

    def restore(self, site, tensors):
        return Forgetful(tensors["mean"])


class Shifted(PCA):
    def restore(self, site, tensors):
        return super().restore(site, {**tensors, "mean": 0 * tensors["mean"]})


class Peeking:
    def fit(self, simulator, classifier):
        everyone = simulator._system.population.users.features.mean()
        return Plan(everyone * torch.ones(simulator.horizon, len(classifier.initial())))


class Leaking(ERM):
    def train(self, model, data):
        super().train(model, data)
        next(model.parameters()).data += 1e-3 * data.test.take()[1][0]


@pytest.mark.parametrize(
    ("kind", "plugin", "advice"),
    [
        ("attack", Straying(), "past the budget 0.3: use region.project"),
        ("attack", Helping(), "check its gradient's sign"),
        ("attack", object(), "give it propose"),
        ("controller", Mixing(), "take no mean, norm or stopping test over axis 0"),
        ("embedding", Unsaved(), "can't be saved and loaded (KeyError: 'mean'): keep all"),
        ("embedding", Shifted(rank=3), "differently after saving and loading"),
        ("policy", Peeking(), "learn only from the observations"),
        ("trainer", Leaking(), "learn from data.train alone"),
    ],
)
def test_a_faulty_plugin_is_told_how_to_mend(kind, plugin, advice):
    assert advice in problems(kind, plugin)[0]
    with pytest.raises(AssertionError):
        assert_conforms(kind, plugin)


def test_the_command_checks_a_local_file(command, tmp_path, monkeypatch):
    monkeypatch.setitem(installed().entries, "corruption", {})
    monkeypatch.setattr(installed(), "sources", {})
    (tmp_path / "mine.py").write_text(
        "import selfhealing as sh\n"
        "class Cut:\n    def apply(self, inputs, bounds): return inputs[1:]\n"
        "@sh.hookimpl\ndef register_corruptions(): yield sh.Ref('cut', Cut)\n"
    )
    status, shown, _ = command("check", tmp_path / "mine.py")
    assert (status, "the inputs' shape" in shown) == (1, True)
    assert command("check", "pca", "--set", "rank=3")[0] == 0
    assert command("check", "factory")[0] == 1  # it couldn't be checked, which is no pass
    assert "did you mean 'pca'" in command("check", "pcaa")[2]
