"""On fresh clean data, healing costs no more than it states, for any class and any output."""

import warnings

import pandas as pd
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional

import selfhealing as sh
from selfhealing._internal.torch.state import seeded

FRESH = 20_000
QUICK = {"samples": 6000}
RANK = {"name": "pca", "rank": 4}


class Network(nn.Module):
    """It fills gaps with zeros. With `amount`, it also returns an amount from a second head."""

    def __init__(self, features, classes, amount=False):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(features, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU())
        self.head, self.second = nn.Linear(32, classes), nn.Linear(32, 1) if amount else None

    def forward(self, x):
        state = self.body(x.nan_to_num())
        if self.second is None:
            return self.head(state)
        return {"logits": self.head(state), "amount": self.second(state)[:, 0]}


def scores_of(output):
    return output["logits"] if isinstance(output, dict) else output


def problem(seed, rows, rare=False, amount=False):
    """A trained model, its training rows, and fresh rows. The columns are correlated."""
    with seeded(seed):
        x = torch.randn(rows + FRESH, 4) @ torch.randn(4, 10) + 0.3 * torch.randn(rows + FRESH, 10)
        x = (x - x.amin(0)) / (x.amax(0) - x.amin(0))
        signal = (x - x.mean(0)) @ torch.randn(10, 3)
        signal = signal / signal.std(0) + 0.1 * torch.randn_like(signal)
        y = (signal[:, 0] > signal[:, 0].quantile(0.97)).long() if rare else signal.argmax(1)
        amounts = 10 * (x - 0.5)[:, :3].sum(1)
        model = Network(10, int(y.max()) + 1, amount)
        optimiser = torch.optim.Adam(model.parameters(), 0.02, fused=True)
        for step in range(400):
            batch = torch.randint(rows, (128,))
            loss = functional.cross_entropy(scores_of(output := model(x[batch])), y[batch])
            if amount:
                loss = loss + functional.mse_loss(output["amount"], amounts[batch])
            loss.backward()
            optimiser.param_groups[0]["lr"] = 0.02 * (1 - step / 400)
            optimiser.step()
            optimiser.zero_grad()
    return model.eval().requires_grad_(False), (x[:rows], y[:rows]), (x[rows:], y[rows:])


def quietly_healed(*args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sh.heal(*args, **options)


WAYS = {
    "feedback": ({"trainer": QUICK}, 0.01, 0.05),
    "subspace": ({"embedding": "pca", "sites": ["input"]}, 0.02, 0.1),
    "threat": ({"eps": 0.08, "trainer": {"epochs": 1}, "sites": ["input"]}, 0.15, 0.45),
}
"""The arguments, the default `max_drop`, and a loss that no class may exceed."""
SHAPES = {
    "a rare class": {"rows": 4000, "rare": True},
    "two outputs": {"rows": 2000, "amount": True},
    "few rows": {"rows": 600},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_the_true_fall_is_within_the_stated_bound(way, shape, seed):
    model, train, (x, y) = problem(seed, **SHAPES[shape])
    options, max_drop, class_limit = WAYS[way]
    healed = quietly_healed(model, train, seed=seed, **options)
    with torch.no_grad():
        before, after = model(x), healed(x)
    lost = scores_of(before).argmax(1).eq(y).float() - scores_of(after).argmax(1).eq(y).float()
    class_falls = [float(lost[y == label].mean()) for label in y.unique()]
    assert lost.mean() <= max_drop
    assert max(class_falls) <= class_limit
    if shape == "two outputs":
        change = (after["amount"] - before["amount"]).abs().mean() / before["amount"].std()
        assert change <= max_drop
    stated = healed.summary()
    assert lost.mean() <= stated["drop_bound"] <= max_drop
    assert max(class_falls) <= stated["class_drop_bound"]
    if shape == "two outputs" and stated["drop_bound"]:
        assert change <= stated["output_change_bound"] <= max_drop

    gaps = x[:500].clone()
    gaps[::2, 3], gaps[2::4, 5] = torch.nan, torch.nan
    with torch.no_grad():
        mixed, alone = scores_of(healed(gaps)), scores_of(model(gaps))
    torch.testing.assert_close(mixed[::2], alone[::2])
    torch.testing.assert_close(mixed[1::2], scores_of(after)[1:500:2], atol=1e-3, rtol=1e-3)


def drifted(x):
    return x + torch.linspace(-0.3, 0.3, 10)


@pytest.fixture(scope="module")
def two_heads():
    model, train, (x, y) = problem(0, 2000, amount=True)
    return sh.heal(model, train, disturbances=drifted, trainer=QUICK), x[:2000], y[:2000]


def test_every_output_is_repaired_and_clean_samples_keep_their_own_answers(two_heads):
    healed, x, y = two_heads
    clean, damaged, repaired = healed.model(x), healed.model(drifted(x)), healed(drifted(x))
    right = [output["logits"].argmax(1).eq(y).float().mean() for output in (damaged, repaired)]
    errors = [(output["amount"] - clean["amount"]).abs().mean() for output in (damaged, repaired)]
    assert right[1] > right[0] + 0.1
    assert errors[1] < errors[0] / 4
    untouched = healed(x)["logits"].eq(clean["logits"]).all(1).float().mean()
    assert untouched > 0.75
    assert untouched == pytest.approx(1 - healed.summary()["controlled"], abs=0.05)


@pytest.mark.parametrize("suffix", [".pt2", pytest.param(".onnx", marks=pytest.mark.slow)])
def test_an_export_has_every_output_and_leaves_gaps_to_the_model(two_heads, suffix, tmp_path):
    healed, x, _ = two_heads
    sh.export(healed, file := tmp_path / f"healed{suffix}", x, detect=True)
    x = torch.cat([x[:3], drifted(x[:3])])
    x[5, 2] = torch.nan
    if suffix == ".pt2":
        found = torch.export.load(file).module()(x)
    else:
        session = pytest.importorskip("onnxruntime").InferenceSession(file)
        names = [output.name for output in session.get_outputs()]
        values = map(torch.from_numpy, session.run(None, {"input": x.numpy()}))
        found = dict(zip(names, values, strict=True))
    expected = {**healed(x), "p_value": healed.detect(x)}
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=1e-3)
    torch.testing.assert_close(found["logits"][5], healed.model(x)["logits"][5])


@pytest.mark.parametrize("controller", ["riccati", "lqr", "pmp"])
def test_a_sample_with_a_gap_passes_every_site_uncontrolled(controller):
    model, train, (x, _) = problem(0, 600)
    options = {"embedding": RANK, "controller": controller, "sites": ["input", "body.0"]}
    healed = quietly_healed(model, train, **options)
    complete, x = healed(x[:6]), x[:6].clone()
    x[0, 0], x[1, 1] = torch.nan, -torch.inf
    torch.testing.assert_close(healed(x)[0], model(x)[0])
    torch.testing.assert_close(healed(x)[2:], complete[2:], atol=1e-3, rtol=1e-3)


def test_detect_takes_data_as_heal_does(two_heads):
    healed, x, y = two_heads
    expected = healed.detect(x[:300])
    rows = torch.utils.data.TensorDataset(x[:300], y[:300])
    for data in (x[:300].double(), x[:300].numpy(), pd.DataFrame(x[:300].double().numpy()), rows):
        torch.testing.assert_close(healed.detect(data), expected, atol=0.01, rtol=0)
    assert healed.detect(torch.full((1, 10), torch.nan)) < 0.01
    with pytest.raises(sh.InputError, match="must be numbers"):
        healed.detect(pd.DataFrame({"name": ["a", "b"]}))


def test_detect_says_how_many_samples_it_needs():
    model, (x, y), (fresh, _) = problem(0, 600)
    with pytest.warns(UserWarning, match="give about 598 distinct samples"):
        healed = sh.heal(model, (x[:30], y[:30]))
    with pytest.raises(sh.InputError, match="at least 40 distinct samples"):
        healed.detect(fresh)
    healed = quietly_healed(model, (x[:40], y[:40]))
    assert healed(fresh).equal(model(fresh))
    assert (healed.detect(fresh[:50] + 3) <= 0.05).all()


def test_detect_holds_its_level_after_a_fit_on_repeated_samples(mlp, digits):
    # The level holds for samples like the fitted ones, and the test digits have other writers.
    (x, y), (fresh, _) = (part.take() for part in digits.train.split(100, seed=0))
    healed = quietly_healed(mlp, (x.repeat(10, 1, 1, 1), y.repeat(10)))
    alarms = (healed.detect(fresh) <= 0.05).float().mean()
    # Two of the 51 ranks raise an alarm, so the rate is drawn from this distribution.
    assert alarms <= stats.beta.ppf(0.99, 2, 49)


def unlabelled_models():
    def network(outputs, *last):
        return nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, outputs), *last)

    yield "one amount", network(1)
    yield "three amounts", network(3)
    yield "an embedding", network(64)
    yield "a normalised embedding", network(64, nn.LayerNorm(64))
    yield "rectified features", network(16, nn.ReLU())
    yield "several labels", network(5, nn.Sigmoid())


@pytest.mark.parametrize("options", [{}, {"eps": 0.1}, {"embedding": "pca"}])
def test_without_labels_only_class_scores_are_taken_for_them(options):
    for _, model in unlabelled_models():
        with pytest.raises(sh.InputError, match="may be amounts or an embedding"):
            sh.heal(model, torch.rand(700, 10), **options)


def test_a_classifier_needs_no_labels_or_else_its_task(mlp, digits):
    x, brief = torch.rand(50, 10), {"trainer": {"samples": 64}}
    for last in (nn.Softmax(1), nn.LogSoftmax(1)):
        assert quietly_healed(nn.Sequential(nn.Linear(10, 3), last), x, **brief).sites
    assert quietly_healed(nn.Sequential(nn.Linear(10, 1), nn.Sigmoid()), x, **brief).sites
    assert quietly_healed(nn.Sequential(nn.Linear(10, 1)), x, task="classes", **brief).sites
    assert quietly_healed(problem(0, 600, rare=True)[0], x, **brief).sites
    with pytest.raises(sh.InputError, match=r"task is 'masks', but .* show classes"):
        sh.heal(mlp, digits.train, task="masks")


def test_a_weak_published_classifier_needs_no_labels(real_models, real_data):
    from benchmarks.subjects import Published

    real_data("cifar10-200.npz")
    model, samples = Published("cifar-cnn-a-adv.pth", "linf", 0, 0).load()
    assert quietly_healed(model, samples.take()[0], trainer={"samples": 64}).sites


@pytest.mark.parametrize("left_over", [2, 3, 4])
def test_training_takes_whatever_the_last_batch_holds(left_over):
    model, train, _ = problem(0, 600)
    healed = quietly_healed(model, train, trainer={"samples": 32 + left_over})
    assert healed.summary()["samples_seen"] == 64


def test_an_allowance_that_keeps_little_of_the_gain_says_what_a_larger_one_would_give():
    """Nothing tells a damaged row from a clean one, so to repair one is to spoil the other."""
    x = torch.randn(3000, 2)
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].weight.data, model[0].bias.data = torch.tensor([[4.0, 0], [-4, 0]]), torch.zeros(2)
    options = {"disturbances": lambda rows: rows + torch.tensor([0.8, 0.8])}
    options["trainer"] = {**QUICK, "clean_share": 0}
    with pytest.warns(UserWarning, match=r"With max_drop=0\.\d+ it would reach") as caught:
        tight = sh.heal(model, x, max_drop=0.004, **options)
    offered = float(str(caught[0].message).split("max_drop=")[1].split()[0])
    loose = sh.heal(model, x, max_drop=1.5 * offered, **options)
    assert loose.summary()["disturbed_after"] > tight.summary()["disturbed_after"] + 0.02


@pytest.mark.parametrize(
    "options",
    [{"trainer": {"samples": 320}}, {"eps": 0.05, "trainer": {"epochs": 1}}],
    ids=["feedback", "threat"],
)
def test_batch_size_limits_every_pass_and_leaves_the_training_as_it_was(options):
    model, (x, y), _ = problem(0, 600)
    sizes, data = [], (x[:200], y[:200])
    with model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0]))):
        small = quietly_healed(model, data, batch_size=4, max_drop=0.3, **options)
    assert max(sizes) == 4
    usual = quietly_healed(model, data, max_drop=0.3, **options)
    assert small.summary()["samples_seen"] == usual.summary()["samples_seen"]
    for (name, ours), theirs in zip(
        small.law.named_parameters(), usual.law.parameters(), strict=True
    ):
        if name.endswith("out.weight") or "eps" in options:
            assert (ours - theirs).norm() <= 0.2 * theirs.norm(), name
