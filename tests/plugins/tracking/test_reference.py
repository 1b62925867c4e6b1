"""`heal` with a reference, on models of tensors."""

import copy
import threading

import onnxruntime
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import prune

import selfhealing as sh
from selfhealing._internal.torch.packed import packed_bytes
from selfhealing.harness.core.identity import weights_digest
from selfhealing.harness.healing import forecast
from tests.two_inputs import TwoInputs

TWO_BITS = {"name": "rounding", "bits": 2}
AMPLE = 3
"""These networks are so small that full matrices take more bytes than their packed weights."""
NOTHING = "the controller does nothing"


def network():
    layers = nn.Linear(64, 48), nn.LayerNorm(48), nn.ReLU(), nn.Linear(48, 10)
    return nn.Sequential(nn.Flatten(), *layers).eval()


@torch.no_grad()
def accuracy(model, digits, dtype=torch.float32):
    x, y = digits.test.take()
    return float(model(x.to(dtype)).argmax(1).eq(y).float().mean())


@pytest.fixture(scope="module")
def x(digits):
    return digits.train.take(slice(512))[0]


@pytest.fixture(scope="module")
def faulty(cnn):
    return sh.with_fault(cnn, TWO_BITS)


@pytest.fixture(scope="module")
def healed(faulty, cnn, x):
    return sh.heal(faulty, x, reference=cnn, budget=AMPLE)


def test_it_wins_back_most_of_the_loss_and_says_where(healed, faulty, cnn, digits):
    healthy, before = accuracy(cnn, digits), accuracy(faulty, digits)
    assert before < healthy - 0.1
    assert accuracy(healed, digits) > healthy - 0.03
    summary = healed.summary()
    assert summary["unit"] == "agreement with the original"
    assert summary["held_out_after"] > summary["held_out_before"]
    assert all(after < before for before, after in summary["state_errors"].values())


def test_the_error_first_shows_at_the_damaged_layer(mlp, x):
    first, second, last = (name for name, part in mlp.named_modules() if type(part) is nn.Linear)
    faulty = sh.with_fault(mlp, {**TWO_BITS, "keep": [first, last]})
    errors = sh.heal(faulty, x, reference=mlp).summary()["state_errors"]
    assert errors[first] == [0, 0]
    with torch.no_grad():
        healthy, damaged = (
            sh.heal(model, x, sites=[second], embedding="tracking").states(x)[0]
            for model in (mlp, faulty)
        )
    expected = float((damaged - healthy).norm() / healthy.norm())
    assert errors[second][0] == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(("budget", "share"), [(0.1, 0.1), (None, 0.3)])
def test_the_budget_bounds_the_saved_numbers(budget, share, faulty, cnn, digits, x):
    healed = sh.heal(faulty, x, reference=cnn, budget=budget)
    stored = sum(part.nbytes for part in healed.law.state_dict().values())
    assert 0.5 * share < stored / packed_bytes(faulty) <= share
    assert accuracy(healed, digits) > accuracy(faulty, digits) + 0.15
    assert healed.summary()["bytes"] == stored


def test_small_batches_do_nearly_as_well_and_leave_both_models_alone(faulty, cnn, digits, x):
    before, threads = (weights_digest(faulty), weights_digest(cnn)), threading.active_count()
    healed = sh.heal(faulty, x, reference=cnn, batch_size=64, budget=AMPLE)
    assert accuracy(healed, digits) > accuracy(cnn, digits) - 0.04
    assert (weights_digest(faulty), weights_digest(cnn)) == before
    assert all(weight.requires_grad and weight.grad is None for weight in cnn.parameters())
    assert threading.active_count() <= threads + 1  # tqdm's monitor may have started


def test_classes_that_the_samples_lack_are_healed_too(faulty, cnn, digits):
    x, y = digits.train.take()
    healed = sh.heal(faulty, x[y < 3], reference=cnn, budget=AMPLE)
    assert healed.sites[-1].features != 10
    assert accuracy(healed, digits) > accuracy(faulty, digits) + 0.05


def test_a_few_tokens_with_huge_states_do_not_decide_the_control_of_the_others():
    original = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Flatten(), nn.Linear(120, 2))
    faulty, x = copy.deepcopy(original.eval()), torch.randn(300, 20, 6)
    faulty[0].bias.data += torch.tensor([1.0, -1, 0, 0, 1, 0])
    faulty[0].weight.data[:, 0] *= -1
    x[:, 1:, 0], x[:, 0, 0] = 0, 1000 * torch.rand(300)
    healed = sh.heal(faulty, x, reference=original, task="amounts", sites=["0"], budget=1.0)
    torch.testing.assert_close(healed.states(x)[0][:, 1:], original[0](x)[:, 1:], atol=0.05, rtol=0)


def test_a_model_without_a_fault_keeps_its_own_answers(cnn, x):
    with pytest.warns(UserWarning, match=NOTHING):
        healed = sh.heal(copy.deepcopy(cnn), x, reference=cnn)
    assert healed(x).equal(cnn(x))


def test_it_saves_loads_and_compiles(healed, faulty, x, tmp_path):
    sh.save(healed, path := tmp_path / "controller.safetensors")
    assert sh.load(path, faulty)(x).equal(healed(x))
    compiled = torch.compile(healed, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x[:3]), healed(x)[:3], atol=1e-4, rtol=1e-4)


def test_an_export_keeps_the_rounded_weights(healed, faulty, x, tmp_path):
    sh.export(healed, path := tmp_path / "healed.pt2", x[:2])
    program = torch.export.load(path)
    torch.testing.assert_close(program.module()(x), healed(x), atol=1e-4, rtol=1e-4)
    stored = program.state_dict.values()
    assert all(any(map(weight.equal, stored)) for weight in faulty.parameters())


@pytest.mark.slow
def test_it_exports_to_onnx(healed, x, tmp_path):
    sh.export(healed, path := tmp_path / "healed.onnx", x[:2])
    (scores,) = onnxruntime.InferenceSession(path).run(None, {"input": x.numpy()})
    torch.testing.assert_close(torch.tensor(scores), healed(x), atol=1e-3, rtol=1e-3)


def test_torchs_own_pruning_is_healed_and_counted_as_sparse(cnn, digits, x):
    pruned = copy.deepcopy(cnn)
    for layer in pruned.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            prune.l1_unstructured(layer, "weight", 0.8)
    healed = sh.heal(pruned, x, reference=cnn)
    assert accuracy(healed, digits) > accuracy(pruned, digits) + 0.1
    assert healed.summary()["model_bytes"] < 0.35 * packed_bytes(cnn)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_faulty_model_may_have_half_precision(dtype, mlp, digits, x):
    faulty = sh.with_fault(mlp, TWO_BITS).to(dtype)
    healed = sh.heal(faulty, x, reference=mlp, budget=AMPLE)
    assert healed(x.to(dtype)).dtype == dtype
    assert accuracy(healed, digits, dtype) > accuracy(mlp, digits) - 0.05


def test_rounded_activations_are_healed(cnn, digits, x):
    faulty = sh.with_fault(cnn, {**TWO_BITS, "activations": 4})
    assert accuracy(sh.heal(faulty, x, reference=cnn), digits) > accuracy(faulty, digits) + 0.1


def test_a_real_quantisers_model_is_healed_judged_and_saved(mlp, digits, x, tmp_path, monkeypatch):
    monkeypatch.setattr(forecast, "_FEWEST_SECONDS", 0)
    ao = pytest.importorskip("torchao.quantization")
    config = ao.IntxWeightOnlyConfig(weight_dtype=torch.int2)
    ao.quantize_(quantised := copy.deepcopy(mlp), config)
    healed = sh.heal(quantised, x, reference=mlp)
    assert healed.summary()["model_bytes"] < 0.15 * packed_bytes(mlp)
    assert (healed(x) - mlp(x)).norm() < 0.6 * (quantised(x) - mlp(x)).norm()
    sh.save(healed, path := tmp_path / "controller.safetensors")
    assert sh.load(path, quantised)(x).equal(healed(x))
    result = sh.evaluate(healed, digits.test.take())
    assert result.clean.value == pytest.approx(accuracy(healed, digits))
    with pytest.raises(sh.InputError, match="ordinary weights"):
        sh.with_fault(quantised, "pruning")


@pytest.mark.parametrize(
    ("model", "data", "task"),
    [
        (lambda: nn.Sequential(nn.Linear(6, 20), nn.Tanh(), nn.Linear(20, 1)), [(6,)], "amounts"),
        (lambda: nn.Sequential(nn.Linear(6, 20), nn.Tanh(), nn.Linear(20, 9)), [(6,)], "embedding"),
        (lambda: nn.Sequential(nn.Conv2d(2, 6, 3), nn.Conv2d(6, 3, 1)), [(2, 8, 8)], "masks"),
        (TwoInputs, [(1, 12), (5,)], "several-labels"),
    ],
)
def test_any_task_comes_nearer_to_the_original(model, data, task):
    original = model().eval()
    faulty, inputs = sh.with_fault(original, TWO_BITS), [torch.randn(300, *size) for size in data]
    healed = sh.heal(faulty, (tuple(inputs),), reference=original, task=task)
    new = [torch.randn(200, *size) for size in data]
    before, after = ((model(*new) - original(*new)).norm() for model in (faulty, healed))
    assert after < 0.8 * before


class WithSideOutput(nn.Module):
    """Its side output reads the hidden state through weights of its own, which no site follows."""

    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(6, 8), nn.Linear(8, 3)
        self.register_buffer("side", torch.randn(8, 2))

    def forward(self, x):
        state = self.hidden(x)
        return {"logits": self.head(state), "side": state @ self.side}


def test_another_output_may_come_nearer_to_the_originals_and_may_not_get_further():
    original, x = WithSideOutput().eval(), torch.randn(400, 6)
    faulty = copy.deepcopy(original)
    faulty.hidden.weight.data *= 3
    faulty.hidden.bias.data *= 3
    healed = sh.heal(faulty, x, reference=original, task="classes", max_drop=0.2)
    assert healed.summary()["worst_output_change"] < -0.3
    faulty.side /= 3  # the side output is now right, and healing the state would spoil it
    with pytest.warns(UserWarning, match="'side' gets further"):
        healed = sh.heal(faulty, x, reference=original, task="classes")
    assert healed(x)["side"].equal(faulty(x)["side"])


def test_signals_of_different_lengths_are_healed():
    layers = nn.Conv1d(1, 8, 5), nn.GroupNorm(2, 8), nn.AdaptiveMaxPool1d(1), nn.Flatten()
    original = nn.Sequential(*layers, nn.Linear(8, 1)).eval()
    signals = [torch.randn(1, 30 + row % 9) for row in range(300)]
    faulty, new = sh.with_fault(original, TWO_BITS), torch.randn(100, 1, 36)
    healed = sh.heal(faulty, signals, reference=original, task="amounts")
    assert (healed(new) - original(new)).norm() < 0.8 * (faulty(new) - original(new)).norm()


@pytest.fixture(scope="module")
def stored(cnn, digits, tmp_path_factory):
    path = tmp_path_factory.mktemp("reference") / "reference.safetensors"
    sh.save_reference(cnn, digits.train.split(512, 0)[1].take()[0], path)
    return path


def test_a_stored_reference_stands_in_for_the_original(stored, faulty, digits):
    x, y = digits.train.split(512, 0)[0].take()
    for data in (x, (x, y)):
        healed = sh.heal(faulty, data, reference=stored)
        assert accuracy(healed, digits) > accuracy(faulty, digits) + 0.08


@pytest.mark.parametrize(("classes", "cause"), [(2, "and they aren't"), (10, "outputs are like")])
def test_a_healthy_model_is_left_alone_whatever_the_classes(classes, cause, stored, cnn, digits):
    inputs, labels = digits.train.split(512, 0)[0].take()
    with pytest.warns(UserWarning, match=cause):
        healed = sh.heal(cnn, inputs[labels < classes], reference=stored)
    assert healed(inputs).equal(cnn(inputs))


def test_a_stored_reference_needs_samples_and_replaces_no_other_file(cnn, x, tmp_path):
    with pytest.raises(sh.InputError, match="64 samples or more"):
        sh.save_reference(cnn, x[:20], tmp_path / "new.safetensors")
    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(sh.InputError, match="holds something else"):
        sh.save_reference(cnn, x, notes)


def renamed():
    (model := network()).add_module("head", model[4])
    del model._modules["4"]
    return model


def narrower():
    model = network()
    model[1], model[2], model[4] = nn.Linear(64, 9), nn.LayerNorm(9), nn.Linear(9, 10)
    return model


def overflowing():
    (model := network())[4].weight.data[0] = torch.inf
    return model


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (renamed, {}, "the reference has '4', which the model lacks"),
        (narrower, {}, "'2' at another size"),
        (overflowing, {}, "overflows at '4'|NaN or infinity"),
        (network, {"minutes": 1}, "minutes doesn't apply to the method reference"),
        (network, {"checkpoint": "folder"}, "checkpoint doesn't apply to the method reference"),
        (network, {"eps": 0.1}, "threat doesn't apply to the method reference"),
        (network, {"embedding": "pca"}, "has its own embedding"),
        (network, {"reference": None, "budget": 0.1}, "give a reference"),
        (network, {"reference": None, "method": "reference"}, "give reference="),
        (network, {"reference": [1]}, "healthy torch.nn.Module"),
        (network, {"reference": "absent.safetensors"}, "cannot read"),
    ],
)
def test_what_cannot_work_is_refused(model, arguments, message, x):
    with pytest.raises(sh.InputError, match=message):
        sh.heal(model(), x, **{"reference": network(), "task": "classes", **arguments})


def test_the_command_takes_the_originals_weights_or_its_statistics(digits, command, tmp_path):
    sh.train(original := network(), "digits", learning_rate=0.01)
    faulty = sh.with_fault(original, {"name": "weight-noise", "std": 1.2})
    save_file(original.state_dict(), tmp_path / "original.safetensors")
    save_file(faulty.state_dict(), tmp_path / "faulty.safetensors")
    status, _, errors = command(
        *("save-reference", "--model", f"{__name__}:network", "--data", "digits"),
        *("--weights", tmp_path / "original.safetensors"),
        *("--out", tmp_path / "statistics.safetensors"),
    )
    assert status == 0, errors
    for name in ("original", "statistics"):
        status, printed, errors = command(
            *("heal", "--model", f"{__name__}:network", "--data", "digits"),
            *("--weights", tmp_path / "faulty.safetensors", "--out", tmp_path / "c.safetensors"),
            *("--reference", tmp_path / f"{name}.safetensors"),
        )
        assert status == 0, errors
        assert "of the packed model" in printed
        healed = sh.load(tmp_path / "c.safetensors", faulty)
        assert accuracy(healed, digits) > accuracy(faulty, digits) + 0.05


def test_it_runs_on_the_device(faulty, cnn, x, device):
    faulty, original = (copy.deepcopy(model).to(device) for model in (faulty, cnn))
    healed, x = sh.heal(faulty, x, reference=original), x.to(device)
    assert (healed(x) - original(x)).norm() < 0.6 * (faulty(x) - original(x)).norm()
