"""The default of `heal`: feedback against damage that nobody named."""

import copy

import pytest
import torch
from scipy.stats import binom
from torch import nn

import selfhealing as sh

QUICK = {"samples": 3000}


def accuracy(model, x, y):
    with torch.no_grad():
        return float(model(x).argmax(1).eq(y).float().mean())


def faded(x):
    return 0.4 + 0.2 * x


@pytest.fixture(scope="module")
def healed(cnn, digits):
    sites = ["input", *(n for n, each in cnn.named_modules() if isinstance(each, nn.Conv2d))][:2]
    return sh.heal(cnn, digits.train.take()[0], sites=sites, trainer=QUICK, max_drop=0.03)


@pytest.fixture(scope="module")
def at_default_sites(cnn, digits):
    return sh.heal(cnn, digits.train.take()[0], trainer={"samples": 5000}, max_drop=0.03)


@pytest.mark.parametrize(
    ("damage", "least_share"),
    [(lambda x: x / 4, 0.75), (faded, 0.45), (lambda x: (x + 0.5).clamp(0, 1), 0.45)],
    ids=["dimmed", "faded", "overexposed"],
)
def test_it_wins_back_much_of_the_lost_accuracy_without_labels(
    damage, least_share, at_default_sites, cnn, digits
):
    """Undoing the damage exactly would win back all."""
    x, y = digits.test.take()
    clean, damaged = accuracy(cnn, x, y), accuracy(cnn, damage(x), y)
    assert clean - damaged > 0.3
    won = accuracy(at_default_sites, damage(x), y) - damaged
    assert won >= least_share * (clean - damaged)


def test_it_keeps_clean_accuracy_within_max_drop(at_default_sites, healed, cnn, digits):
    x, y = digits.test.take()
    for model in (at_default_sites, healed):
        assert accuracy(model, x, y) >= accuracy(cnn, x, y) - 0.03


def test_it_changes_no_weight_keeps_no_state_and_ignores_batch_mates(healed, cnn, digits):
    x, before = digits.test.take(slice(6))[0], copy.deepcopy(healed.state_dict())
    x[3:] = faded(x[3:])
    alone = torch.cat([healed(one) for one in x.split(1)])
    torch.testing.assert_close(healed(x), alone, atol=1e-4, rtol=1e-4)
    assert all(each.equal(before[key]) for key, each in healed.state_dict().items())
    assert healed.model is cnn


def test_detect_holds_its_level_and_finds_damage(healed, digits):
    x = digits.test.take()[0]
    # The level holds on average over calibration sets, and this one has about 140 samples.
    assert int((healed.detect(x) <= 0.05).sum()) <= binom.ppf(0.999, len(x), 0.08)
    noisy = (x + 0.3 * torch.randn_like(x)).clamp(0, 1)
    assert (healed.detect(noisy) <= 0.05).float().mean() > 0.9


def test_the_output_and_the_p_values_come_from_one_pass(healed, cnn, digits):
    x, passes = digits.test.take(slice(8))[0], []
    x[4:] = faded(x[4:])
    with cnn.register_forward_hook(lambda *_: passes.append(1)):
        output, p_values = healed.with_p_values(x)
    assert len(passes) == 1
    assert output.equal(healed(x))
    assert p_values.equal(healed.detect(x))


@pytest.mark.parametrize(
    "fault",
    [lambda x: 1 - x, lambda x: x.rot90(1, (2, 3)), lambda x: x.roll(3, 3)],
    ids=["inverted", "turned", "wrapped"],
)
def test_it_does_no_harm_under_faults_that_it_cannot_repair(fault, at_default_sites, cnn, digits):
    x, y = digits.test.take()
    assert accuracy(at_default_sites, fault(x), y) >= accuracy(cnn, fault(x), y) - 0.03


def test_it_saves_and_loads_with_its_detector(healed, cnn, digits, tmp_path):
    x = faded(digits.test.take(slice(20))[0])
    sh.save(healed, tmp_path / "controller.safetensors")
    loaded = sh.load(tmp_path / "controller.safetensors", cnn)
    assert loaded(x).equal(healed(x))
    assert loaded.detect(x).equal(healed.detect(x))


@pytest.mark.slow
def test_it_compiles_as_one_graph(healed, digits):
    x = digits.test.take(slice(7))[0]
    for call in (healed, healed.detect):
        compiled = torch.compile(call, backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(x), call(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_it_exports_with_detect(suffix, healed, digits, tmp_path):
    x, file = digits.test.take(slice(7))[0], tmp_path / f"healed{suffix}"
    x[3:] = faded(x[3:])
    sh.export(healed, file, x, detect=True)
    if suffix == ".pt2":
        found = torch.export.load(file).module()(x)
    else:
        session = pytest.importorskip("onnxruntime").InferenceSession(file)
        outputs = session.run(names := ["scores", "p_value"], {"input": x.numpy()})
        found = dict(zip(names, map(torch.from_numpy, outputs), strict=True))
    torch.testing.assert_close(found["scores"], healed(x), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(found["p_value"], healed.detect(x), atol=0.02, rtol=0)


def test_a_users_own_disturbance_is_learned_on_a_table():
    x = torch.randn(2000, 6)
    model = nn.Sequential(nn.Linear(6, 3))
    model[0].weight.data, model[0].bias.data = 4 * torch.eye(3, 6), torch.zeros(3)
    x[:, 5], drift = 0.1 * x[:, 5], torch.tensor([2.0, 0, 0, 0, 0, 2.0])  # the last column tells
    options = {"trainer": {"samples": 8000}, "max_drop": 0.05, "task": "classes"}
    healed = sh.heal(model, x, disturbances=lambda rows: rows + drift, **options)
    y = model(x).argmax(1)
    assert accuracy(model, x + drift, y) < 0.6
    assert accuracy(healed, x + drift, y) > 0.85
    assert accuracy(healed, x, y) > 0.95


def test_shifted_inputs_are_adapted_to_and_clean_ones_stay_right(cnn, digits):
    (x, y), train = digits.test.take(), digits.train.take()[0]
    healed = sh.heal(
        cnn, train, shifted=faded(train[:300]), disturbances=lambda rows: rows, trainer=QUICK,
        max_drop=0.03,
    )  # fmt: skip
    assert accuracy(healed, faded(x), y) >= accuracy(cnn, faded(x), y) + 0.15
    assert accuracy(healed, x, y) >= accuracy(cnn, x, y) - 0.03


def test_an_alignment_is_saved_exported_and_ignores_batch_mates(cnn, digits, tmp_path):
    x, train = digits.test.take(slice(8))[0], digits.train.take()[0]
    x[4:] = faded(x[4:])
    options = {"disturbances": torch.clone, "trainer": {"samples": 500}, "max_drop": 0.03}
    healed = sh.heal(cnn, train, shifted=faded(train[:300]), **options)
    assert healed.summary()["aligned"] > 0.9
    sh.save(healed, tmp_path / "aligned.safetensors")
    sh.export(healed, tmp_path / "aligned.pt2", x)
    assert sh.load(tmp_path / "aligned.safetensors", cnn)(x).equal(healed(x))
    alone = torch.cat([healed(one) for one in x.split(1)])
    for output in (alone, torch.export.load(tmp_path / "aligned.pt2").module()(x)):
        torch.testing.assert_close(output, healed(x), atol=1e-3, rtol=1e-3)


def test_a_change_in_the_mix_of_classes_is_no_shift(cnn, digits):
    (x, y), (shifted, _) = (part.take() for part in digits.train.split(900, seed=0))
    few_classes = shifted[cnn(shifted).argmax(1) < 3]
    with pytest.warns(UserWarning, match="nothing shows that adapting"):
        healed = sh.heal(cnn, (x, y), shifted=few_classes, trainer=QUICK, max_drop=0.03)
    assert healed.summary()["aligned"] == 0


def test_with_nothing_to_gain_it_says_so_and_does_nothing(mlp, digits):
    x = digits.train.take()[0]
    with pytest.warns(UserWarning, match="wins back no accuracy"):
        healed = sh.heal(mlp, x, disturbances=lambda rows: rows, trainer={"samples": 200})
    torch.testing.assert_close(healed(x), mlp(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"shifted": torch.rand(9, 1, 8, 8), "embedding": "pca"},
            "shifted doesn't apply .* It is for feedback",
        ),
        ({"shifted": torch.rand(9, 1, 7, 7)}, "shifted inputs have shape"),
        (
            {"disturbances": "gaussian-noise", "eps": 0.1},
            "disturbances doesn't apply to the method threat",
        ),
        ({"disturbances": lambda rows: rows[:, 0]}, "of its input's shape"),
    ],
)
def test_what_would_have_no_effect_is_refused(options, message, mlp, digits):
    with pytest.raises(sh.InputError, match=message):
        sh.heal(mlp, digits.train, **options)
