"""A monitor as a server uses it."""

import copy
import gc
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy import stats
from torch import nn

import selfhealing as sh
from selfhealing.harness.core.stats import Share
from selfhealing.harness.monitoring.accuracy import with_labels
from tests.two_inputs import TwoInputs

pytestmark = pytest.mark.filterwarnings("ignore:.*fix the pipeline")


def accuracy(model, x, y):
    return float(model(x).argmax(1).eq(y).float().mean())


def noisy(x):
    return x + 0.35 * torch.randn_like(x)


@pytest.fixture
def monitor(table):
    return sh.Monitor(table.model, table.frame)


def test_the_estimate_of_accuracy_follows_the_true_one(monitor, table):
    for x, y in (table.rows(500), table.drifted(500)):
        monitor(x)
        estimate, true = monitor.status().accuracy, accuracy(table.model, x, y)
        assert estimate.low <= true <= estimate.high
        assert estimate.n > 400
        assert abs(estimate.value - true) < 0.1
    assert true < 0.6


def test_late_labels_tighten_the_estimate_and_count_once(monitor, table):
    _, earlier = monitor.with_positions((clean := table.rows(100))[0])
    _, positions = monitor.with_positions((drifted := table.drifted(400))[0])
    before = monitor.status().accuracy
    assert monitor.add_labels(earlier[:80], clean[1][:80]) == 0
    assert monitor.add_labels(positions[50:], drifted[1][50:].numpy()) == 350
    assert monitor.add_labels(positions[50:], drifted[1][50:]) == 0
    after = monitor.status().accuracy
    assert after.high - after.low < (before.high - before.low) / 2
    assert abs(after.value - accuracy(table.model, *drifted)) < 0.03
    with pytest.raises(sh.InputError, match="positions must be from 0 to 499"):
        monitor.add_labels([500], [0])


def test_enough_labels_overrule_a_wrong_estimate():
    estimate = with_labels(Share(0.9, 0.86, 0.94, 500), 100, 200)
    exact = stats.binomtest(100, 200).proportion_ci()
    assert (estimate.low, estimate.high) == pytest.approx((exact.low, exact.high), abs=0.02)


def test_it_says_where_there_is_no_estimate(table):
    regressor = nn.Sequential(*table.model, nn.Linear(3, 1)).eval()
    for model, task, words in (
        (table.model, "classes", "no labels"),
        (regressor, "amounts", "one class"),
    ):
        (monitor := sh.Monitor(model, table.clean[0], task=task))(table.drifted(50)[0])
        status = json.loads(monitor.status().to_json())
        assert (status["alarm"], status["accuracy"]) == (True, None)
        assert words in status["note"]


def test_a_repair_helps_shifted_rows_spares_clean_ones_and_ships(monitor, table, tmp_path):
    monitor(table.drifted(200)[0])
    healed, shifted, clean = monitor.heal(), table.drifted(1000), table.rows(1000)
    assert accuracy(healed, *shifted) > accuracy(table.model, *clean) - 0.08
    assert accuracy(healed, *clean) > accuracy(table.model, *clean) - 0.01
    sh.save(healed, tmp_path / "healed.safetensors")
    assert sh.load(tmp_path / "healed.safetensors", table.model)(shifted[0]).equal(
        healed(shifted[0])
    )
    assert monitor(shifted[0]).equal(table.model(shifted[0]))


def test_without_an_alarm_the_healed_model_is_the_model(monitor, table):
    monitor(x := table.rows(200)[0])
    with pytest.warns(UserWarning, match="the controller does nothing"):
        assert monitor.heal()(x).equal(table.model(x))


def test_a_map_with_correlations_repairs_pictures_and_exports(cnn, digits, tmp_path):
    x, y = digits.test.take()
    monitor, faded = sh.Monitor(cnn, digits.train), 0.4 + 0.15 * noisy(x)
    monitor(faded[:200])
    assert "less contrast" in monitor.status().cause
    healed = monitor.heal()
    assert accuracy(healed, faded[200:], y[200:]) > accuracy(cnn, faded[200:], y[200:]) + 0.3
    sh.export(healed, tmp_path / "healed.pt2", x)
    sh.save(healed, tmp_path / "healed.safetensors")
    loaded = (
        torch.export.load(tmp_path / "healed.pt2").module(),
        sh.load(tmp_path / "healed.safetensors", cnn),
    )
    for model in loaded:
        torch.testing.assert_close(model(faded), healed(faded), atol=1e-3, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:.*does nothing")
@pytest.mark.parametrize("method", ["feedback", "subspace"])
def test_a_healed_model_is_watched_and_repaired(method, table, tmp_path):
    options = {"embedding": {"name": "pca", "rank": 4}, "sites": ["2"]}
    options = {"trainer": {"samples": 300}} if method == "feedback" else options
    first, shifted = sh.heal(table.model, table.clean, **options), table.drifted(500)
    before = first(shifted[0])
    monitor = sh.Monitor(first, table.clean)
    assert monitor(shifted[0]).equal(before)
    healed = monitor.heal()
    assert accuracy(healed, *shifted) > accuracy(first, *shifted) + 0.15
    assert first(shifted[0]).equal(before)
    sh.save(healed, tmp_path / "healed.safetensors")
    assert sh.load(tmp_path / "healed.safetensors", healed.model)(shifted[0]).equal(
        healed(shifted[0])
    )


def test_auto_heal_swaps_a_repair_in_resumes_with_it_and_takes_it_out(table, tmp_path):
    monitor = sh.Monitor(table.model, table.clean, auto_heal=True)
    for batch in table.drifted(300)[0].split(50):
        monitor(batch)
    status = monitor.status()
    monitor.save(path := tmp_path / "monitor.safetensors")
    with pytest.raises(sh.InputError, match="needs the clean data again"):
        sh.Monitor.load(path, table.model)
    resumed, shifted = sh.Monitor.load(path, table.model, table.clean), table.drifted(300)
    assert resumed.status() == status
    assert resumed.status().repairing
    assert accuracy(resumed, *shifted) > 0.8
    assert resumed.status().accuracy.value > 0.75
    resumed(table.rows(200)[0])
    assert not resumed.status().repairing
    assert resumed(shifted[0][:3]).equal(table.model(shifted[0][:3]))
    resumed.report(tmp_path / "page.html")
    assert "repair removed" in (tmp_path / "page.html").read_text("utf-8")


def test_its_file_holds_no_cell_and_fits_no_other_model(monitor, table, tmp_path):
    monitor(x := table.drifted(1)[0])
    monitor.save(path := tmp_path / "monitor.safetensors")
    stored = torch.cat([part.flatten().float() for part in load_file(path).values()])
    assert not torch.isin(torch.cat([x, table.clean[0]])[:, 2:4], stored).any()
    assert all(len(part) < 100 for part in load_file(path).values())
    (other := copy.deepcopy(table.model))[1].bias += 1
    with pytest.raises(sh.InputError, match="a different model"):
        sh.Monitor.load(path, other)
    with pytest.raises(sh.InputError, match=r"open it with Monitor\.load"):
        sh.load(path, table.model)
    with pytest.raises(sh.InputError, match="give that to Monitor"):
        sh.Monitor.load(path, table.model).heal()


def test_a_stored_monitor_still_opens(digits):
    folder = Path(__file__).parents[2] / "stored"
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))
    model.load_state_dict(load_file(folder / "format-2/feedback/weights.safetensors"))
    monitor = sh.Monitor.load(folder / "format-1/monitor/monitor.safetensors", model, digits.train)
    status, x = monitor.status(), digits.test.take()[0]
    assert (status.alarm, status.fault, status.samples) == (True, "inversion", 100)
    torch.testing.assert_close(monitor(1 - x), model(x))


def test_threads_lose_no_sample_and_a_bad_batch_loses_nothing(monitor, table):
    def serve(x):
        output, positions = monitor.with_positions(x)
        assert output.equal(table.model(x))
        monitor.status()
        return positions

    with ThreadPoolExecutor(4) as pool:
        positions = torch.cat(list(pool.map(serve, table.drifted(600)[0].split(5))))
    assert positions.sort().values.equal(torch.arange(600))
    before = monitor.status()
    with pytest.raises(sh.InputError, match="fitted on 5 features"):
        monitor(torch.zeros(3, 4))
    assert monitor(torch.zeros(0, 5)).shape == (0, 3)
    assert monitor.status() == before


def test_it_works_in_inference_mode_and_keeps_gradients_and_modes(table):
    model = copy.deepcopy(table.model).train().requires_grad_()
    random_state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        monitor = sh.Monitor(model, table.clean)
        monitor(table.clean[0][:100] * 2)
        assert monitor.status().alarm
    assert monitor(table.clean[0][:100] * 2).requires_grad
    with torch.inference_mode():
        assert monitor.heal().summary()["aligned"] > 0.9
    assert model.training
    assert torch.get_rng_state().equal(random_state)


def test_what_it_keeps_does_not_grow(monitor, table):
    def values_kept(count):
        for _ in range(count):
            monitor(table.rows(100)[0])
        return sum(item.numel() for item in gc.get_objects() if type(item) is torch.Tensor)

    assert values_kept(10) >= values_kept(200) - 1000


@pytest.mark.filterwarnings("ignore:nothing shows")
def test_several_inputs_of_any_length_come_by_position_or_by_name():
    model, clean = (
        TwoInputs().eval(),
        {"signal": torch.randn(700, 1, 40), "table": torch.randn(700, 5)},
    )
    monitor = sh.Monitor(model, clean, task="amounts")
    monitor(torch.randn(100, 1, 40), torch.randn(100, 5))
    assert not monitor.status().alarm
    monitor(3 + torch.randn(60, 1, 40), table=torch.randn(60, 5))
    monitor(signal=3 + torch.randn(60, 1, 50), table=torch.randn(60, 5))
    assert monitor.status().alarm
    assert monitor.heal()(torch.randn(2, 1, 44), torch.randn(2, 5)).shape == (2, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clean_data": torch.randn(50, 5), "task": "classes"}, "100 clean samples or more"),
        ({"clean_data": None}, "needs clean data"),
        ({"model": np.tanh}, "takes a torch.nn.Module"),
        ({"run_length": 0.01}, "run_length"),
        ({"columns": ["a"]}, "1 names for the model's 5 columns"),
        ({"causes": {"cut": lambda x: x[:, :2]}}, "its input's shape"),
        ({"causes": ["gama"]}, "gamma"),
        ({"sites": ["none"]}, "site"),
    ],
)
def test_what_cannot_work_is_refused(options, message, table):
    with pytest.raises(sh.InputError, match=message):
        sh.Monitor(**{"model": table.model, "clean_data": table.clean, **options})


def test_it_runs_on_the_device(table, device):
    monitor = sh.Monitor(copy.deepcopy(table.model).to(device), table.clean)
    x, y = (part.to(device) for part in table.drifted(300))
    monitor(x)
    assert accuracy(monitor.heal(), x, y) > 0.8
