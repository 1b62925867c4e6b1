"""A pipeline's faults are named, and their repair gives back the clean answers."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import selfhealing as sh
from selfhealing._internal.torch.state import seeded

pytestmark = pytest.mark.filterwarnings("ignore:.*fix the pipeline")
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def pictures(count):
    """Reddish noise that is brighter at the top and on the left, from black to white."""
    light = torch.linspace(1.5, -1.5, 12)[:, None] + torch.linspace(0.7, -0.7, 12)
    tint = torch.tensor([0.2, -0.4, -1.0])[:, None, None] + 0.3 * torch.randn(count, 3, 1, 1)
    return (1.2 * (light + tint + torch.randn(count, 3, 12, 12)).sigmoid() - 0.1).clamp(0, 1)


def normalised(x):
    return (x - MEAN) / STD


@pytest.fixture(scope="module")
def network():
    with seeded(0):
        layers = nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Conv2d(6, 6, 3), nn.ReLU(), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(384, 3)).eval()


@pytest.mark.parametrize(
    ("pipeline", "faulty", "name"),
    [
        (torch.clone, lambda x: x.flip(1), "channel-order"),
        (torch.clone, lambda x: x.roll(1, 1), "channel-order"),
        (torch.clone, lambda x: x.flip(2), "orientation"),
        (torch.clone, lambda x: x.flip(3), "orientation"),
        (torch.clone, lambda x: x.rot90(1, (2, 3)), "orientation"),
        (torch.clone, lambda x: x.rot90(-1, (2, 3)), "orientation"),
        (torch.clone, lambda x: 1 - x, "inversion"),
        (torch.clone, lambda x: x**2.2, "gamma"),
        (torch.clone, lambda x: 255 * x, "value-range"),
        (torch.clone, lambda x: x / 255, "value-range"),
        (torch.clone, normalised, "normalisation"),
        (normalised, torch.clone, "normalisation"),
        (normalised, lambda x: normalised(normalised(x)), "normalisation"),
        (normalised, lambda x: normalised(x.flip(1)), "channel-order"),
        (normalised, lambda x: normalised(255 * x), "value-range"),
    ],
)
def test_a_fault_of_pictures_is_named_and_undone(pipeline, faulty, name, network, tmp_path):
    monitor, x = sh.Monitor(network, pipeline(pictures(300)), task="classes"), pictures(100)
    monitor(faulty(x))
    assert monitor.status().fault == name
    with pytest.warns(UserWarning, match="fix the pipeline"):
        sh.save(monitor.heal(), tmp_path / "healed.safetensors")
    healed = sh.load(tmp_path / "healed.safetensors", network)
    torch.testing.assert_close(healed(faulty(x)), network(pipeline(x)), atol=1e-3, rtol=0)


def test_an_inverse_exports_and_takes_pictures_with_their_channels_last(network, tmp_path):
    class ChannelsLast(nn.Sequential):
        def forward(self, x):
            return super().forward(x.movedim(3, 1))

    model, x = ChannelsLast(*network).eval(), pictures(400).movedim(1, 3)
    (monitor := sh.Monitor(model, x[100:], task="classes"))(x[:100].flip(1))
    assert "upside down" in monitor.status().cause
    sh.export(monitor.heal(), tmp_path / "healed.pt2", x)
    exported = torch.export.load(tmp_path / "healed.pt2").module()
    torch.testing.assert_close(exported(x.flip(1)), model(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda x: nn.functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False), "as under blur"),
        (lambda x: x + 0.4 * torch.randn_like(x), "as under noise"),
    ],
)
def test_other_damage_is_described_and_no_fault_is_named(damage, words, network):
    (monitor := sh.Monitor(network, pictures(300), task="classes"))(pictures(100))
    assert monitor.status().cause is None
    monitor(damage(pictures(100)))
    assert words in monitor.status().cause
    assert monitor.status().fault is None


def test_a_users_own_candidate_is_named_and_undone_and_not_saved(network, tmp_path):
    causes = {"the rows have slipped": lambda x: x.roll(-5, 2)}
    monitor, x = sh.Monitor(network, pictures(300), task="classes", causes=causes), pictures(100)
    monitor(x.roll(5, 2))
    assert monitor.status().cause == "the rows have slipped"
    torch.testing.assert_close((healed := monitor.heal())(x.roll(5, 2)), network(x))
    with pytest.raises(sh.InputError, match="isn't registered"):
        sh.save(healed, tmp_path / "healed.safetensors")


def test_shifted_inputs_get_the_inverse_behind_a_gate(network):
    clean, x = pictures(900), pictures(100)
    with pytest.warns(UserWarning, match="inverted"):
        healed = sh.heal(network, clean, method="alignment", shifted=1 - x, task="classes")
    for inputs in (1 - x, x):
        assert (healed(inputs) - network(x)).abs().amax(1).lt(1e-5).sum() >= 97


def changed(column, change):
    return lambda x: torch.cat([x[:, :column], change(x[:, [column]]), x[:, column + 1 :]], 1)


@pytest.mark.parametrize(
    ("fault", "words", "is_undone"),
    [
        (lambda x: x[:, [0, 1, 3, 2, 4]], "columns 'income' and 'debt' are swapped", True),
        (
            changed(1, lambda x: 100 * x),
            "'height' has another unit: it is multiplied by about 100",
            True,
        ),
        (changed(0, lambda x: 1.8 * x + 32), "'age' has another unit", True),
        (changed(0, torch.zeros_like), "column 'age' is stuck", False),
        (changed(2, lambda x: x * torch.nan), "column 'income' is missing", False),
    ],
)
@pytest.mark.filterwarnings("ignore:.*only the pipeline can fix", "ignore:.*does nothing")
def test_a_fault_of_a_table_is_named_by_its_column(fault, words, is_undone, table):
    monitor, x = sh.Monitor(table.model, table.frame), table.rows(1000)[0]
    monitor(fault(x[:100]))
    assert words in monitor.status().cause
    agreement = monitor.heal()(fault(x)).argmax(1).eq(table.model(x).argmax(1)).float().mean()
    assert (agreement > 0.93) == is_undone


def test_the_command_writes_a_page_and_exits_with_1_on_an_alarm(
    table, command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    layers = "nn.BatchNorm1d(5), nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 3)"
    Path("net.py").write_text(f"from torch import nn\ndef build(): return nn.Sequential({layers})")
    save_file(table.model.state_dict(), "weights.safetensors")
    frame = table.frame[0].rename(columns={"height": "<b>height"})
    frame.assign(label=table.clean[1].numpy()).to_csv("clean.csv", index=False)
    for factor, expected in ((1, 0), (100, 1)):
        rows = table.rows(200)[0].numpy() * np.array([1, factor, 1, 1, 1])
        pd.DataFrame(rows, columns=frame.columns).to_csv("new.csv", index=False)
        status, printed, errors = command(
            *("monitor", "--model", "net.py:build", "--weights", "weights.safetensors"),
            *("--data", "clean.csv", "new.csv", "--overwrite"),
        )
        assert status == expected, errors
        assert "Estimated accuracy" in printed
    assert "'<b>height' has another unit" in printed
    assert "&lt;b&gt;height" in Path("monitor.html").read_text("utf-8")
