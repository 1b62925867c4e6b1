"""Healing costs no more than is allowed, drops no argument, and leaves the model as it was."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import selfhealing as sh
from selfhealing.api.options import Plugin
from selfhealing.plugins.trainers.adversarial import PGDTraining

RANK = {"name": "pca", "rank": 8}
SHORT = {"eps": 0.1, "trainer": {"epochs": 1}}
pytestmark = pytest.mark.filterwarnings("ignore:with the settings that were given")


def accuracy(model, samples):
    x, y = samples.take()
    return float((model(x).argmax(1) == y).float().mean())


@pytest.mark.parametrize("options", [SHORT, {"embedding": RANK}], ids=["folded", "hooked"])
def test_case_81_threads_get_the_answers_of_one_over_a_model_in_training_mode(
    deep, digits, options
):
    model, x = copy.deepcopy(deep).train(), digits.test.take(slice(8))[0]
    healed = sh.heal(model, digits.train.part(slice(100)), **options)
    state, alone = copy.deepcopy(model.state_dict()), healed(x)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(torch.no_grad()(healed), [x] * 200))
    assert all(each.allclose(alone, atol=1e-5) for each in answers)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(each.training and "forward" not in vars(each) for each in model.modules())


@pytest.mark.parametrize(("max_drop", "allowed"), [(None, 0.15), (0.03, 0.03)])
def test_case_82_training_that_harms_is_taken_back(mlp, digits, max_drop, allowed):
    rough = {"eps": 0.5, "trainer": {"name": "pgd-at", "epochs": 2, "learning_rate": 0.02}}
    unbound = sh.heal(mlp, digits.train, **rough, max_drop=0.99)
    assert accuracy(mlp, digits.test) - accuracy(unbound, digits.test) > 0.25
    with pytest.warns(UserWarning, match="of its training is kept"):
        healed = sh.heal(mlp, digits.train, **rough, max_drop=max_drop)
    lost = accuracy(mlp, digits.test) - accuracy(healed, digits.test)
    assert lost <= allowed
    assert healed.summary()["drop"] == pytest.approx(lost, abs=0.06)
    assert 0 < healed.summary()["trained"] < 1
    assert "clean accuracy lost" in repr(healed)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fixed",
    [
        {"embedding": {"name": "pca", "rank": 2}},
        {"smoothing": {"sigma": 2}, "trainer": {"epochs": 1}},
    ],
)
def test_case_82_a_size_that_the_user_fixed_has_its_cost_stated_and_max_drop_binds(
    mlp, digits, fixed
):
    with pytest.warns(UserWarning, match="healing costs"):
        healed = sh.heal(mlp, digits.train, **fixed)
    lost = accuracy(mlp, digits.test) - accuracy(healed, digits.test)
    assert healed.summary()["drop"] == pytest.approx(lost, abs=0.12)
    with pytest.raises(sh.InputError, match=r"max_drop allows 5\.0%"):
        sh.heal(mlp, digits.train, **fixed, max_drop=0.05)


class Silent(Plugin):
    def train(self, model, data):
        pass


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"eps": 0.1, "trainer": "erm"}, "would ignore the threat"),
        ({"eps": 0.1, "trainer": Silent()}, "would ignore the threat"),
        ({"eps": 0.1, "trainer": {"eps": 0.2}}, "a budget of its own"),
        ({"eps": 0.1, "trainer": {"norm": "l2"}}, "a budget of its own"),
        ({"eps": 0.1, "trainer": PGDTraining(eps=0.2)}, "a budget of its own"),
        ({"threat": "blur", "trainer": {"eps": 0.2}}, "a budget of its own"),
        ({"threat": "blur", "trainer": {"name": "pgd-at", "eps": 0.2}}, "a budget of its own"),
        ({"threat": {"eps": 0.1, "target": 3}}, "no target"),
        ({"eps": 0.1, "threat": "blur"}, "either eps or a threat"),
        ({"norm": "l2", "threat": {"eps": 0.1}}, "norm goes with eps"),
        ({"eps": 0.1, "minutes": 1, "trainer": {"minutes": 2}}, "minutes differ"),
        ({"embedding": RANK, "bounds": (0, 0.5)}, "outside the bounds"),
    ],
)
def test_case_84_a_conflict_is_refused(mlp, digits, given, cause):
    with pytest.raises(sh.InputError, match=cause):
        sh.heal(mlp, digits.train, **given)


def test_norm_and_eps_spell_a_threat_as_in_evaluate(mlp, digits):
    data, short = digits.train.take(slice(100)), {"epochs": 1}
    first = sh.heal(mlp, data, norm="l2", eps="1/2", trainer=short)
    second = sh.heal(mlp, data, threat={"norm": "l2", "eps": 0.5}, trainer=short)
    assert first(data[0]).equal(second(data[0]))


class Serving(nn.Module):
    def __init__(self, inner, recompute=None):
        super().__init__()
        self.inner, self.recompute, self.threshold = inner, recompute, 0.5

    def forward(self, x):
        if self.recompute is None:
            return self.inner(x)
        return checkpoint(self.inner, x, use_reentrant=self.recompute)

    def predict(self, x):
        return self(x).argmax(1)

    def sure(self, x):
        return self.forward(x).softmax(1).amax(1) > self.threshold

    def set_threshold(self, value):
        self.threshold = value

    def shortcut(self, x):
        return self.inner(x)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
def test_case_86_sites_under_gradient_checkpointing_are_refused_by_name(mlp, digits, reentrant):
    model = Serving(mlp, reentrant)
    with pytest.raises(sh.InputError, match="gradient checkpointing"):
        sh.heal(model, digits.train, **SHORT)
    assert (
        sh.heal(model, digits.train, sites=["input"], embedding=RANK).describe()[0].endswith("64")
    )


@pytest.mark.parametrize("options", [SHORT, {"embedding": RANK}])
def test_case_86_data_parallel_gives_what_its_module_does(deep, digits, options, device, tmp_path):
    model, (x, y) = copy.deepcopy(deep).to(device), digits.train.take(slice(100))
    plain, parallel = (sh.heal(m, (x, y), **options) for m in (model, nn.DataParallel(model)))
    assert [f"module.{site.name}" for site in plain.sites[1:]] == [
        s.name for s in parallel.sites[1:]
    ]
    torch.testing.assert_close(parallel(x.to(device)), plain(x.to(device)), atol=0.05, rtol=0)
    sh.export(parallel, tmp_path / "healed.pt2", x)


@pytest.mark.slow
def test_case_86_a_model_that_is_pruned_after_healing_runs_compiles_and_exports(
    deep, digits, tmp_path
):
    model, x = copy.deepcopy(deep), digits.test.take(slice(9))[0]
    healed = sh.heal(model, digits.train.part(slice(100)), **SHORT)
    prune.l1_unstructured(model.stem, "weight", 0.5)
    found = healed(x)
    sh.export(healed, tmp_path / "healed.pt2", x)
    torch.compiler.reset()
    others = [
        torch.export.load(tmp_path / "healed.pt2").module()(x),
        torch.compile(healed, backend="eager")(x),
    ]
    prune.remove(model.stem, "weight")
    for other in (*others, healed(x)):
        torch.testing.assert_close(other, found, atol=1e-4, rtol=0)


def test_case_87_attributes_are_reachable_and_methods_run_under_control(mlp, digits):
    model, x = Serving(mlp), digits.test.take()[0]
    healed = sh.heal(model, digits.train, embedding={"name": "pca", "rank": 3})
    assert healed.predict(x).equal(healed(x).argmax(1))
    assert not healed.predict(x).equal(model.predict(x))
    healed.set_threshold(0.9)
    assert healed.threshold == model.threshold == 0.9
    assert healed.sure(x).equal(healed(x).softmax(1).amax(1) > 0.9)
    with pytest.raises(sh.InputError, match=r"shortcut runs .* without the controller"):
        healed.shortcut(x)
    assert not hasattr(healed, "absent")
    behind = sh.heal(sh.pretrained(model, mean=0, std=1), digits.train, embedding=RANK)
    assert behind.threshold == 0.9
    with pytest.raises(sh.InputError, match="knows nothing of the preprocessing"):
        behind.predict(x)


def test_save_replaces_a_controller_and_nothing_else(mlp, digits, tmp_path):
    healed = sh.heal(mlp, digits.train, embedding=RANK)
    safetensors.torch.save_file(mlp.state_dict(), weights := tmp_path / "model.safetensors")
    with pytest.raises(sh.InputError, match="holds something else"):
        sh.save(healed, weights)
    torch.testing.assert_close(safetensors.torch.load_file(weights), dict(mlp.state_dict()))
    for _ in range(2):
        sh.save(healed, tmp_path / "controller")
