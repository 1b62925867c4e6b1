"""`train` on a model of several inputs, against the same model with its inputs in one tensor."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

import selfhealing as sh
from tests.two_inputs import TwoInputs

PARITY = {"name": "demographic-parity", "level": 0.1}
OPTIONS = {"epochs": 6, "batch_size": 128, "learning_rate": 0.02, "held_out": None}


class Packed(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x[:, None, :8], x[:, 8:])


def rows(count=600):
    groups = torch.arange(count) % 2
    signal, table = torch.randn(count, 1, 8), torch.randn(count, 5) + groups[:, None]
    return signal, table, (table[:, 0] + signal.mean((1, 2)) > 0.5).long(), groups


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "form",
    [
        lambda s, t, y, g: ((s, t), y, g),
        lambda s, t, y, g: (s, t.numpy(), y, g),
        lambda s, t, y, g: ({"table": t, "signal": s}, y, g),
        lambda s, t, y, g: DataLoader(TensorDataset(s, t, y, g), 50),
        lambda s, t, y, g: StackDataset(StackDataset(signal=s, table=t), y, g),
    ],
)
def test_every_form_trains_as_one_packed_input_does(form):
    (signal, table, y, groups), model = rows(), TwoInputs()
    packed, x = Packed(deepcopy(model)), torch.cat([signal[:, 0], table], 1)
    options = {**OPTIONS, "confidence": None, "dual_rate": 0.1}
    expected = sh.train(packed, (x, y, groups), [PARITY], **options)
    found = sh.train(model, form(signal, table, y, groups), [PARITY], **options)
    assert torch.allclose(model(signal, table), packed(x), atol=1e-4)
    assert found.requirements[0].train.value == pytest.approx(expected.requirements[0].train.value)


def test_held_out_rows_decide():
    (*inputs, y, groups), model = rows(4000), TwoInputs()
    assert sh.train(model, (inputs, y, groups), [PARITY], epochs=40, learning_rate=0.02).met
    *new, _, groups = rows(20_000)
    chosen = model(*new).argmax(1).float()
    assert (chosen[groups == 0].mean() - chosen.mean()).abs() < 0.1


def test_a_requirement_that_changes_the_input_is_refused():
    *inputs, y, _ = rows()
    with pytest.raises(sh.InputError, match="this model has several"):
        sh.train(TwoInputs(), (inputs, y), [{"name": "adversarial-loss", "level": 1, "eps": 0.1}])


def test_a_function_gets_the_inputs_as_they_were_given():
    (signal, table, y, _), seen = rows(), set()

    def small(model, x, _y):
        seen.add(tuple(x))
        return model(**x).square().mean(1) - 1

    data = {"signal": signal, "table": table}, y
    sh.train(TwoInputs(), data, [small], **OPTIONS, confidence=None)
    assert seen == {("signal", "table")}
