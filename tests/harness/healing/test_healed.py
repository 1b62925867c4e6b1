"""A healed model serves in place of its model, and leaves that model as it was."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import selfhealing as sh

RANK = {"name": "pca", "rank": 8}
SHORT = {"eps": 0.1, "trainer": {"epochs": 1}}
pytestmark = pytest.mark.filterwarnings("ignore:with the settings that were given")


@pytest.mark.parametrize("options", [SHORT, {"embedding": RANK}], ids=["folded", "hooked"])
def test_threads_get_the_answers_of_one_over_a_model_in_training_mode(deep, digits, options):
    model, x = copy.deepcopy(deep).train(), digits.test.take(slice(8))[0]
    healed = sh.heal(model, digits.train.part(slice(100)), **options)
    state, alone = copy.deepcopy(model.state_dict()), healed(x)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(torch.no_grad()(healed), [x] * 200))
    assert all(each.allclose(alone, atol=1e-5) for each in answers)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(each.training and "forward" not in vars(each) for each in model.modules())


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
def test_sites_under_gradient_checkpointing_are_refused_by_name(mlp, digits, reentrant):
    model = Serving(mlp, reentrant)
    with pytest.raises(sh.InputError, match="gradient checkpointing"):
        sh.heal(model, digits.train, **SHORT)
    assert (
        sh.heal(model, digits.train, sites=["input"], embedding=RANK).describe()[0].endswith("64")
    )


@pytest.mark.parametrize("options", [SHORT, {"embedding": RANK}])
def test_data_parallel_gives_what_its_module_does(deep, digits, options, device, tmp_path):
    model, (x, y) = copy.deepcopy(deep).to(device), digits.train.take(slice(100))
    plain, parallel = (sh.heal(m, (x, y), **options) for m in (model, nn.DataParallel(model)))
    assert [f"module.{site.name}" for site in plain.sites[1:]] == [
        s.name for s in parallel.sites[1:]
    ]
    torch.testing.assert_close(parallel(x.to(device)), plain(x.to(device)), atol=0.05, rtol=0)
    sh.export(parallel, tmp_path / "healed.pt2", x)


@pytest.mark.slow
def test_a_model_that_is_pruned_after_healing_runs_compiles_and_exports(deep, digits, tmp_path):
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


def test_attributes_are_reachable_and_methods_run_under_control(mlp, digits):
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
