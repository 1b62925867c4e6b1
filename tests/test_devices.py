"""Every job on the device fixture, and without float64 there, which Apple's MPS lacks."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.weak import WeakIdKeyDictionary

import selfhealing as sh
from selfhealing.api.scores import placement
from selfhealing.harness.inputs.outside import Arguments, as_tensors


class NoFloat64(TorchFunctionMode):
    """Stands in for such a device. What derives from the model's weights is on it until it is
    moved to the CPU, and must not be float64."""

    def __init__(self, model):
        super().__init__()
        self.there = WeakIdKeyDictionary(dict.fromkeys(model.parameters(), True))

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        given = tree_leaves((args, kwargs))
        if name == "to" and isinstance(args[-1], torch.Tensor):
            given = [args[-1]]
        if name == "cpu" or any(isinstance(each, str) and each == "cpu" for each in given):
            return result.view_as(result) if result is args[0] else result
        if any(isinstance(each, torch.Tensor) and each in self.there for each in given):
            for each in tree_leaves(result):
                if isinstance(each, torch.Tensor):
                    assert each.dtype != torch.float64, f"{name} gave float64 on the device"
                    self.there[each] = True
        return result


class Rounds(nn.Module):
    def forward(self, x):
        return torch.from_numpy((x.detach().cpu().numpy() * 15).round() / 15).to(x)


@pytest.fixture
def model(cnn, device):
    return copy.deepcopy(cnn).to(device)


def test_the_stand_in_notices_float64(model, digits, device):
    with NoFloat64(model):
        scores = model(digits.test.take(slice(2))[0].to(device))
        assert scores.cpu().double().dtype == torch.float64
        with pytest.raises(AssertionError, match="float64"):
            scores.double()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"eps": 0.05, "curve": True, "rho": 0.2},
        {"norm": "l2", "eps": 0.5, "target": 3},
        {"norm": "l1", "eps": [[0.5] * 4 + [1.5] * 4]},
        {"threat": [{"norm": "l0", "eps": 1}, {"name": "patch", "size": 1}, "blur"]},
    ],
)
def test_evaluation_agrees_with_the_cpu(cnn, model, digits, options):
    data = digits.test.take(slice(12))
    with NoFloat64(model):
        result = sh.evaluate(model, data, effort="quick", **options)
    assert result.adversarial.is_cpu
    assert result.clean == sh.evaluate(cnn, data, eps=0, target=options.get("target")).clean
    right = cnn(result.adversarial).argmax(1) == data[1]
    assert "target" in options or right.tolist() == result.samples["robust"].tolist()


def test_a_model_that_leaves_the_device_is_attacked_through_it(model, digits):
    result = sh.evaluate(nn.Sequential(Rounds(), model), digits.test.take(slice(20)), eps=0.3)
    assert "cascade (BPDA)" in set(result.samples["broken_by"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"max_drop": 0.05},
        {"threat": {"eps": 0.05}, "trainer": {"epochs": 1}},
        {
            "threat": {"eps": 0.05},
            "trainer": {"epochs": 1},
            "embedding": {"name": "residual", "subspace": 0.999},
        },
        {"controller": "lqr", "sites": ["input", "layer3"], "max_drop": 0.05},
        {"controller": "pid", "embedding": {"name": "tucker", "variance": 0.999}},
    ],
)
def test_healing_stays_on_the_device(model, digits, device, options):
    x, y = digits.train.take(slice(600))
    with NoFloat64(model):
        scores = sh.heal(model, (x, y), **options)(x.to(device))
    assert scores.device.type == device.type
    assert (scores.argmax(1).cpu() == y).float().mean() > 0.9


def test_training_under_a_requirement_works_on_the_device(cnn, model, digits, device):
    with NoFloat64(model):
        requirement = {"name": "smoothness", "level": 100}
        sh.train(model, digits.train.take(slice(300)), [requirement], epochs=1)
    assert model.head.weight.device.type == device.type
    assert not model.head.weight.cpu().equal(cnn.head.weight)


def test_a_run_works_on_the_device(command, device, tmp_path):
    small = "--samples", 10, "--set", "trainer.epochs=2", "--set", "defences=[]"
    status, shown, stderr = command(
        "run", "digits", *small, "--device", device, "--out", tmp_path, "--json"
    )
    assert status == 0, stderr
    assert json.loads(shown)["rows"][0]["clean"]["n"] == 10


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers_are_attacked_with_exact_gradients(device, layer, scripted):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = layer(4, 8, batch_first=True), nn.Linear(8, 2)

        def forward(self, x):
            return self.head(self.cell(x)[0][:, -1])

    model, x = Recurrent().eval(), torch.rand(40, 6, 4)
    model.head.bias.data -= model(x).mean(0).detach()
    data, there = (x, model(x).argmax(1)), copy.deepcopy(model).to(device)
    there = torch.jit.trace(there, x.to(device)) if scripted else there
    expected, result = (sh.evaluate(m, data, eps=0.05, effort="quick") for m in (model, there))
    assert 0 < result.robust.value == pytest.approx(expected.robust.value, abs=0.03)
    assert set(result.samples["broken_by"]) == {"", "cascade"}
    assert not result.diagnostics
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize("task", ["amounts", "masks"])
def test_a_regressor_and_a_segmenter_agree_with_the_cpu(device, task):
    model, x = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1)), torch.rand(12, 2, 4, 4)
    model = model.extend([nn.Flatten(), nn.Linear(48, 1)]) if task == "amounts" else model
    options = {"eps": 0.02, "effort": "quick", "tolerance": 0.05 if task == "amounts" else None}
    y = model(x).detach() + 0.03 * torch.randn(12, 1) if task == "amounts" else model(x).argmax(1)
    there = copy.deepcopy(model).to(device)
    with NoFloat64(there):
        result = sh.evaluate(there, (x, y), **options)
    expected = sh.evaluate(model, (x, y), **options).robust.value
    assert result.robust.value == pytest.approx(expected, abs=0.03)


PROGRAM = """
import torch, selfhealing as sh
from torch import backends as b

def state():
    readers = ["b.cudnn.allow_tf32", "b.cuda.matmul.allow_tf32"]
    readers += ["torch.get_float32_matmul_precision()"]
    levels = "", ".cudnn", ".cudnn.conv", ".cudnn.rnn", ".cuda.matmul", ".mkldnn.matmul"
    readers += [f"b{each}.fp32_precision" for each in levels]
    for each in readers:
        try:
            yield eval(each)
        except (RuntimeError, AttributeError):
            yield None

class Model(torch.nn.Linear):
    def forward(self, x):
        if not torch.is_grad_enabled():
            seen.append(list(state()))
        return super().forward(x)

settings = ["pass", "torch.set_float32_matmul_precision('medium')"]
settings += ["torch.set_float32_matmul_precision('highest')"]
if hasattr(b.cudnn, "conv"):
    settings += ["b.cuda.matmul.fp32_precision = 'tf32'", "b.cudnn.conv.fp32_precision = 'ieee'"]
    settings += ["b.fp32_precision = 'tf32'", "b.fp32_precision = 'ieee'"]
for setting in settings:
    exec(setting)
    before, seen = list(state()), []
    sh.evaluate(Model(3, 2).to(DEVICE), (torch.rand(4, 3), [0, 1, 0, 1]), eps=0)
    assert seen[-1][:3] == [False, False, "highest"], (setting, seen[-1])
    assert not {"tf32", "bf16"} & {*seen[-1]}, (setting, seen[-1])
    assert list(state()) == before, (setting, before, list(state()))
x = torch.rand(8, 3).to(DEVICE)
healed = sh.heal(torch.nn.Linear(3, 2).to(DEVICE), x, embedding={"name": "pca", "rank": 3})
sh.export(healed, FILE, x)
assert list(state()) == before
"""


@pytest.mark.slow
def test_the_judge_turns_tf32_off_and_back_on_however_it_was_set(device, tmp_path):
    """In a process of its own, since some of torch's defaults can't be set again."""
    program = f"DEVICE, FILE = {str(device), str(tmp_path / 'healed.pt2')}" + PROGRAM
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class Deterministic(TorchFunctionMode):
    """Refuses what torch's docs say that CUDA refuses under `use_deterministic_algorithms`."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        assert name != "median" or not (args[1:] or kwargs), "a median with indices"
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("threat", [{"norm": "l1", "eps": 0.5}, "disturbances"])
def test_evaluation_runs_under_deterministic_algorithms(device, threat):
    model, x = nn.Linear(4, 3).to(device), torch.rand(12, 4)
    options = {"threat": threat, "effort": "standard" if threat == "disturbances" else "quick"}
    torch.use_deterministic_algorithms(True)
    try:
        with Deterministic():
            result = sh.evaluate(model, (x, model(x.to(device)).argmax(1)), **options)
    finally:
        torch.use_deterministic_algorithms(False)
    assert result.clean.value == 1


def test_a_function_gets_its_batches_on_the_datas_device():
    """The meta device stands in for any that isn't the CPU."""
    x, y = torch.rand(4, 3, device="meta"), torch.zeros(4)
    for data in ((x, y), TensorDataset(x, y), DataLoader(TensorDataset(x, y))):
        given = as_tensors(Arguments(torch.relu, data, None, None, None), amounts=False)
        assert placement(given.model) == (x.device, None)


@pytest.mark.parametrize("as_function", [False, True])
def test_running_out_of_memory_on_mps_halves_the_batch(as_function):
    class Cramped(nn.Linear):
        def forward(self, x):
            if len(x) > 9:
                raise RuntimeError("MPS backend out of memory (MPS allocated: 8.91 GB)")
            return super().forward(x)

    model, x = Cramped(1, 1), torch.linspace(0, 1, 40)[:, None]
    model.weight.data, model.bias.data = torch.ones(1, 1), torch.tensor([-0.5])
    given = (lambda batch: model(batch)) if as_function else model
    result = sh.evaluate(given, (x, x[:, 0] > 0.5), eps=0.1, effort="quick")
    assert result.samples["robust"].tolist() == ((x[:, 0] - 0.5).abs() > 0.1).tolist()
