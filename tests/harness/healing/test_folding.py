"""Control that is folded into a layer's weights gives what control through hooks does."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import selfhealing as sh
from selfhealing._internal.torch.state import seeded
from selfhealing.harness.healing.folding import Step
from selfhealing.harness.healing.rollout import bind


class Awkward(nn.Module):
    """Some of its layers can take a fold, and the others only seem to."""

    def __init__(self):
        super().__init__()
        for name in ("plain", "forked", "changed", "tied", "twin", "both", "bare"):
            self.add_module(name, nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"))
            self.add_module(f"{name}_norm", nn.BatchNorm2d(4, affine=name != "bare"))
        self.twin.weight = self.tied.weight
        self.grouped = nn.Conv2d(4, 4, 1, groups=2)
        self.rescaled = nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1))
        self.line, self.dense = nn.Conv1d(4, 6, 1, bias=False), nn.Linear(6, 5)
        self.head = nn.Linear(5, 3)

    def forward(self, x):
        x = self.plain_norm(self.plain(x)).relu_()
        x = self.forked_norm(fork := self.forked(x)) + fork
        x = self.changed_norm(self.changed(x).add_(x))
        x = self.twin_norm(self.twin(self.tied_norm(self.tied(x)).tanh()))
        x = self.both_norm(self.both(x))
        x = self.rescaled(self.grouped(self.bare_norm(self.bare(x)).tanh()))
        return self.head(self.dense(self.line(x.flatten(2)).mT).mean(1))


SITES = [f"{name}_norm" for name in ("plain", "forked", "changed", "tied", "both", "bare")]
SITES += ["input", "twin", "both", "grouped", "rescaled", "line", "dense"]


@pytest.fixture(scope="module")
def fitted():
    with seeded(0):
        model, x = Awkward(), torch.rand(64, 4, 5, 5)
        for name, weight in model.named_parameters():
            weight.data.normal_(1 if "norm" in name else 0, 0.7)
        for _ in range(30):  # which sets the running statistics
            model(x)
    options = {"threat": {"eps": 0.1}, "trainer": {"epochs": 1}, "sites": SITES}
    data = x, torch.arange(64) % 3
    healed = sh.heal(model.eval(), data, embedding={"name": "residual", "rank": 1}, **options)
    with seeded(0):
        for each in healed.law.projections:
            moved = {name: 0.2 * torch.randn_like(w) for name, w in each.named_parameters()}
            each.load_state_dict(moved, strict=False)
    return healed, x


def through_hooks(healed, x):
    return healed.law(bind(healed.model, healed.sites, [x], {}))


def test_only_a_layer_that_feeds_its_site_alone_takes_a_fold(fitted):
    folded = [fitted[0].sites[index].name for index in fitted[0].folds.places]
    assert folded == ["plain_norm", "both", "bare_norm", "line", "dense"]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_scores_and_gradients_are_those_through_hooks(fitted, training, layout):
    found = []
    for run in (nn.Module.__call__, through_hooks):
        healed, x = copy.deepcopy(fitted[0]).double(), fitted[1].double().requires_grad_()
        healed.model.to(memory_format=layout)
        healed.law.requires_grad_(training).train(training)
        weights = list(healed.law.projections.parameters()) * training
        scores = run(healed, x)
        slopes = torch.autograd.grad(scores.square().sum(), [x, *weights])
        found.append([scores, *slopes, *healed.law.state_dict().values()])
    torch.testing.assert_close(*found)
    assert (found[0][0] - healed.model(x)).abs().max() > 0.05


def test_a_later_change_to_the_model_and_a_hook_on_it_both_count(fitted):
    healed, x = copy.deepcopy(fitted[0]), fitted[1]
    before = healed(x)
    healed.model.plain.weight.data.mul_(2)
    healed.model.bare.register_forward_hook(lambda _module, _args, output: output.relu())
    torch.testing.assert_close(healed(x), through_hooks(healed, x), atol=1e-4, rtol=0)
    assert (healed(x) - before).abs().max() > 0.01


class Skipping:
    def __init__(self, model):
        vars(self).update(model._modules, plain_norm=nn.Identity())


def test_a_folded_site_that_is_skipped_is_an_error(fitted):
    healed = copy.deepcopy(fitted[0])
    healed.model.forward = lambda x: Awkward.forward(Skipping(healed.model), x)
    with pytest.raises(sh.InputError, match="'plain_norm' didn't act"):
        healed(fitted[1])


@pytest.mark.parametrize(
    "change",
    [
        lambda healed: healed.model.plain.weight.detach().numpy().fill(0.1),
        lambda healed: healed.model.line.weight.data.neg_(),
        lambda healed: healed.model.plain_norm.running_var.data.mul_(9),
        lambda healed: setattr(healed.model.plain_norm, "eps", 50.0),
        lambda healed: setattr(healed.model, "plain", nn.Conv2d(4, 4, 1)),
        lambda healed: setattr(healed.model.plain_norm, "forward", torch.tanh),
        lambda healed: prune.l1_unstructured(healed.model.plain, "weight", 0.9),
        lambda healed: healed.law.load_state_dict({"projections.1.shift": torch.ones(4)}, False),
    ],
)
@torch.no_grad()
def test_weights_are_folded_once_and_again_after_any_change(fitted, change, monkeypatch):
    healed, x, folds = copy.deepcopy(fitted[0]), fitted[1], []
    monkeypatch.setattr(
        Step, "folded", lambda step, fold=Step.folded: folds.append(1) or fold(step)
    )
    before = [healed(x) for _ in range(3)][-1]
    assert len(folds) == len(healed.folds.places)
    change(healed)
    torch.testing.assert_close(healed(x), through_hooks(healed, x), atol=1e-3, rtol=1e-4)
    assert (healed(x) - before).abs().max() > 0.01


@pytest.mark.slow
def test_an_export_has_the_folded_weights_and_leaves_the_model_alone(fitted, tmp_path):
    whole, x = copy.deepcopy(fitted[0]), fitted[1]
    whole.law.projections = whole.law.projections[1:]  # the input's site would prevent folding
    healed = sh.Healed(whole.model, whole.sites[1:], whole.law, whole.recipe)
    before = healed.model(x)
    sh.export(healed, tmp_path / "healed.pt2", x)
    program = torch.export.load(tmp_path / "healed.pt2")
    torch.testing.assert_close(program.module()(x), healed(x), atol=1e-3, rtol=1e-4)
    assert sum("batch_norm" in str(node.target) for node in program.graph.nodes) == 5  # of 7
    assert healed.model(x).equal(before)


def test_an_export_folds_a_published_models_own_normalisation(tmp_path):
    layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2)
    layers[1].running_mean += 2
    model, x = (
        sh.pretrained(nn.Sequential(*layers).eval(), mean=0.5, std=0.2),
        torch.rand(99, 1, 4, 4),
    )
    embedding, trainer = {"name": "residual", "form": "affine"}, {"name": "pgd-at", "epochs": 1}
    healed = sh.heal(
        model, x, sites=["1"], embedding=embedding, eps=0.1, trainer=trainer, task="classes"
    )
    assert healed.folds.places
    sh.export(healed, tmp_path / "healed.pt2", x)
    found = torch.export.load(tmp_path / "healed.pt2").module()(x)
    torch.testing.assert_close(found, healed(x), atol=1e-4, rtol=1e-4)
