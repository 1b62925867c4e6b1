"""The baselines, against torch's own training mode and optimiser."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import selfhealing as sh
from selfhealing._internal.registry.defences import defended
from selfhealing._internal.registry.lookup import build
from selfhealing.api.data import Samples, Splits
from selfhealing.plugins.defences import memo
from selfhealing.testing import problems, toys


@pytest.fixture
def model():
    torch.manual_seed(0)
    first = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()
    found = nn.Sequential(*first, nn.Linear(144, 6), nn.LayerNorm(6), nn.Linear(6, 3))
    found(3 * torch.rand(20, 1, 8, 8))  # which moves the running statistics
    return found.eval()


def made(model, name, **options):
    return defended(build("defence", {"name": name, **options}), model, toys.pictures(), 0)


def with_slope(module, x):
    scores = module(x := x.clone().requires_grad_())
    return scores, torch.autograd.grad(scores[0, 0], x)[0]


@pytest.mark.parametrize("name", ["batch-norm", "tent"])
def test_scores_and_an_attackers_gradient_are_those_of_training_mode(model, name):
    x = torch.rand(9, 1, 8, 8)
    ours = with_slope(made(model, name, prior=0), x)
    torch.testing.assert_close(ours, with_slope(model.train(), x), atol=1e-4, rtol=1e-4)


def test_the_prior_counts_as_samples():
    layer, x = nn.BatchNorm1d(1, eps=1e-12).eval(), torch.tensor([[2.0], [6.0]])
    # Six samples of mean 0 and variance 1, with two of mean 4 and variance 4.
    torch.testing.assert_close(made(layer, "batch-norm", prior=6)(x), (x - 1) / 1.75**0.5)
    torch.testing.assert_close(made(layer, "batch-norm", prior=0)(x[:1]), x[:1])


@pytest.mark.parametrize("episodic", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_tent_is_adam_on_the_entropy(model, episodic, mode):
    ours = made(model, "tent", learning_rate=0.05, steps=2, episodic=episodic, prior=0)
    theirs = None
    for x in torch.rand(3, 16, 1, 8, 8):
        if episodic or theirs is None:
            theirs = deepcopy(model).train()
            optimiser = torch.optim.Adam([*theirs[1].parameters(), *theirs[5].parameters()], 0.05)
        for _ in range(2):
            optimiser.zero_grad()
            torch.distributions.Categorical(
                logits=(scores := theirs(x))
            ).entropy().mean().backward()
            optimiser.step()
        with mode():
            found = ours(x.clone())
        torch.testing.assert_close(found, theirs(x) if episodic else scores, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "options", "code"),
    [
        ("batch-norm", {}, "batch-dependence"),
        ("tent", {"episodic": True}, "batch-dependence"),
        ("tent", {}, "stateful"),
    ],
)
def test_an_adapting_model_is_not_trusted_and_is_put_back(model, name, options, code):
    module = made(model, name, **options)
    before = deepcopy(module.state_dict())
    result = sh.evaluate(module, toys.pictures().test.take(), threat="blur")
    assert code in [each.code for each in result.diagnostics if not each.trusted]
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)


def test_memo_is_one_step_on_the_entropy_of_the_mean_answer(monkeypatch):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 3)).eval()
    x = torch.rand(2, 1, 8, 8)
    monkeypatch.setattr(memo, "_random_crops", lambda one, _: torch.cat([one, one.flip(3)]))
    expected = []
    for one in x.split(1):
        own = deepcopy(model)
        mean = own(torch.cat([one, one.flip(3)])).softmax(1).mean(0)
        torch.distributions.Categorical(mean).entropy().backward()
        torch.optim.SGD(own.parameters(), 0.5).step()
        expected.append(own(one))
    torch.testing.assert_close(made(model, "memo", learning_rate=0.5)(x), torch.cat(expected))


def test_fine_tuning_moves_every_weight_of_a_copy(model):
    before = deepcopy(model.requires_grad_(False))
    tuned = made(model, "fine-tuning", trainer={"epochs": 1})
    assert not any(map(torch.equal, tuned.parameters(), before.parameters()))
    assert tuned[1].running_mean.equal(before[1].running_mean)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize(
    ("defence", "advice"),
    [
        (object(), "a function of (model, data)"),
        (lambda model, data: None, "must return a torch.nn.Module"),
        (lambda model, data: nn.Sequential(model, nn.Linear(3, 2)), "the model's scores"),
        (lambda model, data: nn.Sequential(model, Counting()), "in buffers"),
    ],
)
def test_a_faulty_defence_is_told_how_to_mend(defence, advice):
    assert advice in problems("defence", defence)[0]


@pytest.mark.parametrize("shape", [(3, 9, 12), (1, 9, 12), (9, 12)])
def test_jpeg_is_pillows_and_passes_the_gradient_on(shape, tmp_path):
    pixels = torch.randint(256, (2, *shape), dtype=torch.uint8)
    samples = Samples.of(x := pixels / 127.5 - 1, torch.arange(2))
    data = Splits(samples, samples, ("a", "b"), (-1, 1))
    module = defended(build("defence", {"name": "jpeg", "quality": 40}), nn.Identity(), data, 0)
    plain = pixels[1].reshape(-1, 9, 12).permute(1, 2, 0).squeeze().numpy()
    Image.fromarray(plain).save(tmp_path / "a.jpg", quality=40)
    found = module(x.requires_grad_())
    shown = found[1].detach().reshape(-1, 9, 12).permute(1, 2, 0).squeeze()
    assert (shown + 1) * 127.5 == pytest.approx(
        np.asarray(Image.open(tmp_path / "a.jpg")), abs=1e-3
    )
    assert torch.autograd.grad(found.sum(), x)[0].eq(1).all()
